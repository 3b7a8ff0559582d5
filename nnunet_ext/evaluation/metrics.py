"""Overlap and surface distance of one case's structures."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from math import nan, prod

import numpy as np

from .surfaces import SLAB_VOXELS, border_voxels, directed_distances

# Each structure's name, and the label values that make it up.
Structures = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class Scores:
    """NaN where a measure is not defined."""

    dice: float
    iou: float
    hd95: float
    nsd: float
    assd: float
    avg_hd: float
    volume_reference: float
    volume_prediction: float


def structure_mask(labels: np.ndarray, values: Sequence[int]) -> np.ndarray:
    return reduce(np.logical_or, (labels == value for value in values))


def confusion_of(reference: np.ndarray, prediction: np.ndarray, values: int) -> np.ndarray:
    """Voxels by reference and predicted value, leaving out those that are background in both."""
    counts, flat = np.zeros(values**2, np.int64), (reference.ravel(), prediction.ravel())
    for start in range(0, reference.size, SLAB_VOXELS):
        truth, found = (labels[start : start + SLAB_VOXELS] for labels in flat)
        either = (truth | found) != 0
        counts += np.bincount(truth[either].astype(np.intp) * values + found[either], minlength=values**2)
    return counts.reshape(values, values)


class _Surfaces:
    def __init__(self, labels: np.ndarray, ignored: np.ndarray | None) -> None:
        self._labels, self._ignored = labels, ignored
        self._voxels = border_voxels(labels, ignored)
        self._values = labels.ravel()[self._voxels]

    def of(self, values: tuple[int, ...]) -> np.ndarray:
        if len(values) == 1:
            return self._voxels[self._values == values[0]]
        return border_voxels(structure_mask(self._labels, values), self._ignored)


def score_case(
    reference: np.ndarray,
    prediction: np.ndarray,
    spacing: Sequence[float],
    structures: Structures,
    ignore_label: int | None,
    tolerance: float,
) -> dict[str, Scores]:
    """For two label maps of unsigned integers, in 2D or 3D. `tolerance` is the NSD's, in the spacing's unit."""
    ignored = None if ignore_label is None else reference == ignore_label
    count = 1 + max(ignore_label or 0, *(value for values in structures.values() for value in values))
    confusion = confusion_of(reference, prediction, count)
    if ignore_label is not None:
        confusion[ignore_label] = 0
    confusion[0, 0] = reference.size - confusion.sum() - (0 if ignored is None else np.count_nonzero(ignored))
    surfaces = _Surfaces(reference, ignored), _Surfaces(prediction, ignored)
    diagonal, scores = float(np.linalg.norm(np.multiply(reference.shape, spacing))), {}
    for name, values in structures.items():
        true, found = int(confusion[list(values)].sum()), int(confusion[:, list(values)].sum())
        volumes = true * prod(spacing), found * prod(spacing)
        if not (true and found):
            overlap, distance = (0.0, diagonal) if true or found else (nan, nan)
            scores[name] = Scores(overlap, overlap, distance, overlap, distance, distance, *volumes)
            continue
        both, hd95, nsd, assd, avg_hd = int(confusion[np.ix_(values, values)].sum()), nan, nan, nan, nan
        truth, predicted = (each.of(values) for each in surfaces)
        # Sparse labels can leave a structure with no known border.
        if len(truth) and len(predicted):
            forth, back = (
                directed_distances(*pair, reference.shape, spacing) for pair in ((predicted, truth), (truth, predicted))
            )
            pooled = np.concatenate([forth, back])
            hd95, avg_hd = float(max(np.quantile(forth, 0.95), np.quantile(back, 0.95))), float(forth.mean())
            # Headers hold spacings in fp32, so a distance of just the tolerance may come out a hair over it.
            nsd, assd = float(np.mean(pooled <= tolerance * (1 + 1e-6))), float(pooled.mean())
        scores[name] = Scores(
            2 * both / (true + found), both / (true + found - both), hd95, nsd, assd, avg_hd, *volumes
        )
    return scores
