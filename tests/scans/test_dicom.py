import os
import shutil

import highdicom
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis.extra.numpy import arrays
from matplotlib.path import Path as Polygon

from nnunet_ext.core.errors import InputError
from nnunet_ext.scans.dicom.contours import fill, trace
from nnunet_ext.scans.dicom.write_labels import write_rtstruct, write_seg
from nnunet_ext.scans.sources import Channels, Source, blaming, read_structures
from nnunet_ext.scans.volume import labels_onto
from support.dicom import AXIAL, CENTRE, FLIPPED, OBLIQUE, TILTED, Scanned, box, edit, item, points_of, ramp

STACKS = {"axial": AXIAL, "oblique": OBLIQUE, "flipped": FLIPPED, "tilted": TILTED}
BOX = (2, 7), (6, 18), (4, 14)


def read(*paths, names=("CT", "PET")):
    return Channels.read(list(map(Source, names, paths)))


def as_written(channels, folder):
    """Each channel's values and their points, as ITK reads the files."""
    images = [sitk.ReadImage(path) for path in channels.write(folder, "case", ".nii")]
    return [sitk.GetArrayFromImage(image) for image in images], points_of(images[0])


def masks(path, channels):
    return {each.name: labels_onto(each.draw(), channels.first) > 0 for each in read_structures(path, channels)}


@pytest.mark.parametrize("form", ["plain", "rle", "jpeg-ls", "frames"])
@pytest.mark.parametrize("stack", STACKS)
def test_every_voxel_has_the_value_of_its_point_in_the_body(tmp_path, stack, form):
    scanned = Scanned(tmp_path / "in", axes=STACKS[stack])
    packing = {"rle": pydicom.uid.RLELossless, "jpeg-ls": pydicom.uid.JPEGLSLossless}.get(form)
    scanned.write_as_one_file() if form == "frames" else scanned.write(packing)
    (voxels,), points = as_written(read(tmp_path / "in"), tmp_path)
    indices = (points - scanned.points[0, 0, 0]) @ np.linalg.inv(scanned.steps).T
    scanned_there = ((indices > -0.01) & (indices < np.array(scanned.stored.shape) - 0.99)).all(-1)
    assert scanned_there.sum() >= 0.95 * scanned.stored.size
    np.testing.assert_allclose(voxels[scanned_there], ramp(points)[scanned_there], atol=0.1)


def test_a_channel_is_found_among_other_series_and_put_on_the_first_grid(tmp_path):
    folder = tmp_path / "in"
    ct = Scanned(folder).write()
    Scanned(folder, "PT", OBLIQUE, (20, 20, 20), (5, 5, 5), body=lambda points: 2 * ramp(points)).write()
    Scanned(folder, ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"]).write()
    shutil.copy(ct.paths[3], folder / "a copy")
    (folder / "notes.txt").write_text("no scan")
    (_, pet), points = as_written(read(folder, folder), tmp_path)
    np.testing.assert_allclose(pet, 2 * ramp(points), atol=0.2)
    other = Scanned(folder, shape=(4, 24, 20)).write()
    with pytest.raises(InputError, match="2 series that could be CT; name one file"):
        read(folder)
    assert len(read(other.paths[2]).first.voxels) == 4


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda paths: paths[4].unlink(), "a slice is missing.* 6 mm after slice 4 of 9"),
        (lambda paths: os.truncate(paths[0], 1200), "cut short"),
        (lambda paths: os.truncate(paths[-1], 0), "damaged"),
        (
            lambda paths: edit(paths[1], ImagePositionPatient=pydicom.dcmread(paths[0]).ImagePositionPatient),
            "several images",
        ),
        (lambda paths: edit(paths[1], ImageOrientationPatient=[0, 1, 0, 0, 0, 1]), "differ in orientation"),
    ],
)
def test_a_broken_series_is_refused(tmp_path, spoil, cause):
    spoil(Scanned(tmp_path).write().paths)
    with pytest.raises(InputError, match=f"channel CT .*{cause}"):
        read(tmp_path)


