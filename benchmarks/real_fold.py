"""Five short folds on real scans, then their ensemble, through nnU-Net's own commands and under its own plans."""

import argparse
import os
import re
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import mean, median
from tempfile import TemporaryDirectory

from nnunet_ext.core.errors import InputError
from nnunet_ext.core.files import read_json, write_json
from nnunet_ext.store import folders

from .prediction.comparisons import FOLDS, Rows, agreement
from .report import print_row

PLANS = "nnUNetPlans.json"
PREDICTED_CASE_COUNT = 20


def _run(*command: object, **variables: str) -> tuple[str, float]:
    start, program = time.perf_counter(), Path(sys.executable).with_name(str(command[0]))
    result = subprocess.run(
        [program, *map(str, command[1:])], env={**os.environ, **variables}, capture_output=True, text=True
    )
    if result.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{result.stdout[-2000:]}{result.stderr[-3000:]}")
    return result.stdout, time.perf_counter() - start


def _shortened_copy(preprocessed: Path, copy: Path, training: dict[str, int]) -> None:
    """The user's own folder stays as it is."""
    copy.mkdir(parents=True)
    for path in preprocessed.iterdir():
        if path.name != PLANS:
            (copy / path.name).symlink_to(path.resolve())
    plans = read_json(preprocessed / PLANS)
    plans["configurations"]["3d_fullres"]["nnunet_ext"] = {"training": training}
    write_json(copy / PLANS, plans)


def _train_folds(dataset: str, trainer: str, device: str, variables: dict[str, str]) -> Rows:
    """On a GPU the folds run concurrently, so their times are those of a shared GPU."""

    def train_fold(fold: int) -> str:
        return _run("nnUNetv2_train", dataset, "3d_fullres", fold, "-tr", trainer, "-device", device, **variables)[0]

    start = time.perf_counter()
    with ThreadPoolExecutor(FOLDS if device == "cuda" else 1) as pool:
        logs = list(pool.map(train_fold, range(FOLDS)))
    seconds = time.perf_counter() - start
    for line in re.findall(r"(?:The Triton kernel|Replaying the|The \w+ step runs without|Compilation f).*", logs[0]):
        yield f"{trainer}: log of fold 0", line
    epoch_seconds = median(map(float, re.findall(r"Epoch time: ([\d.]+)", logs[0])))
    dice = [float(re.findall(r"Mean Validation Dice: +([\d.]+)", log)[0]) for log in logs]
    yield f"{trainer}: Dice of each fold", f"{', '.join(f'{value:.3f}' for value in dice)}; mean {mean(dice):.3f}"
    yield f"{trainer}: all folds", f"{seconds:.0f} s; median epoch {epoch_seconds} s"


def _predict_ensemble(dataset: str, trainer: str, device: str, work: Path, variables: dict[str, str]) -> Rows:
    (work / "scans").mkdir()
    for labels in sorted(work.glob("results/*/*/fold_0/validation/*.nii.gz"))[:PREDICTED_CASE_COUNT]:
        for image in (folders.root(folders.RAW) / dataset / "imagesTr").glob(labels.name[:-7] + "_????.nii.gz"):
            shutil.copy(image, work / "scans")
    flags = "-i", work / "scans", "-d", dataset, "-c", "3d_fullres", "-tr", trainer, "-device", device
    _, seconds = _run("nnunet-ext", "predict", *flags, "-o", work / "ours", **variables)
    yield "Five-fold ensemble: nnunet-ext predict", f"{seconds:.1f} s"
    streaming_flags = ["--compile", "off", *["--fold_weights_on_device"] * (device == "cuda")]
    for command, options in (("nnUNetv2_predict_streaming", streaming_flags), ("nnUNetv2_predict", [])):
        _, seconds = _run(command, *flags, *options, "-o", work / command, **variables)
        yield f"Five-fold ensemble: {command}", f"{seconds:.1f} s"
        yield from agreement(work / "ours", work / command)


def train_and_predict(
    device: str, dataset: str = "4", trainer: str = "nnUNetTrainerSCANeXt", epochs: int = 10, iterations: int = 250
) -> Rows:
    try:
        name = folders.dataset_name(dataset)
        read_json(folders.root(folders.PREPROCESSED) / name / PLANS)
    except InputError as error:
        yield "Real folds", f"skipped: {error}"
        return
    with TemporaryDirectory() as scratch:
        work = Path(scratch)
        training = {"epochs": epochs, "iterations_per_epoch": iterations}
        training["val_iterations_per_epoch"] = max(1, iterations // 5)
        _shortened_copy(folders.root(folders.PREPROCESSED) / name, work / "preprocessed" / name, training)
        variables = {folders.PREPROCESSED: str(work / "preprocessed"), folders.RESULTS: str(work / "results")}
        variables["nnUNet_n_proc_DA"] = str(max(1, (os.cpu_count() or 1) // FOLDS - 1))
        yield from _train_folds(name, trainer, device, variables)
        yield from _predict_ensemble(name, trainer, device, work, variables)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-d", dest="dataset", default="4", help="a preprocessed dataset of .nii.gz files")
    parser.add_argument("-tr", dest="trainer", default="nnUNetTrainerSCANeXt")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--iterations", type=int, default=250, help="per epoch")
    parser.add_argument("-device", default="cuda")
    for row in train_and_predict(**vars(parser.parse_args())):
        print_row(*row)
