"""From the planes that DICOM places one by one to a regular grid."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import pydicom

from ...core.errors import InputError
from ..geometry import Geometry

# How far a plane may be from its place on the grid, as a share of the distance between planes.
PLANE_TOLERANCE = 0.1
SAME_PLANE_MM = 0.01
MAX_VOXELS = 2**31


class Plane(NamedTuple):
    # Of its first pixel's centre.
    position: np.ndarray
    # (3, 2): the steps to the next row and to the next column.
    steps: np.ndarray

    @property
    def normal(self) -> np.ndarray:
        normal = np.cross(self.steps[:, 1], self.steps[:, 0])
        return normal / np.linalg.norm(normal)


def of_frame(header: pydicom.Dataset, index: int, group: str, keyword: str) -> Any:
    """A multi-frame file has a value for each frame or for all of them, and any other file has it at the top."""
    for groups, place in (("PerFrameFunctionalGroupsSequence", index), ("SharedFunctionalGroupsSequence", 0)):
        if header.get(groups) and (items := header[groups][place].get(group)):
            return items[0].get(keyword)
    return header.get(keyword)


def planes_of(header: pydicom.Dataset) -> list[Plane]:
    planes = []
    for index in range(int(header.get("NumberOfFrames") or 1)):
        position = of_frame(header, index, "PlanePositionSequence", "ImagePositionPatient")
        cosines = of_frame(header, index, "PlaneOrientationSequence", "ImageOrientationPatient")
        spacing = of_frame(header, index, "PixelMeasuresSequence", "PixelSpacing")
        if not (position and cosines and spacing):
            raise InputError("its slices do not say where they lie")
        along_row, along_column = np.reshape(np.array(cosines, float), (2, 3))
        steps = np.stack([along_column, along_row], 1) * np.array(spacing, float)
        planes.append(Plane(np.array(position, float), steps))
    return planes


def require_parallel(planes: Iterable[Plane], first: Plane) -> None:
    if not all(np.allclose(plane.steps, first.steps, atol=1e-3 * np.abs(first.steps).max()) for plane in planes):
        raise InputError("its slices differ in orientation or in pixel size")


def smallest_gap(heights: np.ndarray) -> float | None:
    gaps = np.diff(np.sort(heights))
    return float(gaps[gaps > SAME_PLANE_MM].min()) if (gaps > SAME_PLANE_MM).any() else None


def numbered(heights: np.ndarray, distances: Iterable[float | None]) -> tuple[np.ndarray, float]:
    """Each plane's number from the lowest, under the first of these distances that all fit, and that distance."""
    heights = heights - heights.min()
    for distance in filter(None, distances):
        # Counting gap by gap keeps a rounded distance from adding up to a slice.
        levels, level_of = np.unique(heights, return_inverse=True)
        numbers = np.append(0, np.rint(np.diff(levels) / distance).cumsum()).astype(int)[level_of]
        exact = heights.max() / numbers.max() if numbers.any() else float(distance)
        if np.abs(heights - numbers * exact).max() <= PLANE_TOLERANCE * exact and abs(exact / distance - 1) < 0.05:
            return numbers, exact
    raise InputError("its planes are not evenly spaced")


def stacked(first: Plane, step: np.ndarray, shape: tuple[int, ...]) -> Geometry:
    """`step` leads to the next plane. Under a tilted gantry, it is not at right angles to them."""
    if np.prod(shape, dtype=float) > MAX_VOXELS:
        raise InputError(f"its shape {shape[::-1]} is past the limit of {MAX_VOXELS} voxels")
    affine = np.eye(4)
    affine[:3] = np.column_stack([step, first.steps, first.position])
    return Geometry(shape, affine)


def upright(tilted: Geometry) -> Geometry:
    """The same planes, each widened so that all lie straight above each other. NIfTI's readers take no shear."""
    plane, step = Plane(tilted.affine[:3, 3], tilted.affine[:3, 1:3]), tilted.affine[:3, 0]
    # In pixels, of the last plane against the first.
    drift = (tilted.shape[0] - 1) * np.linalg.lstsq(plane.steps, step)[0]
    extra = np.rint(np.abs(drift)).astype(int) if np.abs(drift).max() > PLANE_TOLERANCE else np.zeros(2, int)
    corner = plane.position - plane.steps @ (extra * (drift < 0))
    shape = (tilted.shape[0], *(int(side) for side in tilted.shape[1:] + extra))
    return stacked(Plane(corner, plane.steps), plane.normal * (step @ plane.normal), shape)