def test_another_frame_of_reference_is_refused(tmp_path):
    Scanned(tmp_path / "ct").write()
    elsewhere = Scanned(tmp_path / "pet", "PT", frame="1.2.4").write()
    with pytest.raises(InputError, match=r"channel PET .*another frame of reference"):
        read(tmp_path / "ct", tmp_path / "pet")
    with pytest.raises(InputError, match="another frame of reference"):
        masks(elsewhere.write_structure_set(tmp_path / "rs.dcm", tumour=[BOX]), read(tmp_path / "ct"))


def pet(folder, tracer=(), **tags):
    """5,000 Bq/ml, from 350 MBq with a half-life of an hour in 70 kg: an SUV of 1 if no time has passed."""
    given = {"RadionuclideTotalDose": 3.5e8, "RadionuclideHalfLife": 3600, "RadiopharmaceuticalStartTime": "233000"}
    usual = {
        "Units": "BQML",
        "PatientWeight": 70,
        "DecayCorrection": "START",
        "SeriesTime": "003000",
        "AcquisitionTime": "003000",
    }
    sequence = {"RadiopharmaceuticalInformationSequence": [item(**given | dict(tracer))]}
    scanned = Scanned(
        folder, "PT", body=lambda points: np.full(points.shape[:3], 500), **usual | sequence | tags
    ).write()
    for path, slope in zip(scanned.paths, scanned.slopes, strict=True):
        edit(path, RescaleSlope=f"{10 * slope:.1f}", RescaleIntercept=-10000)
    return read(folder, names=["PET"]).first.voxels


@pytest.mark.parametrize(
    ("tags", "suv"),
    [
        ({}, 2),
        ({"DecayCorrection": "ADMIN"}, 1),
        ({"AcquisitionTime": "004500"}, 2),
        ({"SeriesTime": "090000"}, 2),
        ({"SeriesTime": "001000", "SeriesDate": "20190601"}, 2),
        ({"DecayCorrection": "NONE", "AcquisitionTime": "012500", "ActualFrameDuration": 600000}, 4),
        ({"tracer": {"RadionuclideHalfLife": 86400, "RadiopharmaceuticalStartDateTime": "20190520003000"}}, 8),
    ],
)
def test_pet_becomes_suv(tmp_path, tags, suv):
    np.testing.assert_allclose(pet(tmp_path, **tags), suv, rtol=1e-3)


@pytest.mark.parametrize(
    ("tags", "cause"),
    [
        ({"PatientWeight": None}, "PatientWeight is missing"),
        ({"tracer": {"RadionuclideTotalDose": 350}}, "RadionuclideTotalDose is missing or in another unit"),
        ({"Units": "CNTS"}, "in CNTS"),
    ],
)
def test_pet_whose_suv_is_unknown_is_refused(tmp_path, tags, cause):
    with pytest.raises(InputError, match=cause):
        pet(tmp_path, **tags)


def test_contours_give_holes_and_islands(tmp_path):
    scanned, hole, island = (
        Scanned(tmp_path / "ct", axes=OBLIQUE).write(),
        ((3, 5), (8, 14), (6, 12)),
        ((3, 4), (10, 12), (8, 9)),
    )
    path = scanned.write_structure_set(tmp_path / "rs.dcm", ring=[BOX, hole, island, BOX])
    np.testing.assert_array_equal(masks(path, read(tmp_path / "ct"))["ring"], box(BOX) & ~box(hole) | box(island))


@pytest.mark.parametrize("states_lengths", [True, False])
def test_a_structure_set_that_is_cut_short_never_gives_part_of_a_structure(tmp_path, states_lengths):
    path = Scanned(tmp_path / "ct").write().write_structure_set(tmp_path / "rs.dcm", tumour=[BOX])
    channels, whole = read(tmp_path / "ct"), pydicom.dcmread(path)
    for element in whole.iterall():
        element.is_undefined_length = element.VR == "SQ" and not states_lengths
    whole.save_as(path)
    for size in range(path.stat().st_size - 1, 0, -7):
        os.truncate(path, size)
        with pytest.raises(InputError), blaming("labels", path):
            masks(path, channels)


