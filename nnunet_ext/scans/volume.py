"""One image or mask with its place in the body, and how it gets onto another grid."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
import SimpleITK as sitk

from ..core.errors import InputError
from . import nifti
from .geometry import SWAP_RAS_AND_LPS, Geometry


@dataclass(frozen=True)
class Volume:
    # (D, H, W).
    voxels: np.ndarray
    geometry: Geometry
    # The UID of DICOM's frame of reference. Other formats have none.
    frame: str | None = None


def _place(geometry: Geometry) -> dict[str, list[float]]:
    """As ITK takes it, with the fastest axis first."""
    return {
        "Origin": geometry.affine[:3, 3].tolist(),
        "Spacing": geometry.spacing[::-1].tolist(),
        "Direction": geometry.directions[:, ::-1].ravel().tolist(),
    }


def resampled(voxels: np.ndarray, source: Geometry, target: Geometry, interpolator: int, outside: float) -> np.ndarray:
    """Either grid may be sheared."""
    if source.difference(target) is None:
        return voxels
    image = sitk.GetImageFromArray(voxels)
    for name, values in _place(source).items():
        getattr(image, f"Set{name}")(values)
    grid: dict[str, Any] = {f"output{name}": values for name, values in _place(target).items()}
    size = [int(side) for side in target.shape[::-1]]
    return sitk.GetArrayFromImage(
        sitk.Resample(image, size, interpolator=interpolator, defaultPixelValue=outside, **grid)
    )


def _require_same_space(volume: Volume, first: Volume) -> None:
    if volume.frame and first.frame and volume.frame != first.frame:
        raise InputError("it is in another frame of reference than the first channel, and images are not registered")
    own, other = volume.geometry, first.geometry
    are_placed = [grid.is_trusted and bool(grid.affine[:3, 3].any()) for grid in (own, other)]
    # An array that was saved without its header would be moved to where it never was.
    if own.shape == other.shape and not all(are_placed) and (difference := own.difference(other)):
        raise InputError(
            f"it has the first channel's shape on another grid ({difference}), so a header seems to be lost"
        )


def image_onto(image: Volume, first: Volume) -> np.ndarray:
    """By linear interpolation. Where the image ends, it is continued with its lowest value."""
    _require_same_space(image, first)
    if image.geometry.difference(first.geometry) is None:
        return image.voxels
    voxels = resampled(image.voxels.astype(np.float32), image.geometry, first.geometry, sitk.sitkLinear, np.nan)
    if (outside := np.isnan(voxels)).all():
        raise InputError("it lies wholly outside the first channel, and images are not registered")
    voxels[outside] = image.voxels.min()
    return voxels


def labels_onto(labels: Volume, first: Volume) -> np.ndarray:
    """Each voxel gets the value that most of its neighbourhood has."""
    _require_same_space(labels, first)
    voxels = resampled(labels.voxels, labels.geometry, first.geometry, sitk.sitkLabelLinear, 0)
    if labels.voxels.any() and not voxels.any():
        raise InputError("it covers no voxel of the first channel")
    return voxels


def write_volume(voxels: np.ndarray, geometry: Geometry, like: Path | None, path: Path) -> None:
    """As NIfTI with no text in its header. If `like` is a NIfTI file on that grid, its grid is copied bit for bit."""
    if voxels.dtype.kind == "f" or voxels.dtype.itemsize > 2:
        # Whole numbers, such as a CT's, take half the room and half the time to pack.
        with np.errstate(invalid="ignore"):
            whole = voxels.astype(np.int16)
        voxels = whole if np.array_equal(whole, voxels) else voxels.astype(np.float32, copy=False)
    if like and like.is_file() and nifti.is_nifti(like):
        nifti.write_like(voxels.T, like, path)
        return
    affine = SWAP_RAS_AND_LPS @ geometry.affine[:, [2, 1, 0, 3]]
    image: Any = nibabel.Nifti1Image(voxels.T, affine)
    image.set_qform(affine, "scanner")
    image.header.set_xyzt_units("mm")
    nibabel.save(image, path)
