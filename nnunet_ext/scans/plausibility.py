"""Whether a scan is plainly unlike a dataset's. The margins are wide, so that a sound scan from elsewhere passes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np

from .landmarks import thinned

SAMPLED_VOXELS = 2**18
# A spacing is wrong if it lies this far outside the known ones, and the scan's size in millimetres is off with it.
SPACING_MARGIN, SIZE_MARGIN = 2.5, 3
# Thick slices through a whole body are sound, so a single axis must be off by more.
SINGLE_AXIS_MARGIN = 8
SCALE_MARGIN = 100
# A dataset that reaches below this has fat or air in Hounsfield units, and no scan of it lacks negative values.
HOUNSFIELD_LOW = -100
# Two channels can be told apart by their levels if these differ by the first factor, and a scan reverses them by the
# second.
DISTINCT_LEVELS, REVERSED_LEVELS = 10, 3


@dataclass(frozen=True)
class Levels:
    """A channel's intensities. `low` and `high` are the percentiles 0.5 and 99.5."""

    minimum: float
    low: float
    high: float
    maximum: float

    @staticmethod
    def of(channel: np.ndarray) -> "Levels":
        sample = thinned(channel, SAMPLED_VOXELS)
        # Zeros pad many scans, and say nothing about their scale.
        low, high = np.percentile(sample[sample != 0], [0.5, 99.5]) if sample.any() else (0, 0)
        return Levels(float(channel.min()), float(low), float(high), float(channel.max()))

    @property
    def magnitude(self) -> float:
        return max(abs(self.low), abs(self.high))


@dataclass(frozen=True)
class UsualChannel:
    name: str
    levels: Levels
    # Whether its values mean something by themselves. Normalising each scan makes any scale right.
    is_calibrated: bool


def _sizes(values: np.ndarray) -> str:
    return "×".join(f"{value:.3g}" for value in values)


def flat_or_repeated(voxels: np.ndarray | Sequence[np.ndarray], levels: Sequence[Levels]) -> Iterator[str]:
    """What is wrong with these (D, H, W) channels, whatever the dataset."""
    for channel, found in enumerate(levels):
        if found.minimum == found.maximum:
            yield f"channel {channel} is blank: every voxel is {found.minimum:g}"
    # A grey picture that was saved in colour has three equal channels.
    for one, other in combinations(range(len(levels)), 2) if len(voxels[0]) > 1 else ():
        is_blank = levels[one].minimum == levels[one].maximum
        if not is_blank and levels[one] == levels[other] and np.array_equal(voxels[one], voxels[other]):
            yield f"channels {one} and {other} hold the same image"


def _is_swapped(found: tuple[Levels, Levels], usual: tuple[Levels, Levels]) -> bool:
    """The first is usually the one with large or negative values."""
    is_distinct = usual[0].magnitude > DISTINCT_LEVELS * usual[1].magnitude
    has_fallen = REVERSED_LEVELS * found[0].magnitude < min(found[1].magnitude, usual[0].magnitude)
    is_signed = usual[0].minimum < HOUNSFIELD_LOW and usual[1].low >= 0
    by_sign = is_signed and found[0].low >= 0 and found[1].low < HOUNSFIELD_LOW
    return (is_distinct and has_fallen) or by_sign


def unusual_intensities(levels: Sequence[Levels], usual: Sequence[UsualChannel]) -> Iterator[str]:
    sound = {c: found for c, found in enumerate(levels[: len(usual)]) if found.minimum < found.maximum}
    for one, other in combinations(list(sound), 2):
        found, known = (levels[one], levels[other]), (usual[one].levels, usual[other].levels)
        if _is_swapped(found, known) or _is_swapped(found[::-1], known[::-1]):
            yield f"channels {one} and {other} seem swapped; they should be {usual[one].name} and {usual[other].name}"
            return
    for channel, own in sound.items():
        expected = usual[channel].levels
        lacks_negatives = expected.minimum < HOUNSFIELD_LOW and own.minimum >= 0
        is_too_large = own.magnitude > SCALE_MARGIN * max(-expected.minimum, expected.maximum)
        is_too_small = SCALE_MARGIN * max(-own.minimum, own.maximum) < expected.magnitude
        if usual[channel].is_calibrated and (lacks_negatives or is_too_large or is_too_small):
            yield (
                f"channel {channel} ({usual[channel].name}) seems to be in other units: it runs from {own.minimum:.4g} "
                f"to {own.maximum:.4g}, and the dataset's scans from {expected.minimum:.4g} to {expected.maximum:.4g}"
            )


@dataclass(frozen=True)
class UsualSize:
    """Spacings and sizes are sorted, which makes them the same in every storage order."""

    finest: np.ndarray
    coarsest: np.ndarray
    median_size: np.ndarray

    @staticmethod
    def of(spacings: Sequence[Any], shapes: Sequence[Sequence[int]], trim: float = 0) -> "UsualSize":
        """`trim` is the percentage at each end that may itself be wrong."""
        ordered, sizes = np.sort(spacings, axis=1), np.sort(np.multiply(spacings, shapes), axis=1)
        finest, coarsest = np.percentile(ordered, [trim, 100 - trim], axis=0, method="nearest")
        return UsualSize(finest, coarsest, np.median(sizes, axis=0))

    def unusual(self, spacing: np.ndarray | Sequence[float], shape: Sequence[int]) -> Iterator[str]:
        ordered, size_ratios = np.sort(spacing), np.sort(np.multiply(spacing, shape)) / self.median_size
        for word, factors, size_factor in (
            ("small", self.finest / ordered, 1 / size_ratios.min()),
            ("large", ordered / self.coarsest, size_ratios.max()),
        ):
            is_off = (factors > SPACING_MARGIN).sum() > 1 or factors.max() > SINGLE_AXIS_MARGIN
            if is_off and size_factor > SIZE_MARGIN:
                yield (
                    f"its spacing of {_sizes(ordered)} mm is far too {word} beside the dataset's "
                    f"{_sizes(self.finest if word == 'small' else self.coarsest)} mm"
                )
