"""`nnUNetv2_train` for one fold, from wherever that fold has got to."""

import argparse
import signal
from contextlib import nullcontext
from pathlib import Path

import torch
from nnunetv2.run.run_training import get_trainer_from_args, run_training
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from ..compat.checkpoint_names import find_checkpoint, find_checkpoint_files, require_loadable_by_trainer
from ..core.locks import exclusive
from ..core.threads import allowed_threads
from ..store.fold_folder import BEST, FINAL, LATEST, SUMMARY, has_stale_final, set_damaged_aside
from ..store.model_folder import ModelFolder
from ..training.signals import forward_sigterm_to_ranks
from ..training.trainer import nnUNetTrainerExt, validate
from .inputs import ModelInputs


def _prepare(folder: Path) -> None:
    """Stock trainers take no lock, and fail on a checkpoint that they were killed in the middle of."""
    with exclusive(folder, "training"):
        # Days can pass between the command and this fold's turn.
        inputs = ModelInputs(ModelFolder(folder.parent))
        inputs.require_unchanged()
        inputs.write_record(folder)
        for line in set_damaged_aside(folder):
            print(line)
        if has_stale_final(folder):
            # nnU-Net's --c would prefer it, and then delete the newer work.
            for path in find_checkpoint_files(folder / FINAL):
                path.replace(f"{path}.stale")
        for checkpoint in filter(None, (find_checkpoint(folder / name) for name in (FINAL, LATEST, BEST))):
            # nnU-Net 2.8 would not see the checkpoint, and would train the fold from scratch.
            require_loadable_by_trainer(checkpoint)
        (folder / SUMMARY).unlink(missing_ok=True)


def _finish_validation(trainer: nnUNetTrainer, final: Path, save_probabilities: bool) -> None:
    """Goes on where it stopped. nnU-Net's starts again each time, and might never end within a job's time limit."""
    trainer.load_checkpoint(str(final))
    usual = (nnUNetTrainer.perform_actual_validation, nnUNetTrainerExt.perform_actual_validation)
    if type(trainer).perform_actual_validation not in usual:
        trainer.perform_actual_validation(save_probabilities)
    else:
        validate(trainer, save_probabilities, keep_since=final.stat().st_mtime)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("-device", type=torch.device, default="cuda")
    parser.add_argument("-num_gpus", type=int, default=1)
    parser.add_argument("--npz", action="store_true")
    arguments = parser.parse_args()
    folder, device = arguments.folder, arguments.device
    model, fold = ModelFolder(folder.parent), folder.name.removeprefix("fold_")
    names = model.dataset, model.configuration, int(fold) if fold.isdecimal() else fold, model.trainer, model.plans_name
    if hasattr(signal, "SIGUSR2"):
        # Slurm's warning is meant for the job's first process, which then asks this one to stop.
        signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    torch.set_num_threads(allowed_threads() if device.type == "cpu" else 1)
    with exclusive(folder, "crossval"):
        _prepare(folder)
        if final := find_checkpoint(folder / FINAL):
            _finish_validation(get_trainer_from_args(*names, device=device), final, arguments.npz)
        else:
            options = {"num_gpus": arguments.num_gpus, "export_validation_probabilities": arguments.npz}
            with forward_sigterm_to_ranks() if arguments.num_gpus > 1 else nullcontext():
                run_training(*names, continue_training=True, device=device, **options)


if __name__ == "__main__":
    main()
