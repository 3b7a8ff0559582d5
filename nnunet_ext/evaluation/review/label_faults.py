"""How well each usual slip in labelling would explain the difference between a case's labels and its prediction."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import ndimage
from scipy.optimize import linear_sum_assignment

from ...scans.geometry import Geometry
from ...scans.landmarks import bounding_box, busiest_voxel
from ..metrics import confusion_of

SWAPPED, STRUCTURE_MISSING, SHIFTED, SLICES_MISSING, HARD = (
    "swapped",
    "structure missing",
    "shifted",
    "slices missing",
    "hard",
)
SAMPLED_VOXELS = 4000
# A structure counts as missing if its label has less than this share of the predicted voxels.
MISSING_SHARE = 0.05
# Slices between labelled ones are seldom left out on purpose, and where a structure ends is often unclear by one.
GAP_WEIGHT, END_WEIGHT = 3, 0.5
# Staying comes first, so that it wins a tie.
STEPS = np.vstack([np.zeros((1, 3), int), np.eye(3, dtype=int), -np.eye(3, dtype=int)])
# For each axis, those within its slices.
ACROSS = ((1, 2), (0, 2), (0, 1))


@dataclass(frozen=True)
class Sign:
    cause: str
    # From 0 to about 1, in a unit of the cause's own.
    strength: float
    detail: str
    # If it is about one class: its label value, and its predicted volume, since a speck proves nothing.
    value: int | None = None
    volume: float = 0
    # Across which slices are missing.
    axis: int = 0


@dataclass(frozen=True)
class Findings:
    signs: list[Sign]
    # By label value, for the classes that either side has.
    dice: dict[int, float]
    labelled_volume: dict[int, float]


class LabelledCase:
    """A case's labels and its held-out prediction, both (D, H, W). It works on the box around their structures."""

    def __init__(self, reference: np.ndarray, prediction: np.ndarray, grid: Geometry, ignore_label: int | None) -> None:
        if ignore_label is not None:
            is_known = reference != ignore_label
            reference, prediction = reference * is_known, prediction * is_known
        self._whole_prediction, self._grid = prediction, grid
        box = bounding_box((reference | prediction) > 0)
        self._corner = np.array([side.start for side in box])
        self._reference, self._prediction = np.ascontiguousarray(reference[box]), np.ascontiguousarray(prediction[box])

    @cached_property
    def _attached(self) -> np.ndarray:
        """The predicted parts that touch any label. One that lies apart is no continuation of the labels."""
        parts, count = ndimage.label(self._prediction)
        touches = np.zeros(count + 1, bool)
        touches[parts[self._reference > 0]], touches[0] = True, False
        return touches[parts]

    def _of_classes(self, names: Mapping[int, str]) -> Findings:
        confusion, signs = confusion_of(self._reference, self._prediction, 1 + max(names)), []
        values = [value for value in names if confusion[value].any() or confusion[:, value].any()]
        labelled, predicted = confusion.sum(1)[values], confusion.sum(0)[values]
        # Of each labelled class with each predicted one.
        dice = 2 * confusion[np.ix_(values, values)] / np.add.outer(labelled, predicted).clip(min=1)
        # The bonus keeps a class in its place where moving it gains nothing.
        _, partners = linear_sum_assignment(dice + 1e-6 * np.eye(len(values)), maximize=True)
        voxel = float(self._grid.spacing.prod())
        for own, (value, other) in enumerate(zip(values, partners, strict=True)):
            name, about = names[value], (value, float(max(labelled[own], predicted[own]) * voxel))
            if (gain := dice[own, other] - dice[own, own]) > 0:
                signs.append(Sign(SWAPPED, gain, f"what is labelled {name} looks like {names[values[other]]}", *about))
            if labelled[own] < MISSING_SHARE * predicted[own]:
                signs.append(Sign(STRUCTURE_MISSING, 1, f"{name} is not labelled", *about))
            signs.append(Sign(HARD, 1 - dice[own, own], f"{name} has Dice {dice[own, own]:.2f}", *about))
        by_value = (dict(zip(values, each.tolist(), strict=True)) for each in (dice.diagonal(), labelled * voxel))
        return Findings(signs, *by_value)

    def _sample(self, labels: np.ndarray) -> tuple[np.ndarray, int]:
        """Indices of some of the foreground's voxels in the whole image, and the number of them all."""
        marked = np.flatnonzero(labels)
        sample = np.random.default_rng(0).choice(marked, SAMPLED_VOXELS)
        return np.column_stack(np.unravel_index(sample, labels.shape)) + self._corner, len(marked)

    def _moved(self) -> list[Sign]:
        """By the share of the labelled voxels that then lands on its own class."""
        (points, labelled), (targets, predicted) = map(self._sample, (self._reference, self._prediction))
        values, last = self._reference[*(points - self._corner).T], np.subtract(self._grid.shape, 1)

        def hits(moved: np.ndarray) -> float:
            inside = moved.clip(0, last)
            return float(np.mean((self._whole_prediction[*inside.T] == values) & (inside == moved).all(1)))

        def best_of(shifts: Iterable[np.ndarray]) -> np.ndarray:
            return max(shifts, key=lambda shift: hits(points + shift))

        shift = best_of([STEPS[0], np.rint(targets.mean(0) - points.mean(0)).astype(int)])
        while ((better := best_of(shift + STEPS)) != shift).any():
            shift = better
        before, shifted = hits(points), hits(points + shift)
        # Labels also land on a prediction that is merely larger, but then they leave most of it uncovered.
        fit, distance = min(1, labelled / predicted), np.linalg.norm(shift * self._grid.spacing)
        signs = [Sign(SHIFTED, fit * (shifted - before), f"the labels fit best {distance:.3g} mm from where they are")]
        mirrored = max(hits(np.where(np.arange(3) == axis, last - points, points)) for axis in range(3))
        if mirrored > shifted:
            signs.append(Sign(SWAPPED, fit * (mirrored - shifted), "the labels fit better as their mirror image"))
        return signs

    def _slices(self, axis: int) -> list[Sign]:
        """By the square root of each slice's area, so that the small slices at a structure's end count too."""
        has_labels = self._reference.any(ACROSS[axis])
        if has_labels.all():
            return []
        widths = np.sqrt(np.count_nonzero(self._attached, ACROSS[axis]))
        if not (count := np.count_nonzero(widths[~has_labels])):
            return []
        is_between = np.maximum.accumulate(has_labels) & np.maximum.accumulate(has_labels[::-1])[::-1]
        weights = np.select([is_between, ndimage.binary_dilation(has_labels)], [GAP_WEIGHT, END_WEIGHT], 1)
        share = (widths * weights)[~has_labels].sum() / widths.sum()
        detail = f"{count} of the {np.count_nonzero(widths)} slices with a prediction have no labels"
        return [Sign(SLICES_MISSING, share, detail, axis=axis)]

    def examine(self, names: Mapping[int, str]) -> Findings:
        """`names` has each foreground label value."""
        findings = self._of_classes(names)
        # Nobody draws across thick slices.
        axes = range(3) if (thick := self._grid.stored.thick_axis) is None else [thick]
        if self._reference.any() and self._prediction.any():
            findings.signs.extend([*self._moved(), *(sign for axis in axes for sign in self._slices(axis))])
        return findings

    def _trouble(self, sign: Sign | None) -> np.ndarray:
        if sign and sign.cause == SLICES_MISSING:
            return self._attached & ~self._reference.any(ACROSS[sign.axis], keepdims=True)
        if sign is None or sign.value is None:
            return self._reference > 0
        is_labelled, is_predicted = self._reference == sign.value, self._prediction == sign.value
        if sign.cause == STRUCTURE_MISSING and (attached := is_predicted & self._attached).any():
            return attached
        return is_labelled if sign.cause == SWAPPED else is_labelled != is_predicted

    def place(self, sign: Sign | None) -> list[int]:
        """The voxel at which a sign shows best."""
        return (self._corner + busiest_voxel(self._trouble(sign))).tolist()
