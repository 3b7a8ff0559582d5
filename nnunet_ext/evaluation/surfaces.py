"""The surfaces of all structures in a label map, found in one pass, and the distances between two of them."""

from collections.abc import Sequence

import numpy as np
from scipy.spatial import KDTree

# Keeps the temporary arrays in the cache.
SLAB_VOXELS = 2**20


def border_voxels(labels: np.ndarray, ignored: np.ndarray | None) -> np.ndarray:
    """Flat indices of the labelled voxels that share a face with another label, or with the outside of the image.

    What lies in an ignored voxel is unknown, so a face shared with one is no border.
    """
    found, rows = [], max(1, SLAB_VOXELS // labels[0].size)
    for start in range(0, len(labels), rows):
        first = max(0, start - 1)
        window = slice(first, start + rows + 1)
        slab, known = labels[window], None if ignored is None else ~ignored[window]
        border = np.zeros(slab.shape, bool)
        for axis in range(labels.ndim):
            low, high, ends = ((slice(None),) * axis + (part,) for part in (slice(-1), slice(1, None), [0, -1]))
            differs = slab[low] != slab[high]
            if known is not None:
                differs &= known[low] & known[high]
            border[low] |= differs
            border[high] |= differs
            # Along the first axis this also marks the two rows that overlap other slabs, which are dropped below.
            border[ends] = True
        border &= slab != 0 if known is None else (slab != 0) & known
        found.append(np.flatnonzero(border[start - first :][:rows]) + start * labels[0].size)
    return np.concatenate(found)


def directed_distances(
    source: np.ndarray, target: np.ndarray, shape: Sequence[int], spacing: Sequence[float]
) -> np.ndarray:
    """From each voxel of one surface to the nearest of another, in the spacing's unit. Both are sorted flat indices."""

    def positions(indices: np.ndarray) -> np.ndarray:
        return np.stack(np.unravel_index(indices, shape), axis=1) * spacing

    distances = np.zeros(len(source))
    apart = target[np.searchsorted(target, source).clip(max=len(target) - 1)] != source
    if apart.any():
        tree = KDTree(positions(target), leafsize=32, balanced_tree=False, compact_nodes=False)
        distances[apart] = tree.query(positions(source[apart]), workers=-1)[0]
    return distances
