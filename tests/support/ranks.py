"""Importable by name, as functions that run in spawned processes must be."""

import os
import signal
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from nnunet_ext.core.compilation import Compilation
from nnunet_ext.objectives import Masked, Supervised
from nnunet_ext.objectives.objective import Task
from nnunet_ext.planning.cost import empty_batch, network_for
from nnunet_ext.planning.request import make_request
from nnunet_ext.training.signals import SignalRequests

# Network, whether it is masked, whether Dice pools the batch, and whether the ranks compile.
CONTENDERS = [
    (*kind, pooled, False)
    for kind in (("scanext", False), ("3dtu", False), ("3dtu", True), ("unet", False))
    for pooled in (True, False)
] + [("3dtu", True, True, True)]
PATCH, CPU = (16, 16, 16), torch.device("cpu")


def gradients(network_name, masked, batch_dice, compiled, rank=None):
    """Of a batch of two: all of it in one process, or this rank's half under DDP."""
    torch.manual_seed(0)
    request = make_request(network_name, "tiny", [] if network_name == "unet" else ["dropout=0"])
    configuration = {"patch_size": PATCH, "batch_size": 2, "architecture": request.architecture(PATCH, (1, 1, 1))}
    network, (image, targets) = network_for(configuration, Task(1, 3)), empty_batch(configuration, Task(1, 3))
    # Unequal counts, so that normalising within each rank would differ.
    scored = torch.rand(2, 4, 4, 4) < torch.tensor([0.2, 0.9]).view(2, 1, 1, 1)
    own = slice(None) if rank is None else slice(rank, rank + 1)
    masks = [scored[own]] * masked
    loss = (Masked if masked else Supervised)({"batch_dice": batch_dice}).build_loss(Task(1, 3), ddp=rank is not None)
    wrapped = network if rank is None else DistributedDataParallel(network)
    image, targets = image.normal_()[own], [target.random_(3)[own] for target in targets]
    compilation = Compilation(pytest.fail)
    if compiled and rank is not None:
        compile_ = torch.compile
        with patch.object(torch, "compile", lambda work, **_: compile_(work, backend="aot_eager", dynamic=False)):
            compilation.start([network, loss])
    compilation.run(lambda: loss(wrapped(image, *masks), targets, *masks).backward())
    return torch.cat([weight.grad.flatten() for weight in network.parameters()])


def _one_rank(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=2)
    with SignalRequests(CPU) as signals:
        if rank == 1:
            os.kill(os.getpid(), signal.SIGTERM)
        served = [signals.take(step) for step in (9, 10)]
    torch.save(([gradients(*contender, rank) for contender in CONTENDERS], served), folder / f"{rank}.pt")
    dist.destroy_process_group()


def on_two_ranks(folder):
    """Each rank's gradients of every contender, and the signals that it serves after the second alone got one."""
    torch.multiprocessing.spawn(_one_rank, (folder,), nprocs=2)
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]
