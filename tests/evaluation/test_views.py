import re

import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis.extra.numpy import array_shapes, arrays
from matplotlib.path import Path as Polygon
from nnunetv2.imageio.nibabel_reader_writer import NibabelIO, NibabelIOWithReorient
from nnunetv2.imageio.simpleitk_reader_writer import SimpleITKIO
from scipy.ndimage import find_objects

from nnunet_ext.evaluation.report.pictures import outline_path
from nnunet_ext.evaluation.report.views import view_case
from nnunet_ext.scans.geometry import Geometry
from nnunet_ext.scans.landmarks import bounding_box, busiest_voxel
from nnunet_ext.scans.reading import read_scan


def view_of(labels, voxel, image=None, spacing=(1, 1, 1), prediction=None):
    grid = Geometry(labels.shape, np.diag([*spacing, 1.0]), has_orientation=False)
    maps = {"Reference": labels, "Model": labels if prediction is None else prediction}
    return view_case((labels if image is None else image)[None], grid, maps, [1], voxel)


@pytest.mark.parametrize("reader", [SimpleITKIO, NibabelIO, NibabelIOWithReorient])
@pytest.mark.parametrize("stored_as", ["LPS", "RAS", "ASL", "IRP"])
def test_a_case_is_shown_upright_however_its_file_is_stored(tmp_path, reader, stored_as):
    # In LPS order the array runs towards the head, the back and the left: this voxel is at the top, front and left.
    voxels = np.zeros((4, 6, 8), "u1")
    voxels[-1, 0, -1] = 1
    image = sitk.GetImageFromArray(voxels)
    image.SetSpacing((1, 2, 5))
    sitk.WriteImage(sitk.DICOMOrient(image, stored_as), tmp_path / "case.nii.gz")
    scan = read_scan([tmp_path / "case.nii.gz"], reader)
    labels = scan.voxels[0].astype("u1")
    planes = view_case(scan.voxels, scan.geometry, {"Model": labels}, [1], busiest_voxel(labels > 0)).planes
    assert [(plane.height_mm, plane.width_mm) for plane in planes] == [(12, 8), (20, 8), (20, 12)]
    for shown in ([plane.channels[0] for plane in planes], [plane.segmentations["Model"] for plane in planes]):
        assert [np.argwhere(each).tolist() for each in shown] == [[[0, 7]], [[0, 7]], [[0, 0]]]


def test_the_crop_takes_in_the_false_lesion_that_is_cut_and_no_other():
    reference = np.zeros((9, 300, 9), "u1")
    reference[2:8, 100:110, 2:8] = 1
    prediction = reference.copy()
    prediction[4, 150:160, 4] = prediction[4, 290, 4] = 1
    plane = view_of(reference, (4, 151, 4), prediction=prediction).planes[0]
    assert (plane.height_mm, plane.segmentations["Model"].sum()) == (30 + 60 + 30, 70)


def test_a_small_lesion_in_a_large_ct_is_cropped_to_and_gets_its_own_grey_range():
    reference, ct = np.zeros((20, 300, 300), "u1"), np.full((20, 300, 300), -1000.0)
    reference[10, 100:110, 200:210] = 1
    ct[10:], ct[10, 100:105, 200:210], ct[10, 105:110, 200:210] = 900, 20, 80
    view = view_of(reference, (10, 105, 205), ct, (5, 1, 1))
    assert [(plane.height_mm, plane.width_mm) for plane in view.planes] == [(70, 70), (65, 70), (65, 70)]
    assert view.grey_ranges == [(-40, 140)]


def test_a_2d_image_without_any_structure_has_one_whole_plane():
    (plane,) = view_of(np.zeros((1, 200, 100), "u1"), (0, 3, 3), spacing=(999, 1, 1)).planes
    assert plane.channels.shape == (1, 200, 100)


@given(arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=9)).filter(np.any))
def test_an_outline_encloses_the_centres_of_the_masks_voxels_and_no_others(mask):
    centres, inside = 2 * np.argwhere(np.ones_like(mask))[:, ::-1] + 1, np.zeros(mask.size, bool)
    for ring in outline_path(mask).split("z")[:-1]:
        steps = np.array(re.findall(r"-?\d+", ring), int).reshape(-1, 2)
        inside ^= Polygon(steps.cumsum(0)).contains_points(centres)
    assert np.array_equal(inside.reshape(mask.shape), mask)


@given(arrays(bool, array_shapes(min_dims=3, max_dims=3)).filter(np.any))
def test_the_landmarks_of_a_mask_lie_on_it(mask):
    assert mask[tuple(busiest_voxel(mask))]
    assert [bounding_box(mask)] == find_objects(mask.astype(int))
