"""The random choices for one sample, with nnU-Net's probabilities and ranges. No image is touched here."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import combinations
from math import isclose

import numpy as np
from numpy.random import Generator


@dataclass
class Draw:
    # Maps offsets from the patch's centre to offsets in the source image. None is a plain crop.
    affine: np.ndarray | None = None
    # By the name of an intensity transform: the channels it applies to, and their parameters.
    intensity: dict[str, dict[int, float | list[float]]] = field(default_factory=dict)
    quarter_turns: list[tuple[int, tuple[int, int]]] = field(default_factory=list)
    mirrored_axes: list[int] = field(default_factory=list)
    noise_seed: int = 0


def rotation(axis: int, angle: float) -> np.ndarray:
    """A right-handed rotation about one of the three axes."""
    first, second = (axis + 1) % 3, (axis + 2) % 3
    matrix = np.eye(3)
    matrix[first, first] = matrix[second, second] = np.cos(angle)
    matrix[second, first], matrix[first, second] = np.sin(angle), -np.sin(angle)
    return matrix


def affine_matrix(angles: Sequence[float], scale: float) -> np.ndarray:
    """Three angles give a 3×3 matrix. One angle gives a 2×2 matrix for the last two axes."""
    if len(angles) == 1:
        return rotation(0, angles[0])[1:, 1:] * scale
    return rotation(2, angles[2]) @ rotation(1, angles[1]) @ rotation(0, angles[0]) * scale


def either_side_of_one(rng: Generator, low: float, high: float) -> float:
    return rng.uniform(low, 1) if rng.random() < 0.5 else rng.uniform(1, high)


@dataclass(frozen=True)
class Recipe:
    """No augmentation but mirroring. Axes count in 3D: a 2D patch is one slice deep."""

    mirror_axes: Sequence[int] = ()

    def draw(self, rng: Generator, channels: int) -> Draw:
        return Draw(mirrored_axes=[axis for axis in self.mirror_axes if rng.random() < 0.5])


@dataclass(frozen=True, kw_only=True)
class NnUNetRecipe(Recipe):
    angle_range: tuple[float, float]
    # Whether to leave the first axis alone when rotating, scaling and lowering the resolution.
    planar: bool
    # The other samples are only mirrored.
    augmented_share: float = 1

    def draw(self, rng: Generator, channels: int) -> Draw:
        draw = super().draw(rng, channels)
        if self.augmented_share < 1 and rng.random() >= self.augmented_share:
            return draw
        rotate, rescale = rng.random(2) < 0.2
        if rotate or rescale:
            angles = rng.uniform(*self.angle_range, size=1 if self.planar else 3) * rotate
            draw.affine = affine_matrix(angles.tolist(), rng.uniform(0.7, 1.4) if rescale else 1)

        def chosen(per_sample: float, per_channel: float = 1) -> list[int]:
            return [c for c in range(channels) if rng.random() < per_channel] if rng.random() < per_sample else []

        def resolution() -> list[float]:
            scale = rng.uniform(0.5, 1)
            return [1 if self.planar else scale, scale, scale]

        draw.noise_seed = int(rng.integers(2**63))
        draw.intensity = {
            "noise": dict.fromkeys(chosen(0.1), rng.uniform(0, 0.1)),
            "blur": {c: rng.uniform(0.5, 1, size=3).tolist() for c in chosen(0.2, 0.5)},
            "brightness": {c: either_side_of_one(rng, 0.75, 1.25) for c in chosen(0.15)},
            "contrast": {c: either_side_of_one(rng, 0.75, 1.25) for c in chosen(0.15)},
            "low_resolution": {c: resolution() for c in chosen(0.25, 0.5)},
            "inverted_gamma": {c: either_side_of_one(rng, 0.7, 1.5) for c in chosen(0.1)},
            "gamma": {c: either_side_of_one(rng, 0.7, 1.5) for c in chosen(0.3)},
        }
        return draw


@dataclass(frozen=True, kw_only=True)
class ThreeDTURecipe(Recipe):
    """The 3DTU paper's: quarter turns, and a change in brightness of the brightest 3% of voxels."""

    patch_size: Sequence[int]
    spacing: Sequence[float]
    # No turn moves these axes.
    sided_axes: Sequence[int] = ()

    def draw(self, rng: Generator, channels: int) -> Draw:
        draw = super().draw(rng, channels)
        draw.quarter_turns = [
            (int(rng.integers(4)), (a, b))
            for a, b in combinations([axis for axis in range(3) if axis not in self.sided_axes], 2)
            if self.patch_size[a] == self.patch_size[b] and isclose(self.spacing[a], self.spacing[b], rel_tol=0.01)
        ]
        draw.intensity = {"highlights": {c: rng.uniform(0.75, 1.25) for c in range(channels) if rng.random() < 0.5}}
        return draw
