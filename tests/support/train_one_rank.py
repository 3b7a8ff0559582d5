"""One rank of a fold under DDP, as `-num_gpus 2` runs it but with gloo:  train_one_rank.py TRAINER RANK FOLDER"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from nnunetv2.run.run_training import get_trainer_from_args, maybe_load_checkpoint


def weights(trainer):
    return torch.cat([weight.detach().flatten() for weight in trainer.network.parameters()]).cpu()


def main(name, rank, folder):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", nnUNet_n_proc_DA="0")
    dist.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=2)
    torch.cuda.set_device(rank)
    first = get_trainer_from_args("1", "3d_fullres", 0, name, "short")
    first.num_epochs = 1
    first.run_training()
    dist.barrier()
    resumed = get_trainer_from_args("1", "3d_fullres", 0, name, "short", True)
    maybe_load_checkpoint(resumed, True, False)
    start = weights(resumed)
    resumed.run_training()
    resumed.perform_actual_validation()
    torch.save((start, weights(resumed)), folder / f"{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))
