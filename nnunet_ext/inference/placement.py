"""Decides, before any work is done, how many tiles go through a network at once and where the volumes live."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

import torch

from ..core.device import CPU, is_cuda

FLOAT_BYTES, HALF_BYTES = 4, 2
# How many feature maps of its first stage's width a network holds at its fullest moment.
FEATURE_MAPS = 8
# One fold's logits in half precision, their sum, and a mirrored copy.
BYTES_PER_LOGIT = HALF_BYTES + 2 * FLOAT_BYTES
# Larger batches than these gain little. On the CPU they lose, unless the process keeps its freed memory.
CUDA_BATCH_VOXELS, BATCH_VOXELS = 2**23, 2**19
# Of the free memory: what the tiles may take, and what they and the volumes may take together.
TILE_SHARE, USABLE_SHARE = 0.4, 0.8


@dataclass(frozen=True)
class Tile:
    """One pass of a model."""

    patch: Sequence[int]
    first_stage_width: int
    classes: int

    @property
    def bytes(self) -> int:
        per_voxel = HALF_BYTES * FEATURE_MAPS * self.first_stage_width + BYTES_PER_LOGIT * self.classes
        return prod(self.patch) * per_voxel


@dataclass(frozen=True)
class Demand:
    """One model's work on one case."""

    tile: Tile
    batch_size: int
    input_channels: int
    shape: Sequence[int]
    # Before resampling.
    scan_voxels: int

    @property
    def volume_bytes(self) -> int:
        """The image with the copies that resampling makes, and the running sums of one layer of tiles."""
        padded = [max(sizes) for sizes in zip(self.shape, self.tile.patch, strict=True)]
        image = 3 * self.input_channels * max(self.scan_voxels, prod(padded))
        return FLOAT_BYTES * (image + (self.tile.classes + 1) * self.tile.patch[0] * prod(padded[1:]))


def batch_size_for(tile: Tile, device: torch.device, free: float) -> int:
    """It does not depend on the scan, since each new size would cost a compilation."""
    voxels = CUDA_BATCH_VOXELS if is_cuda(device) else BATCH_VOXELS
    return max(1, int(min(TILE_SHARE * free / tile.bytes, voxels / prod(tile.patch))))


def place_volumes(demands: Sequence[Demand], device: torch.device, free: float) -> torch.device:
    """On a CUDA device if they leave room for every model's batch. Other devices lack some of their operators."""
    needed = sum(demand.volume_bytes + demand.batch_size * demand.tile.bytes for demand in demands)
    return device if is_cuda(device) and needed <= USABLE_SHARE * free else CPU
