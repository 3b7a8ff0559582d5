"""DICOM files as scanners and planning systems write them, of a body whose values are known at every point."""

import numpy as np
import pydicom
import SimpleITK as sitk
from pydicom.uid import generate_uid
from scipy.spatial.transform import Rotation

PRIVATE = {"PatientName": "Secretname^Firstname", "PatientID": "ID4711", "PatientBirthDate": "19570312"}
DATE = "20190523"
# Columns: the directions of the next slice, row and column.
AXIAL = np.eye(3)[:, ::-1]
OBLIQUE = Rotation.from_euler("xyz", [0.3, -0.2, 0.5]).as_matrix() @ AXIAL
FLIPPED = AXIAL * [-1, 1, -1]
TILTED = np.column_stack([AXIAL[:, 0], (Rotation.from_euler("x", 0.3).as_matrix() @ AXIAL)[:, 1:]])
CENTRE = np.array([30.0, -20.0, 100.0])
CLASSES = {"CT": "CTImageStorage", "PT": "PositronEmissionTomographyImageStorage", "MR": "MRImageStorage"}


def item(**values):
    result = pydicom.Dataset()
    result.update(values)
    return result


def decimals(values):
    return [f"{value:.6f}" for value in np.ravel(values)]


def ramp(points):
    """Linear, so that interpolating it is exact."""
    return 500 + (points - CENTRE) @ [3, -2, 5]


def points_of(image):
    """(D, H, W, 3) of a SimpleITK image."""
    grid = image.GetSize(), image.GetOrigin(), image.GetSpacing(), image.GetDirection()
    return sitk.GetArrayFromImage(sitk.PhysicalPointSource(sitk.sitkVectorFloat64, *grid))


def save(dataset, path):
    dataset.file_meta = pydicom.dataset.FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = pydicom.uid.ExplicitVRLittleEndian
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path


def edit(path, **values):
    dataset = pydicom.dcmread(path)
    dataset.update(values)
    dataset.save_as(path)


class Scanned:
    """A series in files whose names and numbers say nothing of their order. Each slice has its own scale."""

    def __init__(
        self,
        folder,
        modality="CT",
        axes=AXIAL,
        shape=(10, 24, 20),
        spacing=(3, 1.5, 2),
        frame="1.2.3",
        body=ramp,
        **tags,
    ):
        self.folder, self.frame, self.uid, self.steps = folder, frame, generate_uid(), axes * spacing
        self.points = CENTRE + (np.moveaxis(np.indices(shape), 0, -1) - (np.array(shape) - 1) / 2) @ self.steps.T
        self.shared = {
            **PRIVATE,
            **dict.fromkeys(["StudyDate", "SeriesDate", "AcquisitionDate"], DATE),
            **dict.fromkeys(["BitsAllocated", "BitsStored"], 16),
            "SOPClassUID": getattr(pydicom.uid, CLASSES[modality]),
            "Modality": modality,
            "StudyInstanceUID": f"{frame}.1",
            "SeriesInstanceUID": self.uid,
            "FrameOfReferenceUID": frame,
            "Rows": shape[1],
            "Columns": shape[2],
            "SamplesPerPixel": 1,
            "PhotometricInterpretation": "MONOCHROME2",
            "HighBit": 15,
            "PixelRepresentation": 0,
            **({"Units": "GML"} if modality == "PT" else {}),
            **tags,
        }
        self.measures = {"PixelSpacing": decimals(spacing[1:]), "SliceThickness": spacing[0]}
        self.orientation = {"ImageOrientationPatient": decimals(axes.T[[2, 1]])}
        self.slopes = 0.05 + 0.01 * np.arange(shape[0])
        self.stored = np.rint((body(self.points) + 1000) / self.slopes[:, None, None]).astype(np.uint16)
        self.shuffled = np.random.default_rng(0).permutation(shape[0]).tolist()

    def _of_slice(self, number):
        scale = {"RescaleSlope": f"{self.slopes[number]:.2f}", "RescaleIntercept": -1000}
        return {"ImagePositionPatient": decimals(self.points[number, 0, 0])}, scale

    def write(self, packing=None):
        self.paths = [self.folder / f"{self.uid[-6:]}_{name}.dcm" for name in self.shuffled]
        for number, path in enumerate(self.paths):
            position, scale = self._of_slice(number)
            dataset = item(**self.shared, **self.measures, **self.orientation, **position, **scale)
            dataset.update({"SOPInstanceUID": generate_uid(), "PixelData": self.stored[number].tobytes()})
            save(dataset, path)
            if packing:
                dataset.compress(packing, generate_instance_uid=False)
                dataset.save_as(path)
        return self

    def write_as_one_file(self):
        shared = item(
            PixelMeasuresSequence=[item(**self.measures)], PlaneOrientationSequence=[item(**self.orientation)]
        )
        frames = [
            item(PlanePositionSequence=[item(**position)], PixelValueTransformationSequence=[item(**scale)])
            for position, scale in map(self._of_slice, self.shuffled)
        ]
        dataset = item(**self.shared, SOPInstanceUID=generate_uid(), NumberOfFrames=len(frames))
        dataset.SOPClassUID, dataset.PixelData = (
            pydicom.uid.EnhancedCTImageStorage,
            self.stored[self.shuffled].tobytes(),
        )
        dataset.SharedFunctionalGroupsSequence, dataset.PerFrameFunctionalGroupsSequence = [shared], frames
        self.paths = [save(dataset, self.folder / "frames")]
        return self

    def outline(self, number, rows, columns):
        """A rectangle round those pixels."""
        corners = [(rows[0], columns[0]), (rows[0], columns[1]), (rows[1], columns[1]), (rows[1], columns[0])]
        return self.points[number, 0, 0] + (np.array(corners) - 0.5) @ self.steps[:, 1:].T

    def write_structure_set(self, path, **boxes):
        """Each structure is a list of boxes: a start and a stop for slices, rows and columns."""
        named = item(RTReferencedStudySequence=[item(RTReferencedSeriesSequence=[item(SeriesInstanceUID=self.uid)])])
        dataset = item(**PRIVATE, Modality="RTSTRUCT", SOPClassUID=pydicom.uid.RTStructureSetStorage)
        dataset.SOPInstanceUID, dataset.SeriesInstanceUID = generate_uid(), generate_uid()
        dataset.ReferencedFrameOfReferenceSequence, dataset.StructureSetROISequence, dataset.ROIContourSequence = (
            [named],
            [],
            [],
        )
        for roi, (name, own) in enumerate(boxes.items()):
            outlines = [self.outline(number, *sides) for slices, *sides in own for number in range(*slices)]
            contours = [item(ContourGeometricType="CLOSED_PLANAR", ContourData=decimals(each)) for each in outlines]
            dataset.StructureSetROISequence.append(
                item(ROINumber=roi, ROIName=name, ReferencedFrameOfReferenceUID=self.frame)
            )
            dataset.ROIContourSequence.append(item(ReferencedROINumber=roi, ContourSequence=contours))
        return save(dataset, path)


def box(sides, shape=(10, 24, 20)):
    mask = np.zeros(shape, bool)
    mask[tuple(slice(*side) for side in sides)] = True
    return mask
