"""The properties that nnU-Net's reorienting readers return, computed from those of its file-order readers."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import SimpleITK as sitk

from .geometry import get_file_order
from .orientation import RAS, Turn


def _get_index_transform(turn: Turn, shape: Sequence[int]) -> np.ndarray:
    """Return the 4×4 matrix from an (x, y, z) index of the turned array to that of the array of `shape`."""
    transform = np.diag([0.0, 0.0, 0.0, 1.0])
    for new_axis, (old_axis, is_flipped) in enumerate(zip(turn.axes, turn.flips, strict=True)):
        transform[2 - old_axis, 2 - new_axis] = -1 if is_flipped else 1
        transform[2 - old_axis, 3] = shape[old_axis] - 1 if is_flipped else 0
    return transform


def reorient_properties_to_ras(properties: Mapping[str, Any], shape: Sequence[int]) -> dict[str, Any]:
    """`properties` and the (D, H, W) `shape` describe a volume in its file's orientation."""
    itk = properties.get("sitk_stuff")
    if itk:
        # On a grid that is oblique by 45 degrees, ITK's choice of axes can differ from nibabel's.
        file_order = sitk.DICOMOrientImageFilter_GetOrientationFromDirectionCosines(itk["direction"])
    else:
        file_order = str(get_file_order(properties))
    turn = Turn.between(file_order, RAS)
    transform = _get_index_transform(turn, shape)
    reoriented = {**properties, "spacing": turn.pick(properties["spacing"])}
    if not itk:
        affine = properties["nibabel_stuff"]["original_affine"]
        return reoriented | {"nibabel_stuff": {"original_affine": affine, "reoriented_affine": affine @ transform}}
    direction = np.reshape(itk["direction"], (3, 3))
    origin = itk["origin"] + direction @ (itk["spacing"] * transform[:3, 3])
    reoriented["sitk_stuff"] = {
        "spacing": tuple(turn.pick(itk["spacing"][::-1])[::-1]),
        "origin": tuple(origin.tolist()),
        "direction": tuple((direction @ transform[:3, :3]).ravel().tolist()),
        "original_orientation": file_order,
    }
    return reoriented
