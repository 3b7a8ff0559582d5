"""The smaller patches with which a run may begin (Fischer et al., progressive growing of patch size)."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..network_architectures.layers.strides import total_stride

# No side is cut below so many voxels, or below so many cells of the network's coarsest grid.
MIN_SIDE, MIN_CELLS = 16, 3


def coarsest_stride(configuration: Mapping[str, Any]) -> Sequence[int]:
    """The whole patch, for a network that does not state its strides."""
    strides = configuration["architecture"]["arch_kwargs"].get("strides")
    return total_stride(strides) if strides else configuration["patch_size"]


def growing_patches(configuration: Mapping[str, Any], shares: Sequence[float]) -> list[list[int]]:
    """A patch with about each share of the voxels, and then the full one."""
    patch, stride = list(configuration["patch_size"]), coarsest_stride(configuration)
    least = [min(side, step * max(MIN_CELLS, -(-MIN_SIDE // step))) for side, step in zip(patch, stride, strict=True)]
    if configuration["architecture"]["arch_kwargs"].get("input_depth"):
        least[0] = patch[0]
    axes = max(1, sum(low < side for low, side in zip(least, patch, strict=True)))
    early = [
        [
            max(low, step * round(side * share ** (1 / axes) / step))
            for side, step, low in zip(patch, stride, least, strict=True)
        ]
        for share in shares
    ]
    return [*early, patch]
