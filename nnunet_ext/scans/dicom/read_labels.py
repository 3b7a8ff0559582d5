"""The structures of an RTSTRUCT or a SEG."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from pydicom.dataelem import RawDataElement

from ...core.errors import InputError
from ..geometry import Geometry
from ..structures import Structure
from ..volume import Volume
from .contours import fill
from .planes import Plane, numbered, of_frame, planes_of, require_parallel, smallest_gap, stacked

# The pixels in which contours are drawn if their series is not at hand.
FINE_PIXEL_MM = 0.4
# How far a contour may be from its slice, as a share of the distance between slices.
CONTOUR_TOLERANCE = 0.3
UNDEFINED_LENGTH = 0xFFFFFFFF
# The grids of a case's DICOM channels as they were scanned, by their series' UID.
Grids = Mapping[str, Geometry]


def _outlines(roi: pydicom.Dataset) -> list[np.ndarray]:
    """Each is (points, 3), in millimetres. One that is listed twice would cancel itself."""
    closed = (each for each in roi.get("ContourSequence") or () if each.ContourGeometricType.startswith("CLOSED"))
    outlines = (np.array(each.ContourData, float).reshape(-1, 3) for each in closed)
    return list({outline.tobytes(): outline for outline in outlines if len(outline) > 2}.values())


def _own_grid(outlines: Sequence[np.ndarray], of_all_structures: Sequence[np.ndarray]) -> Geometry:
    """Around the outlines, with a plane for each of the series that they were drawn on."""
    largest = max(of_all_structures, key=lambda outline: np.ptp(outline, axis=0).sum())
    *in_plane, normal = np.linalg.svd(largest - largest.mean(0), full_matrices=False).Vh
    heights = np.array([outline.mean(0) @ normal for outline in of_all_structures])
    if not (gap := smallest_gap(heights)):
        raise InputError("it is drawn on a single slice of a series that is not among the channels")
    axes = np.array([normal, *in_plane])
    sizes = np.array([numbered(heights, [gap])[1], FINE_PIXEL_MM, FINE_PIXEL_MM])
    points = np.concatenate(outlines) @ axes.T
    # An empty layer all round lets the interpolation end the structure.
    corner, shape = points.min(0) - sizes, np.rint(np.ptp(points, axis=0) / sizes).astype(int) + 3
    steps = axes.T * sizes
    return stacked(Plane(corner @ axes, steps[:, 1:]), steps[:, 0], tuple(shape.tolist()))


def _drawn(outlines: Sequence[np.ndarray], grid: Geometry) -> np.ndarray:
    by_slice, to_index = defaultdict(list), np.linalg.inv(grid.affine)
    for outline in outlines:
        indices = outline @ to_index[:3, :3].T + to_index[:3, 3]
        if np.abs(indices[:, 0] - (number := round(indices[0, 0]))).max() > CONTOUR_TOLERANCE:
            raise InputError("its contours do not lie in the slices of the series that it names")
        by_slice[number].append(indices[:, 1:])
    mask = np.zeros(grid.shape, np.uint8)
    for number in by_slice.keys() & range(len(mask)):
        mask[number] = fill(by_slice[number], grid.shape[1:])
    if not mask.any():
        raise InputError("it covers no voxel of the series that it names")
    return mask


def _of_structure_set(header: pydicom.Dataset, grids: Grids) -> list[Structure]:
    rois = {roi.ReferencedROINumber: roi for roi in header.get("ROIContourSequence") or ()}
    named = [
        element.value
        for frame in header.get("ReferencedFrameOfReferenceSequence") or ()
        for element in frame.iterall()
        if element.keyword == "SeriesInstanceUID"
    ]
    grid = grids.get(named[0]) if len(named) == 1 else None

    def draw(item: pydicom.Dataset) -> Volume | None:
        if not (outlines := _outlines(rois.get(item.ROINumber, pydicom.Dataset()))):
            # Templates list every structure, whether or not anybody got round to it.
            raise InputError(f"{item.ROIName} has no contours. If the case has no such structure, write `none`")
        own = grid or _own_grid(outlines, [outline for roi in rois.values() for outline in _outlines(roi)])
        return Volume(_drawn(outlines, own), own, item.get("ReferencedFrameOfReferenceUID"))

    def is_marker(item: pydicom.Dataset) -> bool:
        contours = rois.get(item.ROINumber, {}).get("ContourSequence")
        return bool(contours) and not any(each.ContourGeometricType.startswith("CLOSED") for each in contours)

    return [
        Structure(str(item.ROIName), partial(draw, item))
        for item in header.StructureSetROISequence
        if not is_marker(item)
    ]


def _frames_grid(header: pydicom.Dataset, grids: Grids) -> tuple[Geometry, np.ndarray]:
    """And each frame's slice in it. Empty slices are usually left out of the file."""
    planes = planes_of(header)
    require_parallel(planes, planes[0])
    normal = planes[0].normal
    heights = np.array([plane.position @ normal for plane in planes])
    sources = (grids.get(series.SeriesInstanceUID) for series in header.get("ReferencedSeriesSequence") or ())
    stated, thickness = (
        abs(float(of_frame(header, 0, "PixelMeasuresSequence", keyword) or 0))
        for keyword in ("SpacingBetweenSlices", "SliceThickness")
    )
    of_sources = [abs(source.affine[:3, 0] @ normal) for source in sources if source]
    numbers, distance = numbered(heights, [stated, *of_sources, thickness, smallest_gap(heights)])
    lowest, highest = planes[numbers.argmin()], planes[numbers.argmax()]
    step = (highest.position - lowest.position) / numbers.max() if numbers.any() else normal * distance
    return stacked(lowest, step, (int(numbers.max()) + 1, header.Rows, header.Columns)), numbers


def _of_segmentation(header: pydicom.Dataset, grids: Grids) -> list[Structure]:
    @cache
    def opened() -> tuple[Geometry, np.ndarray, Any]:
        """Once for all segments, and not at all for a draft, which only lists their names."""
        import highdicom

        return *_frames_grid(header, grids), highdicom.Image.from_dataset(header, copy=False)

    def draw(number: int) -> Volume | None:
        grid, slices, image = opened()
        mask = np.zeros(grid.shape, np.uint8)
        for index, place in enumerate(slices):
            if header.SegmentationType == "LABELMAP":
                mask[place] |= image.get_stored_frame(index + 1) == number
            elif of_frame(header, index, "SegmentIdentificationSequence", "ReferencedSegmentNumber") == number:
                mask[place] |= image.get_stored_frame(index + 1) >= header.get("MaximumFractionalValue", 1) / 2
        return Volume(mask, grid, header.get("FrameOfReferenceUID")) if mask.any() else None

    # A label map lists its background too.
    segments = [segment for segment in header.SegmentSequence if segment.SegmentNumber]
    return [Structure(str(each.SegmentLabel), partial(draw, each.SegmentNumber)) for each in segments]


def _is_cut_short(header: pydicom.Dataset) -> bool:
    """pydicom hands over what there is of the last element, which may be half of the contours."""
    last = header.get_item(max(header.keys()))
    return isinstance(last, RawDataElement) and len(last.value or b"") < last.length < UNDEFINED_LENGTH


def read_structures(path: Path, grids: Grids) -> list[Structure]:
    header = pydicom.dcmread(path, force=True)
    if _is_cut_short(header):
        raise InputError("it is cut short")
    return (_of_segmentation if header.Modality == "SEG" else _of_structure_set)(header, grids)
