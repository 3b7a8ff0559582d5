"""An image as the tiles of nnU-Net's sliding window."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import torch
from nnunetv2.inference.sliding_window_prediction import compute_steps_for_sliding_window
from torch import Tensor
from torch.nn import functional as F

from .model import Model

Corner = tuple[int, ...]
Box = tuple[slice, ...]
# As dimensions of a (C, D, H, W) tile.
Flips = tuple[int, ...]


def patch_in_3d(model: Model) -> list[int]:
    return [1, *model.configuration.patch_size][-3:]


def mirrorings(model: Model, mirroring: bool, reversed_axes: Sequence[int] = ()) -> list[Flips]:
    """The image's `reversed_axes` are flipped where others are not."""
    first = 4 - len(model.configuration.patch_size)
    dims = [first + axis for axis in model.mirror_axes] if mirroring else []
    always = {axis + 1 for axis in reversed_axes}
    subsets = (flips for count in range(len(dims) + 1) for flips in combinations(dims, count))
    return [tuple(always.symmetric_difference(flips)) for flips in subsets]


@dataclass(frozen=True)
class Tiles:
    model: Model
    # At least as large as the patch.
    image: Tensor
    # A cascade's first labels.
    previous: Tensor | None
    # Where the image lies within its padding.
    inside: Box

    @staticmethod
    def of(model: Model, image: Tensor, previous: Tensor | None) -> "Tiles":
        shape = image.shape[1:]
        missing = [max(0, size - n) for size, n in zip(patch_in_3d(model), shape, strict=True)]
        if any(missing):
            padding = [amount for gap in reversed(missing) for amount in (gap // 2, gap - gap // 2)]
            image, previous = F.pad(image, padding), None if previous is None else F.pad(previous, padding)
        inside = tuple(slice(gap // 2, gap // 2 + n) for gap, n in zip(missing, shape, strict=True))
        return Tiles(model, image, previous, inside)

    @property
    def patch(self) -> list[int]:
        return patch_in_3d(self.model)

    def starts(self, step_size: float) -> list[Sequence[int]]:
        """Of the tiles along each axis."""
        patch, shape = self.model.configuration.patch_size, self.image.shape[1:]
        slices = [range(shape[0])] * (3 - len(patch))
        return [*slices, *compute_steps_for_sliding_window(shape[-len(patch) :], patch, step_size)]

    def box(self, corner: Corner) -> Box:
        return tuple(slice(start, start + size) for start, size in zip(corner, self.patch, strict=True))

    def core(self, corner: Corner, all_starts: Sequence[Sequence[int]]) -> Box:
        """The part of a tile that is nearer to its centre than to any other's, where it has most of the say."""
        core = []
        for starts, own, side in zip(all_starts, corner, self.patch, strict=True):
            index = starts.index(own)
            low = (side - (own - starts[index - 1]) + 1) // 2 if index else 0
            high = (side + (starts[index + 1] - own) + 1) // 2 if index + 1 < len(starts) else side
            core.append(slice(low, high))
        return tuple(core)

    def _cut(self, corner: Corner) -> Tensor:
        box = self.box(corner)
        tile = self.image[(slice(None), *box)]
        if self.previous is None:
            return tile
        classes = torch.tensor(self.model.labels.foreground_labels, device=tile.device)
        return torch.cat([tile, self.previous[box] == classes.view(-1, 1, 1, 1)])

    def batch(self, views: Sequence[tuple[Corner, Flips]]) -> Tensor:
        """As the network takes it, in 2D or 3D."""
        tiles = torch.stack([self._cut(corner).flip(flips) for corner, flips in views])
        return tiles.view(len(views), -1, *self.model.configuration.patch_size)

    def turned_back(self, output: Tensor, flips: Flips, part: Box | None = None) -> Tensor:
        """The network's output for one view, as (K, D, H, W): of the whole tile, or of a `part` of it."""
        volume = output.view(len(output), *self.patch)
        for dim, side in enumerate(part or (), start=1):
            start = volume.shape[dim] - side.stop if dim in flips else side.start
            volume = volume.narrow(dim, start, side.stop - side.start)
        return volume.flip(flips) if flips else volume
