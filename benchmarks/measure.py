"""Times one trainer in a process of its own, so that no contender inherits another's memory or caches."""

import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, redirect_stdout
from copy import deepcopy
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory, TemporaryFile
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from nnunet_ext.planning.cost import GIB, flop_counter
from nnunet_ext.store import folders

from .contenders import build_trainer

# Starts the lines that a measuring process means for its parent.
ANSWER = "measured: "


@dataclass(frozen=True)
class Job:
    contender: str
    dataset: str
    device: str
    # Zero skips that timing.
    steps: int
    iterations: int
    warm_up: int = 1
    workers: int | None = None
    counts_macs: bool = False
    options: dict[str, Any] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Measurement:
    first_step_seconds: float
    step_seconds: float
    iteration_seconds: float
    # On the CPU, the growth of the process's peak resident size. On a GPU, the allocator's peak reserve.
    peak_gib: float
    parameters: int
    macs_per_patch: int
    batch_size: int
    # On a GPU only: the kernels and copies of a step, and how long the host takes to queue them.
    kernels: int
    host_seconds: float


def seconds_each(work: Callable[[], object], count: int, device: torch.device) -> float:
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(count):
        work()
    wait()
    return (time.perf_counter() - start) / count if count else float("nan")


def _peak_resident_gib() -> float:
    """From Linux's own record: getrusage would start from the peak of the process that launched this one."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / GIB


def _count_macs(trainer: Any) -> int:
    network = deepcopy(getattr(trainer.network, "_orig_mod", trainer.network)).cpu()
    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad(), flop_counter() as flops:
        network(torch.zeros(1, trainer.num_input_channels, *trainer.configuration_manager.patch_size))
    return flops.get_total_flops() // 2


def _launches(step: Callable[[], object]) -> tuple[int, float]:
    timings = []
    for _ in range(9):
        torch.cuda.synchronize()
        start = time.perf_counter()
        step()
        timings.append(time.perf_counter() - start)
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
        torch.cuda.synchronize()
    return sum(event.device_type == torch.autograd.DeviceType.CUDA for event in profile.events()), median(timings)


def _measure_here(job: Job, launched: float, wait_for_turn: Callable[[], None]) -> Measurement:
    device, resident = torch.device(job.device), _peak_resident_gib()
    on_gpu = device.type == "cuda"
    # As nnUNetv2_train sets it.
    torch.set_num_threads(1 if on_gpu else os.cpu_count())
    trainer = build_trainer(job.contender, job.dataset, device, **job.options)
    trainer.on_train_start()
    trainer.on_train_epoch_start()
    batch = next(trainer.dataloader_train)

    def step() -> None:
        trainer.train_step(batch)

    def iterate() -> None:
        trainer.train_step(next(trainer.dataloader_train))

    # cuDNN keeps its choices for this mode apart, so it times its algorithms later, with the card to itself.
    torch.backends.cudnn.deterministic = True
    seconds_each(step, 1, device)
    first_step = time.time() - launched
    wait_for_turn()
    torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = False, True
    seconds_each(iterate, job.warm_up - 1, device)
    if on_gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    iteration = seconds_each(iterate, job.iterations, device)
    # The step is timed without workers beside it.
    for loader in (trainer.dataloader_train, trainer.dataloader_val):
        getattr(loader, "_finish", getattr(loader, "close", lambda: None))()
    step_seconds = seconds_each(step, job.steps, device)
    peak = torch.cuda.max_memory_reserved() / GIB if on_gpu else _peak_resident_gib() - resident
    launches = _launches(step) if on_gpu else (0, float("nan"))
    sizes = sum(weight.numel() for weight in trainer.network.parameters()), job.counts_macs and _count_macs(trainer)
    return Measurement(first_step, step_seconds, iteration, peak, *sizes, trainer.batch_size, *launches)


class _Process:
    def __init__(self, job: Job, cleanup: ExitStack) -> None:
        self._job, self._errors = job, cleanup.enter_context(TemporaryFile("w+"))  # noqa: SIM115
        environment = {**os.environ, **job.environment, folders.RESULTS: cleanup.enter_context(TemporaryDirectory())}
        if job.workers is not None:
            environment["nnUNet_n_proc_DA"] = str(job.workers)
        command = [sys.executable, "-m", "benchmarks.measure", json.dumps(asdict(job)), str(time.time())]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._errors}
        self._process = subprocess.Popen(command, env=environment, text=True, cwd=Path(__file__).parents[1], **pipes)
        cleanup.callback(self._process.wait)
        cleanup.callback(self._process.kill)

    def answer(self) -> str:
        for line in self._process.stdout:
            if line.startswith(ANSWER):
                return line.removeprefix(ANSWER)
        self._errors.seek(0)
        raise RuntimeError(f"{self._job.contender} failed:\n{self._errors.read()[-3000:]}")

    def take_turn(self) -> Measurement:
        print(file=self._process.stdin, flush=True)
        return Measurement(**json.loads(self.answer()))


def measure_in_turn(jobs: Sequence[Job]) -> Iterator[Measurement]:
    """All take their first step side by side, since compiling is slow. Then each is timed while the others sleep."""
    with ExitStack() as cleanup:
        processes = [_Process(job, cleanup) for job in jobs]
        for process in processes:
            process.answer()
        for process in processes:
            yield process.take_turn()


def measure(job: Job) -> Measurement:
    (measurement,) = measure_in_turn([job])
    return measurement


def _wait_for_turn() -> None:
    print(ANSWER, file=sys.__stdout__, flush=True)
    sys.stdin.readline()


if __name__ == "__main__":
    with redirect_stdout(sys.stderr):
        result = _measure_here(Job(**json.loads(sys.argv[1])), float(sys.argv[2]), _wait_for_turn)
    print(ANSWER + json.dumps(asdict(result)), flush=True)
