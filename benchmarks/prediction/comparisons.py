"""The measures, each as rows of a table with its target."""

import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp

import numpy as np
import SimpleITK as sitk

from nnunet_ext.store import folders

from ..report import against, at_least
from .timed_command import Usage, run_timed

Rows = Iterator[tuple[str, str]]
DATASET, FOLDS = "Dataset001_Timed", 5


@dataclass(frozen=True)
class Bench:
    scratch: Path
    device: str
    mirroring: bool

    def run(self, command: str, model: Path, images: Path, folds: int, *options: str) -> tuple[Usage, Path]:
        """A fold that the model lacks is a copy of its first, which costs the same as a trained one."""
        root, model = Path(mkdtemp(dir=self.scratch)), model.resolve()
        copy = root / DATASET / "nnUNetTrainer__nnUNetPlans__3d_fullres"
        copy.mkdir(parents=True)
        for path in model.glob("*.json"):
            shutil.copy(path, copy)
        for name in (f"fold_{fold}" for fold in range(folds)):
            (copy / name).symlink_to(model / name if (model / name).exists() else min(model.glob("fold_*")))
        flags = ["-i", images.resolve(), "-o", root / "out", "-d", DATASET, "-c", "3d_fullres", "-f", *range(folds)]
        flags += ["-device", self.device, *["--disable_tta"] * (not self.mirroring), *options]
        return run_timed([*command.split(), *flags], {folders.RESULTS: str(root)}), root / "out"

    def stock(self, model: Path, images: Path, folds: int = 1, *options: str) -> tuple[Usage, Path]:
        """nnU-Net's fastest predictor. Compiling would cost these short jobs more than it saves."""
        on_device = ["--fold_weights_on_device"] * (self.device == "cuda")
        return self.run("nnUNetv2_predict_streaming", model, images, folds, "--compile", "off", *on_device, *options)

    def stock_without_streaming(self, model: Path, images: Path, folds: int = 1, *options: str) -> tuple[Usage, Path]:
        """For the jobs that the streaming predictor does not do: cascades, 2D and `.npz` probabilities."""
        return self.run("nnUNetv2_predict", model, images, folds, *options)

    def ours(self, model: Path, images: Path, folds: int = 1, *options: str) -> tuple[Usage, Path]:
        return self.run("nnunet-ext predict", model, images, folds, *options)

    def cases(self, images: Path, count: int) -> Path:
        """A folder of the first `count` cases."""
        folder = Path(mkdtemp(dir=self.scratch))
        for first in sorted(images.resolve().glob("*_0000.*"))[:count]:
            for path in first.parent.glob(first.name.replace("_0000.", "_????.")):
                (folder / path.name).symlink_to(path)
        return folder


def agreement(ours: Path, stock: Path) -> Rows:
    confusion = np.zeros(256**2)
    for path in stock.glob("*.nii.gz"):
        found, expected = (sitk.GetArrayFromImage(sitk.ReadImage(folder / path.name)) for folder in (ours, stock))
        confusion += np.bincount((found.astype(np.uint16) * 256 + expected).ravel(), minlength=256**2)
    confusion = confusion.reshape(256, 256)
    sizes = confusion.sum(0) + confusion.sum(1)
    dice = 2 * confusion.diagonal()[sizes > 0] / sizes[sizes > 0]
    yield "Voxels that agree with stock, %", at_least(100 * confusion.trace() / confusion.sum(), 99.9, 3)
    yield f"Lowest Dice against stock, of {len(dice)} classes predicted", at_least(dice.min(), 0.995, 4)


def speed_up(stock: float, ours: float, target: float | None) -> str:
    return f"{ours:.1f} s against {stock:.1f} s: {at_least(stock / ours, target, 1)} times as fast"


def same_model(bench: Bench, model: Path, images: Path, is_large_ct: bool) -> Rows:
    (stock, expected), (ours, found) = bench.stock(model, images), bench.ours(model, images)
    whole, memory = (2 if bench.device == "cuda" else 4, 0.5) if is_large_ct else (None, None)
    yield "Stock model, one fold", speed_up(stock.seconds, ours.seconds, whole)
    ratio = against(ours.peak_gb / stock.peak_gb, memory)
    yield "Peak host memory", f"{ours.peak_gb:.1f} GB against {stock.peak_gb:.1f} GB: {ratio}"
    yield from agreement(found, expected)


def five_folds(bench: Bench, stock_model: Path, models: Sequence[Path], images: Path) -> Rows:
    stock, _ = bench.stock(stock_model, images, FOLDS)
    for model in models:
        ours, _ = bench.ours(model, images, FOLDS)
        yield f"{model.name.partition('__')[0]} against stock, five folds", speed_up(stock.seconds, ours.seconds, 4)


def growth(bench: Bench, model: Path, tenth: Path, whole: Path, of: str) -> Rows:
    (small, _), (large, _) = bench.ours(model, tenth), bench.ours(model, whole)
    ratio = against(large.seconds / small.seconds, 11, 1)
    yield f"Ten times the {of}", f"{ratio} times the time; {small.peak_gb:.2f} GB, then {large.peak_gb:.2f} GB"


def many_classes(bench: Bench, work: Path) -> Rows:
    """Tiles that do not overlap need as much memory as those that do, and less time."""
    usage, _ = bench.ours(work / "models/many", work / "body", 1, "-step_size", "1")
    yield "512×512×600, one fold of 117 classes at 1.5 mm", f"{usage.seconds:.0f} s, {against(usage.peak_gb, 4)} GB"


def large_ct(bench: Bench, work: Path) -> Rows:
    models, images = work / "models", work / "large"
    yield from same_model(bench, models / "stock", images, is_large_ct=True)
