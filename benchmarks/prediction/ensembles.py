"""Five folds in every mirroring, as nnU-Net runs them by default."""

import re
import time
from collections.abc import Sequence
from pathlib import Path
from tempfile import mkdtemp

import numpy as np
import SimpleITK as sitk
import torch
from scipy.ndimage import label

from nnunet_ext.core.device import has_fast_bf16
from nnunet_ext.core.files import read_json
from nnunet_ext.evaluation.folder_scores import Scorer, as_array
from nnunet_ext.evaluation.statistics import foreground_mean
from nnunet_ext.inference import Predictor

from ..report import against
from .comparisons import FOLDS, Bench, Rows, agreement, speed_up

MAX_DICE_LOSS = 0.003


def _mean_dice(predictions: Path, labels: Path, model: Path) -> float:
    truths = Path(mkdtemp(dir=predictions.parent))
    for path in predictions.glob("*.nii.gz"):
        (truths / path.name).symlink_to(labels.resolve() / path.name)
    scores = Scorer(read_json(model / "dataset.json"), 1.0).score_folders(truths, predictions)
    return foreground_mean(as_array(scores, "dice"))


def _lost_components(found: Path, expected: Path) -> tuple[int, int]:
    """How many connected parts of `expected` have no voxel in `found`, and of how many."""
    lost = total = 0
    for path in expected.glob("*.nii.gz"):
        ours, whole = (sitk.GetArrayFromImage(sitk.ReadImage(folder / path.name)) for folder in (found, expected))
        for value in np.unique(whole[whole > 0]):
            components, count = label(whole == value, np.ones((3, 3, 3)))
            lost, total = lost + count - np.count_nonzero(np.unique(components[ours == value])), total + count
    return lost, total


def _seconds_in_python(model: Path, images: Path, bench: Bench) -> float:
    start = time.perf_counter()
    Predictor(model, device=bench.device, fast=True).predict_folder(images, mkdtemp(dir=bench.scratch))
    return time.perf_counter() - start


def whole_ensemble(bench: Bench, model: Path, others: Sequence[Path], images: Path, labels: Path | None) -> Rows:
    on_cpu = bench.device == "cpu"
    uses_bf16 = on_cpu and has_fast_bf16(torch.device("cpu"))
    (stock, expected), (ours, whole) = bench.stock(model, images, FOLDS), bench.ours(model, images, FOLDS)
    yield "The whole ensemble", speed_up(stock.seconds, ours.seconds, 3 if on_cpu else 2)
    yield from agreement(whole, expected)
    if uses_bf16:
        yield "With --fp32", speed_up(stock.seconds, bench.ours(model, images, FOLDS, "--fp32")[0].seconds, None)
    fast, found = bench.ours(model, images, FOLDS, "--fast")
    yield "With --fast", speed_up(stock.seconds, fast.seconds, 10)
    yield "Its share of the passes", re.findall(r"Ran ([\d.]+%)", fast.output)[0]
    if labels:
        sparing, full = (_mean_dice(folder, labels, model) for folder in (found, whole))
        yield "Its Dice", f"{sparing:.4f} against {full:.4f}: a loss of {against(full - sparing, MAX_DICE_LOSS, 4)}"
    lost, total = _lost_components(found, whole)
    yield "Connected parts of the whole ensemble that it lost", f"{against(lost, 0, 0)} of {total}"
    yield "With fast=True in Python, after the imports", f"{_seconds_in_python(model, images, bench):.1f} s"
    for other in others:
        usage, _ = bench.ours(other, images, FOLDS)
        yield f"The ensemble of {other.name}", speed_up(stock.seconds, usage.seconds, 15)
