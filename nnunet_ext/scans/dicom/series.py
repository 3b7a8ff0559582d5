"""A series of images as one volume."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pydicom
import SimpleITK as sitk

from ...core.errors import InputError
from ..geometry import Geometry
from ..volume import Volume, resampled
from .catalogue import read_header
from .planes import PLANE_TOLERANCE, SAME_PLANE_MM, Plane, of_frame, planes_of, require_parallel, stacked, upright
from .suv import suv_factor


def _regular_grid(planes: Sequence[Plane], size: tuple[int, int]) -> Geometry:
    """Of planes in order of height. A reader that took the mean distance would stretch the anatomy over a gap."""
    positions, normal = np.array([plane.position for plane in planes]), planes[0].normal
    gaps = np.diff(positions @ normal)
    if gaps.min() < SAME_PLANE_MM:
        raise InputError("it has several images of one slice, as a dynamic or multi-echo series does; give one volume")
    step = (positions[-1] - positions[0]) / len(gaps)
    strays = np.linalg.norm(positions - positions[0] - np.arange(len(planes))[:, None] * step, axis=1)
    if strays.max() > PLANE_TOLERANCE * gaps.min():
        raise InputError(
            f"a slice is missing, or they are unevenly placed: there are {gaps.max():.3g} mm after slice "
            f"{gaps.argmax() + 1} of {len(planes)}, and {gaps.min():.3g} mm elsewhere"
        )
    return stacked(planes[0], step, (len(planes), *size))


@dataclass(frozen=True)
class Series:
    paths: Sequence[Path]
    # One for each file.
    headers: Sequence[pydicom.Dataset]
    # The file and the frame in it, for each slice from the lowest.
    slices: Sequence[tuple[int, int]]
    # Of the slices as they were scanned, and so sheared if the gantry was tilted.
    scanned: Geometry

    @staticmethod
    def of(paths: Sequence[Path]) -> "Series":
        headers = [read_header(path) for path in paths]
        planes = {
            (file, frame): plane for file, header in enumerate(headers) for frame, plane in enumerate(planes_of(header))
        }
        if len(sizes := {(header.get("Rows"), header.get("Columns")) for header in headers}) > 1:
            raise InputError("its slices differ in size, or one is cut short")
        require_parallel(planes.values(), planes[0, 0])
        normal = planes[0, 0].normal
        slices = sorted(planes, key=lambda each: planes[each].position @ normal)
        return Series(paths, headers, slices, _regular_grid([planes[each] for each in slices], sizes.pop()))

    @property
    def uid(self) -> str:
        return str(self.headers[0].SeriesInstanceUID)

    @property
    def frame(self) -> str:
        return str(self.headers[0].FrameOfReferenceUID)

    def _frames_of(self, file: int) -> np.ndarray:
        """(frames, H, W), in the modality's units. ITK would give all frames the scale of the first."""
        header, path = self.headers[file], self.paths[file]
        try:
            stored = pydicom.dcmread(path, force=True)
            stored.file_meta.setdefault("TransferSyntaxUID", pydicom.uid.ImplicitVRLittleEndian)
            frames = stored.pixel_array.reshape(-1, *self.scanned.shape[1:]).astype(np.float32)
        except Exception as error:
            raise InputError(
                f"the pixels of {path.name} are cut short, damaged, or packed in an unknown way"
            ) from error
        factor = suv_factor(header, self.headers) if header.Modality == "PT" else 1
        for index, frame in enumerate(frames):
            slope = of_frame(header, index, "PixelValueTransformationSequence", "RescaleSlope") or 1
            intercept = of_frame(header, index, "PixelValueTransformationSequence", "RescaleIntercept") or 0
            frame *= float(slope) * factor
            frame += float(intercept) * factor
        return frames

    def read(self) -> Volume:
        voxels = np.empty(self.scanned.shape, np.float32)
        place_of = {each: place for place, each in enumerate(self.slices)}
        for file in range(len(self.paths)):
            for index, frame in enumerate(self._frames_of(file)):
                voxels[place_of[file, index]] = frame
        grid = upright(self.scanned)
        if grid.shape != self.scanned.shape:
            voxels = resampled(voxels, self.scanned, grid, sitk.sitkLinear, float(voxels.min()))
        return Volume(voxels, grid, self.frame)

    def as_scanned(self, labels: np.ndarray) -> np.ndarray:
        """From the grid of `read` back onto the series' own slices."""
        if labels.shape == self.scanned.shape:
            return labels
        return resampled(labels, upright(self.scanned), self.scanned, sitk.sitkNearestNeighbor, 0)
