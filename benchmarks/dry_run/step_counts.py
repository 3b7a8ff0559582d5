"""Counts one training step under the dry run:  python -m benchmarks.dry_run -m benchmarks.dry_run.step_counts NAME"""

import argparse
import json
import os
import sys
import time
from collections import Counter
from contextlib import redirect_stdout
from dataclasses import asdict, dataclass
from math import prod
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch._inductor.async_compile import AsyncCompile
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from nnunet_ext.planning.cost import GIB
from nnunet_ext.store import folders

from ..contenders import build_trainer
from ..synthetic import GEOMETRIES, synthetic_dataset
from .driver import variable

# An A100 at 80% of its bandwidth and half of its arithmetic, with 2 µs for the shortest kernel.
BYTES_PER_SECOND, HALF_RATE, FULL_RATE, KERNEL_SECONDS = 0.8 * 1555e9, 0.5 * 312e12, 0.5 * 19.5e12, 2e-6
STEPS_TO_THE_GRAPH = 8


@dataclass(frozen=True)
class StepCounts:
    kernels: int
    is_replayed: bool
    waits: int
    host_ms: float
    gigabytes: float
    card_ms: float
    peak_gib: float
    first_step_cpu_seconds: float


def _bytes(values: Any) -> int:
    """An expanded axis is read once."""
    tensors = (value for value in tree_leaves(values) if isinstance(value, Tensor) and value.is_cuda)
    return sum(t.element_size() * prod(n for n, step in zip(t.shape, t.stride(), strict=True) if step) for t in tensors)


def _operations(operator: Any, args: tuple, kwargs: dict, result: Any) -> tuple[int, float]:
    """An operator's arithmetic, and the rate of the unit that does it."""
    name, first = operator.overloadpacket.__name__, next((a for a in args if isinstance(a, Tensor)), None)
    if operator.namespace == "nnunet_ext" and name.startswith("depthwise"):
        return 2 * 27 * first.numel(), FULL_RATE
    if operator.overloadpacket not in flop_registry:
        return 0, FULL_RATE
    options = {key: value for key, value in kwargs.items() if key != "out"}
    count = flop_registry[operator.overloadpacket](*args, **options, out_val=result)
    return count, FULL_RATE if first.dtype == torch.float32 else HALF_RATE


class Tally(TorchDispatchMode):
    """Sums the kernels, the bytes and the estimated time of all operators that launch anything."""

    def __init__(self) -> None:
        super().__init__()
        self.kernels: Counter[str] = Counter()
        self.bytes: Counter[str] = Counter()
        self.seconds = 0.0
        self._counters = variable("launches"), variable("copies")

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def add(self, name: str, kernels: int, moved: int, arithmetic_seconds: float = 0) -> None:
        self.kernels[name] += kernels
        self.bytes[name] += moved
        self.seconds += max(moved / BYTES_PER_SECOND, arithmetic_seconds, kernels * KERNEL_SECONDS)

    def __torch_dispatch__(self, operator: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs, name = kwargs or {}, operator.overloadpacket.__name__
        before = sum(counter.value for counter in self._counters)
        result = operator(*args, **kwargs)
        if kernels := sum(counter.value for counter in self._counters) - before:
            inputs = args[1:] if name == "copy_" else (args, [value for key, value in kwargs.items() if key != "out"])
            # The fused optimisers write back the weights, the gradients and their state.
            moved = _bytes(inputs) + _bytes(args if name.startswith("_fused_") else result)
            count, rate = _operations(operator, args, kwargs, result)
            self.add(name, kernels, moved, count / rate)
        return result


class UncompiledKernel:
    """Stands for a kernel that Inductor wrote. Triton's own compiler runs in parallel on real machines."""

    tally: Tally | None = None

    def __init__(self, name: str, *_: Any, **__: Any) -> None:
        self.name = name

    def run(self, *args: Any, **_: Any) -> None:
        if self.tally:
            self.tally.add(self.name.rstrip("_0123456789"), 1, _bytes(args))


def _cpu_seconds(work: Any) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def count_step(contender: str, dataset: str) -> tuple[StepCounts, Tally]:
    trainer = build_trainer(contender, dataset, torch.device("cuda"))
    trainer.on_train_start()
    trainer.on_train_epoch_start()
    batch = next(trainer.dataloader_train)

    def step() -> None:
        trainer.train_step(batch)

    first_step = _cpu_seconds(step)
    torch.cuda.reset_peak_memory_stats()
    # The second step is an ordinary one. It has the kernels that a graph replays.
    with Tally() as tally, patch.object(UncompiledKernel, "tally", tally):
        step()
    peak = torch.cuda.max_memory_allocated() / GIB
    for _ in range(STEPS_TO_THE_GRAPH):
        step()
    replays, waits = variable("replays").value, variable("waits").value
    host = median(_cpu_seconds(step) for _ in range(30))
    counts = StepCounts(
        kernels=tally.kernels.total(),
        is_replayed=variable("replays").value > replays,
        waits=variable("waits").value - waits,
        host_ms=1000 * host,
        gigabytes=tally.bytes.total() / 1e9,
        card_ms=1000 * tally.seconds,
        peak_gib=peak,
        first_step_cpu_seconds=first_step,
    )
    return counts, tally


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contender")
    parser.add_argument("--geometry", choices=GEOMETRIES, default="abdomen")
    parser.add_argument("--operators", action="store_true", help="also list the kernels and bytes by operator")
    arguments = parser.parse_args()
    geometry = GEOMETRIES[arguments.geometry]
    torch.backends.cudnn.benchmark = True
    with (
        TemporaryDirectory() as results,
        synthetic_dataset(geometry, geometry.batch_size) as dataset,
        patch.dict(os.environ, {folders.RESULTS: results, "nnUNet_n_proc_DA": "0"}),
        patch.object(AsyncCompile, "triton", staticmethod(UncompiledKernel)),
        redirect_stdout(sys.stderr),
    ):
        counts, tally = count_step(arguments.contender, dataset)
    for name, kernels in tally.kernels.most_common() if arguments.operators else ():
        print(f"{kernels:5} {tally.bytes[name] / 1e6:8.1f} MB  {name}")
    print(json.dumps(asdict(counts)))


if __name__ == "__main__":
    main()
