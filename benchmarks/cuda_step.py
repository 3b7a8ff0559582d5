"""One CUDA training step beside stock nnU-Net's: measured on a GPU, or counted under the dry run."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from nnunet_ext.store import folders

from .contenders import OURS
from .measure import Job, Measurement, measure_in_turn
from .prediction.comparisons import Rows
from .report import against, print_header, print_row
from .synthetic import GEOMETRIES, synthetic_dataset

KERNELS, HOST_MS, GIGABYTES = 2000, 3, 10
# Over stock's.
ITERATION, ESTIMATED_STEP, MEMORY, FIRST_STEP = 0.35, 0.35, 0.65, 2


def job(name: str, dataset: str, device: str, workers: int = 12) -> Job:
    # The warm-up is longer than the workers' queues, so that full queues do not flatter a slow loader.
    steps, iterations, warm_up = (30, 100 if name in OURS else 50, 30) if device == "cuda" else (1, 1, 1)
    return Job(name, dataset, device, steps, iterations, warm_up, workers)


def _summary(result: Measurement, stock: Measurement) -> str:
    def figure(name: str, unit: float, digits: int, target: float | None) -> str:
        value = getattr(result, name)
        ratio = "" if result is stock else f" ({against(value / getattr(stock, name), target)})"
        return f"{unit * value:.{digits}f}{ratio}"

    is_ours = result is not stock
    parts = [
        f"iteration {figure('iteration_seconds', 1000, 1, ITERATION)} ms",
        f"step {figure('step_seconds', 1000, 1, None)} ms",
        f"host {against(1000 * result.host_seconds, HOST_MS if is_ours else None, 1)} ms",
        f"{against(result.kernels, KERNELS if is_ours else None, 0)} kernels",
        f"{figure('peak_gib', 1, 2, MEMORY)} GiB",
        f"first step after {figure('first_step_seconds', 1, 0, FIRST_STEP)} s",
    ]
    return "; ".join(parts)


def measured(geometries: Sequence[str], contenders: Sequence[str], device: str) -> Rows:
    """Each compiles from an empty cache."""
    with ExitStack() as scratch:
        jobs, titles = [], []
        for geometry in geometries:
            dataset = scratch.enter_context(synthetic_dataset(GEOMETRIES[geometry], GEOMETRIES[geometry].batch_size))
            for name in ("stock", *contenders):
                cache = scratch.enter_context(TemporaryDirectory())
                variables = {"TORCHINDUCTOR_CACHE_DIR": cache, folders.PREPROCESSED: os.environ[folders.PREPROCESSED]}
                jobs.append(replace(job(name, dataset, device), environment=variables))
                titles.append((geometry, name))
        for (geometry, name), result in zip(titles, measure_in_turn(jobs), strict=True):
            if name == "stock":
                stock = result
            yield f"{geometry}: {name}", _summary(result, stock)


def _count(name: str, geometry: str) -> dict:
    command = [sys.executable, "-m", "benchmarks.dry_run", "-m", "benchmarks.dry_run.step_counts"]
    result = subprocess.run(
        [*command, name, "--geometry", geometry], capture_output=True, text=True, cwd=Path(__file__).parents[1]
    )
    if result.returncode:
        sys.exit(f"{name} could not be counted:\n{result.stderr[-3000:]}")
    counts = json.loads(result.stdout.splitlines()[-1])
    return {**counts, "estimated_ms": max(counts["card_ms"], counts["host_ms"])}


def print_counts(geometry: str) -> bool:
    """Returns whether a target was missed."""
    stock, *ours = (_count(name, geometry) for name in ("stock", *OURS))
    rows = [
        ("Kernels", "kernels", KERNELS, 0),
        ("Host milliseconds", "host_ms", HOST_MS, 1),
        ("Waits for the device in 30 steps", "waits", 0, 0),
        ("GB read and written", "gigabytes", GIGABYTES if geometry == "abdomen" else None, 1),
        ("Estimated A100 milliseconds", "estimated_ms", ESTIMATED_STEP * stock["estimated_ms"], 1),
        ("Peak GiB", "peak_gib", MEMORY * stock["peak_gib"], 2),
        ("CPU seconds to the first step", "first_step_cpu_seconds", FIRST_STEP * stock["first_step_cpu_seconds"], 0),
    ]
    table = [
        [title, against(stock[key], None, digits), *(against(counts[key], target, digits) for counts in ours)]
        for title, key, target, digits in rows
    ]
    table.append(["Replayed as a graph", "no", *("yes" if counts["is_replayed"] else "MISSED" for counts in ours)])
    title = f"No GPU: counts and estimates from the dry run, not measurements. {GEOMETRIES[geometry]}."
    print_header(title, ["One training step", "stock", *OURS])
    for row in table:
        print_row(*row)
    return any("MISSED" in cell for row in table for cell in row)
