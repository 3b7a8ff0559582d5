"""The patch sizes that the planner chooses from."""

from collections.abc import Sequence
from math import lcm, prod

import numpy as np

from .networks.scanext import COARSE_RATIO
from .networks.unet import stock_topology

LARGEST_VOXELS = 256**3
SMALLEST_VOXELS = 24**3


def patch_multiples(patch: Sequence[int], spacing: Sequence[float], multiple: Sequence[int]) -> list[int]:
    return list(map(lcm, stock_topology(patch, spacing)[2], multiple))


def round_up(patch: Sequence[float], spacing: Sequence[float], multiple: Sequence[int]) -> list[int]:
    """The next size that nnU-Net could pool and that is a multiple of `multiple`."""
    size = [max(1, round(n)) for n in patch]
    while True:
        rounded = [n + -n % step for n, step in zip(size, patch_multiples(size, spacing, multiple), strict=True)]
        if rounded == size:
            return size
        size = rounded


def candidate_patches(
    median_shape: Sequence[float], spacing: Sequence[float], multiple: Sequence[int]
) -> list[list[int]]:
    """Largest first, as nnU-Net has it: from a cube in millimetres, shrink the axis that covers most of the image."""
    cube = np.reciprocal(np.asarray(spacing, float))
    target = np.minimum(cube * (LARGEST_VOXELS / cube.prod()) ** (1 / 3), median_shape)
    patches = [round_up(target.tolist(), spacing, multiple)]
    while prod(patches[-1]) > SMALLEST_VOXELS and target.max() > 8:
        target[np.argmax(np.where(target > 8, target / median_shape, 0))] *= 0.95
        if prod(patch := round_up(target.tolist(), spacing, multiple)) < prod(patches[-1]):
            patches.append(patch)
    return patches


def paper_patch(median_shape: Sequence[float], spacing: Sequence[float], multiple: Sequence[int]) -> list[int]:
    """SCANeXt's patch for the benchmark of like geometry, cut down where the images are much smaller."""
    if spacing[0] < COARSE_RATIO * min(spacing):
        published = (128, 128, 128)
    else:
        published = (16, 160, 160) if median_shape[0] < 32 else (64, 128, 128)
    return round_up([n if m >= n / 2 else m for n, m in zip(published, median_shape, strict=True)], spacing, multiple)
