"""What to show of a case: which way up, which part, which slices and which grey values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from nibabel.orientations import apply_orientation, io_orientation

from ...scans.geometry import Geometry
from ...scans.landmarks import bounding_box, thinned
from ..lesions import Lesions
from ..metrics import structure_mask

# Around the structures, in millimetres. Without a crop, a small lesion in a large scan would be a dot.
MARGIN = 30
SAMPLED_VOXELS = 2**17


@dataclass(frozen=True)
class Plane:
    # (C, height, width), with the top row first.
    channels: np.ndarray
    segmentations: Mapping[str, np.ndarray]
    height_mm: float
    width_mm: float


@dataclass(frozen=True)
class CaseView:
    # Axial, coronal and sagittal; for a 2D image, its one plane.
    planes: Sequence[Plane]
    # For each channel.
    grey_ranges: Sequence[tuple[float, float]]


def _axes_as_radiologists_have_them(geometry: Geometry) -> np.ndarray:
    """Each axis's new place and sign, so that they count towards the feet, the back and the patient's left."""
    affine = np.eye(4)
    if geometry.has_orientation:
        affine[:3, :3] = np.diag([-1, 1, 1]) @ geometry.directions[::-1]
    return io_orientation(affine)


def _grey_range(image: np.ndarray, is_marked: np.ndarray) -> tuple[float, float]:
    """Three times the structures' own range, since air and bone would leave a CT's soft tissue a single grey."""
    image, is_marked = thinned(image, SAMPLED_VOXELS).astype(np.float32), thinned(is_marked, SAMPLED_VOXELS)
    low, high = np.percentile(image[is_marked], [1, 99]) if is_marked.any() else (0, 0)
    darkest, brightest = np.percentile(image, [0.5, 99.5])
    # A small, hot lesion lies above nearly all of its scan.
    low, high = max(darkest, 2 * low - high), min(max(brightest, high), 2 * high - low)
    return (low, high) if low < high else (darkest, brightest)


def _part_at(voxel: Sequence[int], mask: np.ndarray) -> np.ndarray:
    part, box = np.zeros_like(mask), bounding_box(mask)
    if mask[tuple(voxel)]:
        numbers = Lesions.of(mask[box], min_voxels=0).numbers
        part[box] = numbers == numbers[*(index - side.start for index, side in zip(voxel, box, strict=True))]
    return part


def view_case(
    channels: np.ndarray,
    geometry: Geometry,
    segmentations: Mapping[str, np.ndarray],
    values: Sequence[int],
    voxel: Sequence[int],
) -> CaseView:
    """Cuts (C, D, H, W) and each (D, H, W) through `voxel`. `values` are the labels to crop around."""
    first, *second = (structure_mask(each, values) for each in list(segmentations.values())[:2])
    # A stray speck far away must not widen the crop, so of the second only the part at the voxel counts.
    is_marked = first | _part_at(voxel, second[0]) if second else first
    has_structures, is_marked[tuple(voxel)] = is_marked.any(), True
    margins = np.ceil(MARGIN / geometry.spacing).astype(int).tolist() if has_structures else is_marked.shape
    box, axes = bounding_box(is_marked, margins), _axes_as_radiologists_have_them(geometry)
    grey_ranges = [_grey_range(channel[box], is_marked[box] & has_structures) for channel in channels]
    images = [apply_orientation(channel[box], axes) for channel in channels]
    upright = {title: apply_orientation(each[box], axes) for title, each in segmentations.items()}
    old_axes, planes = np.argsort(axes[:, 0]), []
    sizes_mm = np.multiply(images[0].shape, geometry.spacing[old_axes])
    for axis, old in enumerate(old_axes):
        if min(np.delete(images[0].shape, axis)) > 1:
            index = voxel[old] - box[old].start if axes[old, 1] > 0 else box[old].stop - 1 - voxel[old]
            cut = (*[slice(None)] * axis, index)
            cuts = {title: each[cut] for title, each in upright.items()}
            planes.append(Plane(np.stack([image[cut] for image in images]), cuts, *np.delete(sizes_mm, axis)))
    return CaseView(planes, grey_ranges)
