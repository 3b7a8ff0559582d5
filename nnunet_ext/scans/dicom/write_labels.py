"""A prediction as an RTSTRUCT or a SEG that refers to the series which it was made from."""

import colorsys
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import highdicom
import numpy as np
import pydicom
from pydicom.sr.codedict import codes

from ..reading import distinct_values
from .contours import trace
from .series import Series

PRODUCT, NOTICE = "nnunet-ext", "Automatic segmentation, for research only"
SERIES_NUMBER, MAX_NAME = 900, 64
GOLDEN_RATIO = 0.618034
# What a derived object must copy from its source, even if it is empty. Anonymisers often remove it.
MAY_BE_EMPTY = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex", "AccessionNumber", "StudyID", "StudyDate"),
    *("StudyTime", "ReferringPhysicianName", "PositionReferenceIndicator", "SliceThickness"),
)
# Each structure's values in the labels, without the background.
Structures = Mapping[str, Sequence[int]]


def _item(**values: Any) -> pydicom.Dataset:
    item = pydicom.Dataset()
    for keyword, value in values.items():
        setattr(item, keyword, value)
    return item


def _colour(index: int) -> list[int]:
    """Neighbours in the list get hues that are far apart."""
    return [round(255 * share) for share in colorsys.hsv_to_rgb(index * GOLDEN_RATIO % 1, 0.8, 0.95)]


def _shown(name: str) -> str:
    # A backslash would make two values of it.
    return name.replace("\\", "/")[:MAX_NAME]


def _new_object(series: Series) -> dict[str, Any]:
    for header in series.headers:
        header.update(_item(**{keyword: None for keyword in MAY_BE_EMPTY if keyword not in header}))
    return {
        "series_instance_uid": highdicom.UID(),
        "sop_instance_uid": highdicom.UID(),
        "series_number": SERIES_NUMBER,
        "instance_number": 1,
        "series_description": NOTICE,
        "manufacturer": PRODUCT,
        "manufacturer_model_name": PRODUCT,
        "software_versions": version(PRODUCT),
        "specific_character_set": "ISO_IR 192",
    }


def _reference(series: Series, file: int, frame: int | None = None) -> pydicom.Dataset:
    header = series.headers[file]
    item = _item(ReferencedSOPClassUID=header.SOPClassUID, ReferencedSOPInstanceUID=header.SOPInstanceUID)
    if frame is not None and int(header.get("NumberOfFrames") or 1) > 1:
        item.ReferencedFrameNumber = frame + 1
    return item


def _contours(mask: np.ndarray, series: Series) -> Iterator[pydicom.Dataset]:
    affine = series.scanned.affine
    for number in np.flatnonzero(mask.any((1, 2))).tolist():
        for outline in trace(mask[number]):
            points = outline @ affine[:3, 1:3].T + number * affine[:3, 0] + affine[:3, 3]
            yield _item(
                ContourImageSequence=[_reference(series, *series.slices[number])],
                ContourGeometricType="CLOSED_PLANAR",
                NumberOfContourPoints=len(points),
                ContourData=[f"{mm:.4f}" for mm in points.ravel()],
            )


def _frame_of_reference(series: Series) -> pydicom.Dataset:
    images = [_reference(series, file) for file in range(len(series.headers))]
    study = _item(
        # Detached Study Management, which is retired but is what planning systems expect here.
        ReferencedSOPClassUID="1.2.840.10008.3.1.2.3.1",
        ReferencedSOPInstanceUID=series.headers[0].StudyInstanceUID,
        RTReferencedSeriesSequence=[_item(SeriesInstanceUID=series.uid, ContourImageSequence=images)],
    )
    return _item(FrameOfReferenceUID=series.frame, RTReferencedStudySequence=[study])