@pytest.mark.parametrize("has_that_series", [True, False])
def test_contours_on_thick_slices_fill_the_thin_ones_between(tmp_path, has_that_series):
    Scanned(tmp_path / "ct", shape=(30, 24, 20), spacing=(1, 1.5, 2)).write()
    path = Scanned(tmp_path / "pet", "PT").write().write_structure_set(tmp_path / "rs.dcm", tumour=[BOX])
    channels = read(tmp_path / "ct", *[tmp_path / "pet"] * has_that_series)
    np.testing.assert_array_equal(masks(path, channels)["tumour"], box(((6, 21), *BOX[1:]), (30, 24, 20)))


@given(arrays(bool, (7, 8), fill=None))
def test_outlines_enclose_exactly_their_mask(mask):
    outlines, centres = list(trace(mask)), np.argwhere(np.ones_like(mask))
    np.testing.assert_array_equal(fill(outlines, mask.shape), mask)
    # Off the centres by a hair, since a slit can pass through one.
    inside = sum(Polygon(outline).contains_points(centres + np.array([1e-4, 3e-4])) for outline in outlines)
    np.testing.assert_array_equal(inside + np.zeros(mask.size), mask.ravel())


@pytest.mark.parametrize(("stack", "is_one_file"), [*((stack, False) for stack in STACKS), ("oblique", True)])
@pytest.mark.parametrize("structures", [{"Niere ü": [1], "gone": [3], "core": [2]}, {"Niere ü": [1, 2], "core": [2]}])
def test_written_objects_lie_on_their_series(tmp_path, stack, is_one_file, structures):
    scanned = Scanned(tmp_path / "ct", axes=STACKS[stack])
    scanned.write_as_one_file() if is_one_file else scanned.write()
    channels = read(tmp_path / "ct")
    series, distance = channels.series[0], np.linalg.norm(scanned.points - CENTRE - [2, 0, 1], axis=-1)
    labels = (distance < 12).astype(np.uint8) + (distance < 6)
    labels[0, 3, 1] = 1
    write_rtstruct(labels, structures, series, tmp_path / "rs.dcm")
    write_seg(labels, structures, series, tmp_path / "seg.dcm")
    structure_set, seg = pydicom.dcmread(tmp_path / "rs.dcm"), highdicom.seg.segread(tmp_path / "seg.dcm")
    expected = {name: np.isin(labels, values) for name, values in structures.items() if name != "gone"}
    assert [roi.ROIName for roi in structure_set.StructureSetROISequence] == list(structures)
    assert [segment.SegmentLabel for segment in seg.SegmentSequence] == list(expected)
    for written in (structure_set, seg):
        assert (written.PatientID, written.FrameOfReferenceUID) == ("ID4711", scanned.frame)
        assert written.SeriesInstanceUID != scanned.uid
        assert "research" in written.SeriesDescription
    uids = [pydicom.dcmread(path).SOPInstanceUID for path in scanned.paths]
    if is_one_file:
        frames = seg.get_pixels_by_source_frame(
            uids[0], np.argsort(scanned.shuffled) + 1, assert_missing_frames_are_empty=True
        )
    else:
        frames = seg.get_pixels_by_source_instance(uids, assert_missing_frames_are_empty=True)
    np.testing.assert_array_equal(np.moveaxis(frames, -1, 0), list(expected.values()))
    for path in (tmp_path / "rs.dcm", tmp_path / "seg.dcm"):
        for structure in (each for each in read_structures(path, channels) if each.name != "gone"):
            drawn = structure.draw()
            points = np.argwhere(drawn.voxels) @ drawn.geometry.affine[:3, :3].T + drawn.geometry.affine[:3, 3]
            np.testing.assert_allclose(points, scanned.points[expected[structure.name]], atol=0.01)
