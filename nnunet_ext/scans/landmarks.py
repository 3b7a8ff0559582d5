"""Places in a mask or a volume."""

from collections.abc import Sequence

import numpy as np


def bounding_box(mask: np.ndarray, margins: Sequence[int] | None = None) -> tuple[slice, ...]:
    """The whole array if the mask is empty."""
    box: list[slice] = []
    for axis, margin in enumerate(margins or [0] * mask.ndim):
        marked = np.flatnonzero(mask[tuple(box)].any(tuple(other for other in range(mask.ndim) if other != axis)))
        first, last = (int(marked[0]), int(marked[-1])) if len(marked) else (0, mask.shape[axis] - 1)
        box.append(slice(max(0, first - margin), min(mask.shape[axis], last + 1 + margin)))
    return tuple(box)


def thinned(volume: np.ndarray, voxels: int) -> np.ndarray:
    """A view of about this many voxels of (D, H, W), on a regular grid."""
    step = max(1, round((volume.size / voxels) ** (1 / 3)))
    return volume[::step, ::step, ::step]


def busiest_voxel(mask: np.ndarray) -> list[int]:
    """A voxel of the mask: in its fullest slice, in the fullest row of that, and in the middle of that row's voxels."""
    index = []
    while mask.ndim > 1:
        counts = np.count_nonzero(mask, tuple(range(1, mask.ndim)))
        fullest = np.flatnonzero(counts == counts.max())
        index.append(int(fullest[len(fullest) // 2]))
        mask = mask[index[-1]]
    marked = np.flatnonzero(mask == mask.max())
    return [*index, int(marked[len(marked) // 2])]