def write_rtstruct(labels: np.ndarray, structures: Structures, series: Series, path: Path) -> None:
    """`labels` are on the series' own slices. Structures that were not found are listed without contours."""
    source, now = series.headers[0], datetime.now()
    result = highdicom.SOPClass(
        **_new_object(series),
        study_instance_uid=source.StudyInstanceUID,
        sop_class_uid=pydicom.uid.RTStructureSetStorage,
        modality="RTSTRUCT",
        # The explicit form has no room for a contour of more than 64 kB.
        transfer_syntax_uid=pydicom.uid.ImplicitVRLittleEndian,
    )
    result.copy_patient_and_study_information(source)
    rois, contours, observations = [], [], []
    for number, (name, values) in enumerate(structures.items(), start=1):
        about = {"ROIName": _shown(name), "ROIGenerationAlgorithm": "AUTOMATIC", "ROIGenerationDescription": NOTICE}
        rois.append(_item(ROINumber=number, ReferencedFrameOfReferenceUID=series.frame, **about))
        contours.append(_item(ReferencedROINumber=number, ROIDisplayColor=_colour(number - 1)))
        if drawn := list(_contours(np.isin(labels, values), series)):
            contours[-1].ContourSequence = drawn
        observations.append(
            _item(ObservationNumber=number, ReferencedROINumber=number, RTROIInterpretedType=None, ROIInterpreter=None)
        )
    result.update(
        _item(
            OperatorsName=None,
            FrameOfReferenceUID=series.frame,
            PositionReferenceIndicator=source.PositionReferenceIndicator,
            StructureSetLabel="AUTO RESEARCH",
            StructureSetName=NOTICE,
            StructureSetDate=f"{now:%Y%m%d}",
            StructureSetTime=f"{now:%H%M%S}",
            ApprovalStatus="UNAPPROVED",
            ReferencedFrameOfReferenceSequence=[_frame_of_reference(series)],
            StructureSetROISequence=rois,
            ROIContourSequence=contours,
            RTROIObservationsSequence=observations,
        )
    )
    result.save_as(path, enforce_file_format=True)


def _segment(number: int, name: str, colour: Sequence[int]) -> highdicom.seg.SegmentDescription:
    """A model's names have no codes, so each is plain tissue."""
    algorithm = highdicom.AlgorithmIdentificationSequence(PRODUCT, codes.DCM.ArtificialIntelligence, version(PRODUCT))
    return highdicom.seg.SegmentDescription(
        segment_number=number,
        segment_label=_shown(name),
        segmented_property_category=codes.SCT.Tissue,
        segmented_property_type=codes.SCT.Tissue,
        algorithm_type="AUTOMATIC",
        algorithm_identification=algorithm,
        display_color=highdicom.color.CIELabColor.from_rgb(*colour),
    )


def write_seg(labels: np.ndarray, structures: Structures, series: Series, path: Path) -> None:
    """`labels` are on the series' own slices. It has the structures that were found, or an empty first one."""
    present = set(distinct_values(labels).tolist())
    found = [name for name, values in structures.items() if present & set(values)] or [next(iter(structures))]
    # In the order of the files and their frames.
    labels = labels[sorted(range(len(labels)), key=series.slices.__getitem__)]
    if all(len(structures[name]) == 1 for name in found):
        numbers = np.zeros(1 + max(*present, *(structures[name][0] for name in found)), np.uint16)
        numbers[[structures[name][0] for name in found]] = np.arange(1, len(found) + 1)
        pixels = numbers[labels]
    else:
        pixels = np.stack([np.isin(labels, structures[name]) for name in found], -1)
    result = highdicom.seg.Segmentation(
        **_new_object(series),
        source_images=series.headers,
        pixel_array=pixels,
        segmentation_type="BINARY",
        segment_descriptions=[
            _segment(n, name, _colour(list(structures).index(name))) for n, name in enumerate(found, start=1)
        ],
        device_serial_number="0",
        content_label="AUTO_RESEARCH",
        content_description=NOTICE,
        content_qualification="RESEARCH",
    )
    result.save_as(path, enforce_file_format=True)


WRITERS = {"rtstruct": write_rtstruct, "seg": write_seg}
