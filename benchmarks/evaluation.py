"""Times `nnunet-ext evaluate`'s metrics beside MONAI's, and compares their values.

The prediction is the reference, bent by a smooth field of about two voxels and sprinkled with stray islands.
"""

import argparse
import subprocess
import time
import tracemalloc
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import SimpleITK as sitk
import torch

from nnunet_ext.core.files import read_json, write_json
from nnunet_ext.evaluation.folder_scores import Scorer
from nnunet_ext.evaluation.metrics import Structures, score_case

from .prediction.large_ct import enlarged, with_classes
from .report import against, at_least, hardware, print_header, print_row

TOLERANCE = 2.0


def monai_scores(
    reference: np.ndarray, prediction: np.ndarray, spacing: Sequence[float], structures: Structures, tolerance: float
) -> dict[str, dict[str, float]]:
    """One structure at a time, which is the least memory that MONAI can do it in."""
    # Importing MONAI 1.6.2 calls this decorator, which torch 2.16 removed. The metrics do not use it.
    vars(torch.jit).setdefault("interface", lambda decorated: decorated)
    from monai import metrics

    scores, options = {}, {"include_background": True, "spacing": list(spacing)}
    for name, values in structures.items():
        pair = [
            torch.from_numpy(labels == values[0] if len(values) == 1 else np.isin(labels, values))[None, None]
            for labels in (prediction, reference)
        ]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            scores[name] = {
                "dice": metrics.compute_dice(*pair).item(),
                "iou": metrics.compute_iou(*pair).item(),
                "hd95": metrics.compute_hausdorff_distance(*pair, percentile=95, **options).item(),
                "nsd": metrics.compute_surface_dice(*pair, [tolerance], **options).item(),
                "assd": metrics.compute_average_surface_distance(*pair, symmetric=True, **options).item(),
            }
    return scores


def _spoiled(labels: sitk.Image, seed: int = 0) -> sitk.Image:
    rng, bend = np.random.default_rng(seed), sitk.BSplineTransformInitializer(labels, [3, 3, 3], 1)
    bend.SetParameters(rng.normal(0, 2 * min(labels.GetSpacing()), len(bend.GetParameters())))
    bent = sitk.Resample(labels, bend, sitk.sitkNearestNeighbor)
    for label in rng.choice(np.unique(sitk.GetArrayViewFromImage(labels))[1:], 3):
        bent[[int(rng.integers(size)) for size in labels.GetSize()]] = int(label)
    return bent


def _compare(labels: sitk.Image, measure: Callable[[Callable], tuple[dict, float]]) -> tuple[float, float, float]:
    """The largest difference between our values and MONAI's, and what `measure` says of each."""
    reference, prediction = (sitk.GetArrayFromImage(image) for image in (labels, _spoiled(labels)))
    given = reference, prediction, labels.GetSpacing()[::-1], {str(v): (int(v),) for v in np.unique(reference)[1:]}
    (ours, our_cost), (theirs, their_cost) = map(
        measure, (partial(score_case, *given, None, TOLERANCE), partial(monai_scores, *given, TOLERANCE))
    )
    gaps = [abs(getattr(ours[name], key) - value) for name, scores in theirs.items() for key, value in scores.items()]
    return max(gaps), our_cost, their_cost


def _timed(work: Callable) -> tuple[dict, float]:
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def _traced(work: Callable) -> tuple[dict, float]:
    """NumPy's peak in GB. torch's allocations, which only MONAI makes, come on top."""
    tracemalloc.start()
    result, peak = work(), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return result, peak / 1e9


def _seconds_for_folder(cases: Sequence[sitk.Image]) -> tuple[float, float]:
    """Of reading and scoring, and of the whole command."""
    with TemporaryDirectory() as scratch:
        references, predictions, description = (Path(scratch, name) for name in ("true", "found", "dataset.json"))
        for folder, images in ((references, cases), (predictions, map(_spoiled, cases))):
            folder.mkdir()
            for index, image in enumerate(images):
                sitk.WriteImage(image, folder / f"{index}.nii.gz")
        top = max(int(sitk.GetArrayViewFromImage(labels).max()) for labels in cases)
        names = {"background": 0, **{str(label): label for label in range(1, top + 1)}}
        write_json(description, {"labels": names, "file_ending": ".nii.gz"})
        scorer = Scorer(read_json(description), TOLERANCE)
        command = ["nnunet-ext", "evaluate", references, predictions, "-djfile", description, "-o", scratch]
        return (
            _timed(partial(scorer.score_folders, references, predictions))[1],
            _timed(partial(subprocess.run, command, check=True, capture_output=True))[1],
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ct", type=Path, required=True, help="labels, which are upsampled to 512×512×150")
    parser.add_argument("--folder", type=Path, required=True, help="50 or more anisotropic label files")
    arguments = parser.parse_args()
    print_header(hardware("cpu"), ["Measure", "Result"])
    cases = [sitk.ReadImage(path, sitk.sitkUInt8) for path in sorted(arguments.folder.glob("*.nii.gz"))[:50]]
    gap = max(_compare(labels, _timed)[0] for labels in cases[:10])
    print_row("Largest difference from MONAI, ten cases of the folder", against(gap, 1e-3, 6))
    (many, command), (few, _) = _seconds_for_folder(cases), _seconds_for_folder(cases[:5])
    print_row("50 cases over 5, in time", against(many / few, 11, 1))
    print_row("The whole command on 50 cases", f"{command:.1f} s")
    coarse = sitk.ReadImage(arguments.ct)
    labels = sitk.GetImageFromArray(with_classes(sitk.GetArrayFromImage(coarse).astype(int), 14))
    labels.CopyInformation(coarse)
    large = enlarged(labels, sitk.sitkNearestNeighbor)
    gap, ours, theirs = _compare(large, _timed)
    print_row("Largest difference from MONAI, large CT", against(gap, 1e-3, 6))
    print_row(
        "Large CT, 14 classes", f"{ours:.1f} s against {theirs:.1f} s: {at_least(theirs / ours, 5, 1)} times as fast"
    )
    command = _seconds_for_folder([large])[1]
    print_row("The whole command on it", f"{command:.1f} s: {at_least(theirs / command, 5, 1)} times as fast")
    _, ours, theirs = _compare(large, _traced)
    print_row("Its arrays at their peak", f"{ours:.2f} GB against {theirs:.2f} GB: {against(ours / theirs, 1)}")


if __name__ == "__main__":
    main()
