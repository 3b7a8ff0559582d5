"""Finds the axes along which two classes are each other's mirror image, as the kidneys are.

Mirroring a patch along such an axis, or turning it far, would put each class on the other's side.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import combinations
from typing import Any

import numpy as np

from ..store.preprocessed import Blob

# Two classes lie apart if their centres are this many of their spreads away. Two halves of a ball have three.
APART = 2
# The share of cases in which the same class must be on the same side.
CONSISTENT = 0.8
# The largest ratio of two twins' spreads. Across the midline anatomy comes in pairs, so less likeness is enough.
ALIKE, ALIKE_ACROSS_MIDLINE = 1.25, 2
SIDES = {"left": "left", "lt": "left", "l": "left", "right": "right", "rt": "right", "r": "right"}


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|[^\W\d_]+", name)]


def has_left_right_pair(label_names: Iterable[str]) -> bool:
    """Whether two names differ only in their side, as `kidney_left` and `Right Kidney` or `Lung_L` and `Lung_R`."""
    seen = set()
    for name in label_names:
        words = _words(re.sub(r"^(left|right)|(left|right)$", r" \g<0> ", name, flags=re.IGNORECASE))
        for position, word in enumerate(words):
            if word in SIDES:
                seen.add((SIDES[word], tuple(sorted(words[:position] + words[position + 1 :]))))
    return any(("right", rest) in seen for side, rest in seen if side == "left")


def _twin_axes(one: Mapping[int, Blob], other: Mapping[int, Blob], midline_axis: int | None) -> Iterator[int]:
    """Each class has its blobs by case."""
    spreads = np.array([np.median([blob.spread for blob in blobs.values()], axis=0) for blobs in (one, other)])
    unlikeness = (spreads.max(0) / spreads.min(0)).max()
    if unlikeness > ALIKE_ACROSS_MIDLINE:
        return
    offsets = np.array([one[case].centre - other[case].centre for case in one if case in other])
    if not len(offsets):
        # No case has both, as in a study of one diseased side.
        centres = [np.array([blob.centre for blob in blobs.values()]) for blobs in (one, other)]
        offsets = centres[0] - np.median(centres[1], axis=0)
    offset = np.median(offsets, axis=0)
    axis = int(np.abs(offset).argmax())
    is_apart = abs(offset[axis]) >= APART * spreads[:, axis].mean()
    is_consistent = np.mean(offsets[:, axis] * offset[axis] > 0) >= CONSISTENT
    if is_apart and is_consistent and (axis == midline_axis or unlikeness <= ALIKE):
        yield axis


def sided_axes(label_names: Iterable[str], cases: Sequence[Mapping[Any, Blob]], midline_axis: int | None) -> set[int]:
    """For cases that lie alike, in which `midline_axis` runs from left to right, if their headers tell."""
    by_class: dict[Any, dict[int, Blob]] = {}
    for case, blobs in enumerate(cases):
        for label, blob in blobs.items():
            by_class.setdefault(label, {})[case] = blob
    axes = {axis for pair in combinations(by_class.values(), 2) for axis in _twin_axes(*pair, midline_axis)}
    # Positions cannot show a pair whose scans are each cropped to one side, as those of knees are.
    if has_left_right_pair(label_names):
        return axes | {midline_axis} if midline_axis is not None else axes or {0, 1, 2}
    return axes
