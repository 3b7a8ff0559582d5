"""Rotation and scaling of one sample. An n×n matrix acts on the last n axes."""

from collections.abc import Sequence
from itertools import product

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

OUTSIDE = -1
# Added in proportion to a corner's own weight, so that the nearest voxel decides between equal votes.
TIE_BREAK = 1e-4


def source_positions(affine: np.ndarray, centre: Sequence[float], size: Sequence[int], device: torch.device) -> Tensor:
    """(n, *size): where each voxel of the patch lies in the source, whose `centre` the patch is centred on."""
    offsets = torch.meshgrid([torch.arange(n, device=device) - (n - 1) / 2 for n in size], indexing="ij")
    positions = []
    for row, middle in zip(affine.tolist(), centre, strict=True):
        position = offsets[0] * row[0] + middle
        for weight, offset in zip(row[1:], offsets[1:], strict=True):
            position.add_(offset, alpha=weight)
        positions.append(position)
    return torch.stack(positions)


def warp_image(image: Tensor, positions: Tensor) -> Tensor:
    """Linear interpolation, with zeros outside."""
    n = len(positions)
    source = image.shape[-n:]
    grid = torch.stack([(2 * positions[axis] + 1) / source[axis] - 1 for axis in reversed(range(n))], dim=-1)
    # The CPU kernel runs in parallel over the batch only, so the patch goes in as a batch of slabs.
    slabs = len(grid) if n == 3 else 1
    planes = image.reshape(1, -1, *source).expand(slabs, -1, *source)
    warped = F.grid_sample(planes, grid.unflatten(0, (slabs, -1)), align_corners=False)
    return warped.transpose(0, 1).reshape(*image.shape[:-n], *positions.shape[1:])


def _vote(corners: Tensor, fractions: Tensor) -> Tensor:
    """The label with the most interpolation weight, from (2ⁿ, ...) corner labels and (n, ...) fractions."""
    weights = torch.ones_like(fractions[:1])
    for fraction in fractions.flip(0):
        weights = torch.cat([weights * (1 - fraction), weights * fraction])
    votes = (weights * TIE_BREAK).expand(corners.shape).clone()
    for label, weight in zip(corners, weights, strict=True):
        votes.addcmul_((corners == label).to(votes.dtype), weight)
    return corners.gather(0, votes.max(0, keepdim=True).indices)[0]


def warp_labels(labels: Tensor, positions: Tensor, borders_only: bool) -> Tensor:
    """What interpolating each label's indicator and taking the largest gives, at a cost free of their number.

    Few voxels lie between labels. `borders_only` votes on those alone, but has to wait for the device to find them.
    """
    n = len(positions)
    padded = F.pad(labels, [1] * 2 * n, value=OUTSIDE).contiguous()
    source, steps = padded.shape[-n:], padded.stride()[-n:]
    inside = torch.stack([(p.flatten() + 1).clamp_(0, size - 1.001) for p, size in zip(positions, source, strict=True)])
    first_corner = inside.long()
    index = sum((corner * step for corner, step in zip(first_corner[:-1], steps, strict=False)), first_corner[-1])
    flat = padded.flatten(-n).flatten(0, -2)
    shifts = [int(np.dot(corner, steps)) for corner in product((0, 1), repeat=n)]
    corners = torch.stack([flat[:, shift:].gather(1, index.expand(len(flat), -1)) for shift in shifts])
    if borders_only:
        warped = corners[0]
        rows, voxels = (corners.amin(0) != corners.amax(0)).nonzero(as_tuple=True)
        warped[rows, voxels] = _vote(corners[:, rows, voxels], inside[:, voxels].frac())
    else:
        warped = _vote(corners, inside.frac()[:, None])
    return warped.reshape(*labels.shape[:-n], *positions.shape[1:])
