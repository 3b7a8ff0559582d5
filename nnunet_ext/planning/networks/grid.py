from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

MIN_EDGE = 4
LARGE_PATCH_VOXELS = 2**19


@dataclass(frozen=True)
class Grid:
    """A feature map's size and the millimetres between its cells."""

    size: Sequence[int]
    spacing: Sequence[float]

    @property
    def cells(self) -> int:
        return prod(self.size)

    @property
    def is_large(self) -> bool:
        """Whether a patch of this size has work for a network at its published size."""
        return self.cells >= LARGE_PATCH_VOXELS

    def strided(self, stride: Sequence[int]) -> "Grid":
        return Grid(
            [n // s for n, s in zip(self.size, stride, strict=True)],
            [mm * s for mm, s in zip(self.spacing, stride, strict=True)],
        )

    def takes(self, axis: int, stride: int) -> bool:
        return self.size[axis] % stride == 0 and self.size[axis] // stride >= MIN_EDGE

    def axes_to_halve(self, coarse_ratio: float) -> list[int]:
        """The axes long enough to halve, less those `coarse_ratio` times as coarse as the finest of them."""
        axes = [axis for axis in range(3) if self.takes(axis, 2)]
        return [axis for axis in axes if self.spacing[axis] < coarse_ratio * min(self.spacing[a] for a in axes)]

    def kernel_size(self) -> list[int]:
        """3×3×3, but flat along an axis whose neighbours are more than twice as far off as the nearest."""
        return [1 if mm > 2 * min(self.spacing) else 3 for mm in self.spacing]


def halving(axes: Sequence[int]) -> list[int]:
    return [2 if axis in axes else 1 for axis in range(3)]
