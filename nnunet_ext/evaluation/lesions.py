"""Each connected part of a structure as a lesion: which were found, missed or invented."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import nan, prod

import numpy as np
from scipy import ndimage

from .metrics import Structures, structure_mask

# A lesion counts as found if one predicted lesion overlaps it this well.
MATCH_IOU = 0.1


@dataclass(frozen=True)
class LesionScores:
    lesions_found: int
    lesions_missed: int
    lesions_false: int
    # Of all the false lesions.
    false_volume: float
    # These two are NaN if neither side has a lesion.
    lesion_f1: float
    lesion_dice: float


@dataclass(frozen=True)
class Lesions:
    # Each voxel's lesion, from 1.
    numbers: np.ndarray
    # By number. 0 for the background, and for a part that is too small to count.
    voxels: np.ndarray

    @staticmethod
    def of(mask: np.ndarray, min_voxels: float) -> "Lesions":
        """Voxels that touch at a corner are connected."""
        numbers, count = ndimage.label(mask, np.ones((3,) * mask.ndim))
        voxels = np.bincount(numbers[mask], minlength=count + 1)
        return Lesions(numbers, voxels * (voxels >= min_voxels))

    @property
    def count(self) -> int:
        return int(np.count_nonzero(self.voxels))


def match(true: Lesions, predicted: Lesions) -> dict[int, float]:
    """By predicted lesion, its Dice with its partner. The best overlaps pair first, and each lesion pairs once."""
    both = (true.numbers > 0) & (predicted.numbers > 0)
    codes = true.numbers[both].astype(np.int64) * len(predicted.voxels) + predicted.numbers[both]
    codes, shared = np.unique(codes, return_counts=True)
    ones, others = np.divmod(codes, len(predicted.voxels))
    counts = (true.voxels[ones] > 0) & (predicted.voxels[others] > 0)
    ones, others, shared = ones[counts], others[counts], shared[counts]
    sizes = true.voxels[ones] + predicted.voxels[others]
    iou, taken, dice = shared / (sizes - shared), set(), dict[int, float]()
    for pair in np.argsort(-iou, kind="stable"):
        if iou[pair] >= MATCH_IOU and ones[pair] not in taken and others[pair] not in dice:
            taken.add(ones[pair])
            dice[int(others[pair])] = float(2 * shared[pair] / sizes[pair])
    return dice


def false_lesions(is_true: np.ndarray, is_predicted: np.ndarray, min_voxels: float) -> np.ndarray:
    """As a mask."""
    predicted = Lesions.of(is_predicted, min_voxels)
    is_false = predicted.voxels > 0
    is_false[list(match(Lesions.of(is_true, min_voxels), predicted))] = False
    return is_false[predicted.numbers]


def _score(true: Lesions, predicted: Lesions, voxel_size: float) -> LesionScores:
    dice = match(true, predicted)
    found, missed, false = len(dice), true.count - len(dice), predicted.count - len(dice)
    false_voxels = int(predicted.voxels.sum() - predicted.voxels[list(dice)].sum())
    if not (lesions := found + missed + false):
        return LesionScores(0, 0, 0, 0.0, nan, nan)
    f1 = 2 * found / (found + lesions)
    return LesionScores(found, missed, false, false_voxels * voxel_size, f1, sum(dice.values()) / lesions)


def least_voxels(min_size: float, spacing: Sequence[float]) -> float:
    # Headers hold spacings in fp32, so a lesion of just the least size may come out a hair under it.
    return min_size / prod(spacing) * (1 - 1e-6)


def score_lesions(
    reference: np.ndarray,
    prediction: np.ndarray,
    spacing: Sequence[float],
    structures: Structures,
    ignore_label: int | None,
    min_size: float,
) -> dict[str, LesionScores]:
    """For two label maps in 2D or 3D. Parts under `min_size`, in the spacing's unit, are dropped from both."""
    if ignore_label is not None:
        prediction = np.where(reference == ignore_label, 0, prediction)
    highest, scores = max(max(values) for values in structures.values()), {}
    boxes = [
        [tuple(slice(0, n) for n in side.shape), *ndimage.find_objects(side, highest)]
        for side in (reference, prediction)
    ]
    for name, values in structures.items():
        own = [box for side in boxes for value in values if (box := side[value])] or [(slice(0, 1),) * reference.ndim]
        around = tuple(slice(min(s.start for s in axis), max(s.stop for s in axis)) for axis in zip(*own, strict=True))
        masks = (structure_mask(side[around], values) for side in (reference, prediction))
        true, predicted = (Lesions.of(mask, least_voxels(min_size, spacing)) for mask in masks)
        scores[name] = _score(true, predicted, prod(spacing))
    return scores
