"""Runs the CUDA tests and the GPU benchmarks, most important first. With no GPU, counts a step under the dry run."""

import argparse
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from nnunet_ext.objectives.objective import Task
from nnunet_ext.planning.fitting import Budget, Fitter
from nnunet_ext.planning.request import make_request
from nnunet_ext.store import folders
from nnunet_ext.store.model_folder import ModelFolder

from . import cuda_step
from .dry_run.test_files import list_cuda_test_files
from .measure import Job, measure, measure_in_turn
from .prediction.comparisons import FOLDS, Bench, Rows, large_ct
from .prediction.ensembles import whole_ensemble
from .prediction.large_ct import prepare_ct
from .real_fold import train_and_predict
from .report import against, default_device, hardware, print_header, print_row
from .synthetic import GEOMETRIES, Geometry, synthetic_dataset


def tests(device: str) -> Rows:
    command = [sys.executable, "-m", "pytest", "-q", "-n", str(max(1, os.cpu_count() // 2)), "-m", "cuda or triton"]
    command += list_cuda_test_files()
    result = subprocess.run(command, capture_output=True, text=True, env={**os.environ, "OMP_NUM_THREADS": "1"})
    print(result.stdout[-20000:] if result.returncode else "", file=sys.stderr)
    yield "CUDA tests", result.stdout.splitlines()[-1] + (" MISSED" if result.returncode else "")


def start_and_workers(device: str) -> Rows:
    for name in ("scanext", "3dtu"):
        with synthetic_dataset(GEOMETRIES["abdomen"], 2) as dataset, TemporaryDirectory() as empty_cache:
            job = replace(cuda_step.job(name, dataset, device), environment={"TORCHINDUCTOR_CACHE_DIR": empty_cache})
            cold, warm = measure(job), measure(replace(job, workers=2))
        yield f"{name}: seconds to the first step, cold", against(cold.first_step_seconds, 90, 0)
        yield f"{name}: seconds to the first step, warm", against(warm.first_step_seconds, 30, 0)
        yield f"{name}: 2 workers over 12", against(warm.iteration_seconds / cold.iteration_seconds, 1.1)


def recipe(device: str) -> Rows:
    with synthetic_dataset(GEOMETRIES["abdomen"], 2) as dataset:
        ours, stock = measure_in_turn(
            [cuda_step.job(name, dataset, device, workers=4) for name in ("unet-ext", "stock")]
        )
    ratio = against(ours.iteration_seconds / stock.iteration_seconds, 0.5)
    yield "U-Net under nnUNetTrainerExt over stock, 4 workers", ratio


def memory(device: str) -> Rows:
    """Without compilation, which is what the planner traces and usually the larger of the two."""
    base = {"median_image_size_in_voxels": (150, 512, 512), "spacing": (3, 0.8, 0.8)}
    for name, network in (("scanext", "scanext"), ("3dtu-masked", "3dtu")):
        for gib in (8, 16, 24) if device == "cuda" else (2,):
            planned = Fitter(make_request(network), base, Task(1, 14), 30, Budget(gib)).fit().configuration
            geometry = Geometry(planned["patch_size"], base["spacing"], channels=1, classes=14)
            with synthetic_dataset(geometry, planned["batch_size"]) as dataset:
                job = Job(name, dataset, device, 0, 2, 12, workers=2, environment={"nnUNet_compile": "false"})
                share = measure(job).peak_gib / gib
            yield f"{name}: share of a {gib} GB plan in use", against(share, 1) + (" MISSED 0.7" if share < 0.7 else "")


def prediction(device: str) -> Rows:
    with TemporaryDirectory() as scratch:
        prepare_ct(Path(scratch), None)
        for measure_name, result in large_ct(Bench(Path(scratch), device, mirroring=False), Path(scratch)):
            yield f"large CT: {measure_name}", result


def ensemble(device: str) -> Rows:
    """The five folds that a user has trained on the hippocampus data under nnU-Net's plans."""
    model = ModelFolder.of(folders.dataset_name("4"), "nnUNetTrainer", "nnUNetPlans", "3d_fullres").path
    if len(list(model.glob("fold_[0-4]/checkpoint_final.*"))) < FOLDS:
        yield "Five folds", f"skipped: they are not in {model}"
        return
    raw = folders.root(folders.RAW) / model.parent.name
    with TemporaryDirectory() as scratch:
        bench = Bench(Path(scratch), device, mirroring=True)
        yield from whole_ensemble(bench, model, [], bench.cases(raw / "imagesTr", 100), raw / "labelsTr")


TOTAL_SECONDS = 30 * 60
# Each part with its own limit in seconds.
PARTS: dict[str, tuple[Callable[[str], Rows], int]] = {
    "tests": (tests, 400),
    "step": (partial(cuda_step.measured, ["abdomen"], [*cuda_step.OURS, "unet-ext"]), 400),
    "fold": (train_and_predict, 400),
    "shapes": (partial(cuda_step.measured, ["brain", "heart", "hippocampus"], ["scanext", "3dtu"]), 560),
    "start": (start_and_workers, 400),
    "memory": (memory, 300),
    "recipe": (recipe, 180),
    "prediction": (prediction, 420),
    "ensemble": (ensemble, 300),
}


def _run_part(name: str, device: str, deadline: float) -> list[str]:
    """In a process group of its own, so that the limit ends its workers too. Rows found until then are kept."""
    command = [sys.executable, "-m", "benchmarks.gpu_check", name, "-device", device, "--rows"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, start_new_session=True, cwd=Path(__file__).parents[1]
    ) as part:
        try:
            output, _ = part.communicate(timeout=min(PARTS[name][1], deadline - time.monotonic()))
        except (subprocess.TimeoutExpired, KeyboardInterrupt):
            os.killpg(part.pid, signal.SIGKILL)
            output, _ = part.communicate()
    rows = [line for line in output.splitlines() if line.startswith("|")]
    return rows + ([f"| {name} | MISSED: failed, or stopped at its time limit |"] if part.returncode else [])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; default: all")
    parser.add_argument("-device", default="cuda", help="cpu rehearses the check; its figures mean nothing")
    parser.add_argument("--geometry", choices=GEOMETRIES, default="abdomen", help="what to count with no GPU")
    parser.add_argument("--rows", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if set(arguments.parts) - set(PARTS):
        parser.error(f"the parts are {', '.join(PARTS)}")
    if arguments.device not in ("cpu", default_device()):
        sys.exit(cuda_step.print_counts(arguments.geometry))
    if arguments.rows:
        for row in PARTS[arguments.parts[0]][0](arguments.device):
            print_row(*row)
        return
    print_header(hardware(arguments.device), ["Measure", "Result"])
    missed, deadline = False, time.monotonic() + TOTAL_SECONDS
    for name in arguments.parts or PARTS:
        rows = "\n".join(_run_part(name, arguments.device, deadline))
        print(rows, flush=True)
        missed |= "MISSED" in rows
    sys.exit(missed)


if __name__ == "__main__":
    main()
