"""The 48 orders in which a volume can be stored, and the order in which a model must see it.

An order is named as SimpleITK and nibabel name it: in LPS, the file's axes count towards the patient's left, back
(posterior) and head (superior). nnU-Net's arrays have the file's axes reversed.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

RAS = "RAS"
BODY_AXIS = {"R": 0, "L": 0, "A": 1, "P": 1, "S": 2, "I": 2}
# Slices count as thick from this multiple of the next spacing.
THICK_RATIO = 1.5


@dataclass(frozen=True)
class Turn:
    """From one order to another. New axis i is old axis `axes[i]`, reversed if `flips[i]`."""

    axes: tuple[int, ...] = (0, 1, 2)
    flips: tuple[bool, ...] = (False, False, False)

    @staticmethod
    def between(source: str, target: str) -> "Turn":
        old, new = source[::-1], target[::-1]
        old_body_axes = [BODY_AXIS[letter] for letter in old]
        axes = tuple(old_body_axes.index(BODY_AXIS[letter]) for letter in new)
        return Turn(axes, tuple(old[axis] != letter for axis, letter in zip(axes, new, strict=True)))

    def pick[Value](self, per_axis: Sequence[Value]) -> list[Value]:
        """A shape or a spacing in the new order."""
        return [per_axis[axis] for axis in self.axes]

    def apply(self, array: np.ndarray) -> np.ndarray:
        """A view of (..., D, H, W)."""
        first = array.ndim - 3
        moved = array.transpose(*range(first), *(first + axis for axis in self.axes))
        return np.flip(moved, tuple(first + axis for axis, is_flipped in enumerate(self.flips) if is_flipped))

    def then(self, second: "Turn") -> "Turn":
        flips = (one != other for one, other in zip(second.pick(self.flips), second.flips, strict=True))
        return Turn(tuple(second.pick(self.axes)), tuple(flips))

    @property
    def inverse(self) -> "Turn":
        axes = tuple(self.axes.index(axis) for axis in range(3))
        return Turn(axes, tuple(self.flips[axis] for axis in axes))


class Stored(NamedTuple):
    """How one scan lies in its array."""

    # None for a format that has no orientation.
    order: str | None
    spacing: Sequence[float]
    # False for a header whose orientation is a mere default.
    is_trusted: bool = True

    @property
    def thick_axis(self) -> int | None:
        _, middle, largest = sorted(self.spacing)
        return list(self.spacing).index(largest) if largest >= THICK_RATIO * middle else None

    @property
    def plane(self) -> int | None:
        """The body axis across its thick slices."""
        return None if self.thick_axis is None or not self.order else BODY_AXIS[self.order[::-1][self.thick_axis]]


def _commonest[Value](values: Iterable[Value]) -> tuple[Value, int]:
    return Counter(values).most_common(1)[0]


@dataclass(frozen=True)
class ModelOrder:
    """The order of a model's training scans, into which every other scan is turned."""

    # How most training scans were stored, and so what is assumed of a scan that does not say.
    usual: str
    # What the network sees. Thick slices in several planes have an order each, which keeps them on `thick_axis`.
    targets: tuple[str, ...]
    thick_axis: int | None = None
    is_trusted: bool = True

    @staticmethod
    def of(scans: Iterable[Stored]) -> "ModelOrder | None":
        """None if the scans have no orientation."""
        known = [scan for scan in scans if scan.order]
        if not known:
            return None
        trusted = [scan for scan in known if scan.is_trusted]
        is_trusted = 2 * len(trusted) > len(known)
        voters = trusted if is_trusted else known
        usual = str(_commonest(scan.order for scan in voters)[0])
        thick = [scan for scan in voters if scan.thick_axis is not None]
        if not thick:
            return ModelOrder(usual, (usual,), None, is_trusted)
        thick_axis, on_that_axis = _commonest(scan.thick_axis for scan in thick)
        if on_that_axis <= _commonest(scan.plane for scan in thick)[1]:
            return ModelOrder(usual, (usual,), thick_axis, is_trusted)
        by_plane: dict[int | None, str] = {}
        alike = Counter((scan.plane, str(scan.order)) for scan in thick if scan.thick_axis == thick_axis)
        for (plane, order), _ in alike.most_common():
            by_plane.setdefault(plane, order)
        return ModelOrder(usual, tuple(by_plane.values()), thick_axis, is_trusted)

    @property
    def is_single(self) -> bool:
        """Whether one order serves all scans, as it must for nnU-Net's reorienting readers."""
        return self.is_trusted and len(self.targets) == 1

    def counting_as_ras(self) -> "ModelOrder":
        """The same axes, each counting in the direction that those readers give it."""
        return replace(self, targets=("".join(RAS[BODY_AXIS[letter]] for letter in self.targets[0]),))

    def turn(self, scan: Stored) -> Turn:
        if not self.is_trusted and scan.thick_axis in (None, self.thick_axis):
            return Turn()
        source = scan.order if scan.order and (scan.is_trusted or not self.is_trusted) else self.usual
        turns = [Turn.between(source, target) for target in self.targets]
        if self.thick_axis is None:
            return turns[0]
        return next((turn for turn in turns if turn.axes[self.thick_axis] == scan.thick_axis), turns[0])
