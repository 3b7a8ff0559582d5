import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st
from nnunetv2.postprocessing.remove_connected_components import remove_all_but_largest_component_from_segmentation

from nnunet_ext.evaluation.postprocessing_choice import choose_postprocessing
from nnunet_ext.inference.postprocessing import keep_largest, read_postprocessing
from support.models import REGIONS

DESCRIPTION = {"labels": {"background": 0, "organ": 1, "lesions": 2}, "file_ending": ".nii.gz"}


@given(st.integers(0, 999), st.sampled_from([1, 3, (1, 2), [1, 2], [(1, 2), 3], 7]))
def test_the_largest_component_is_nnunets(seed, structure):
    labels = np.pad(np.random.default_rng(seed).choice(4, (5, 6, 7), p=[0.8, 0.1, 0.05, 0.05]), seed % 3)
    expected = remove_all_but_largest_component_from_segmentation(labels, structure)
    np.testing.assert_array_equal(keep_largest(labels, structure), expected)


@pytest.mark.parametrize(
    ("truth", "prediction", "structures", "dice"),
    [
        ("1111002020", "1111002020", [], 1),
        # A stray piece of the organ goes. The second lesion is real, so it stays.
        ("1111002020", "1111002021", [[1]], 1),
        ("1122000000", "1122000120", [[1, 2]], 1),
        # Dropping all that is apart would help the organ and cost a lesion.
        ("1120000002", "1120010102", [[1]], 1),
        ("1110000000", "0110001111", [], 4 / 9),
    ],
)
def test_a_step_is_chosen_only_where_it_gains(tmp_path, truth, prediction, structures, dice):
    pair = tmp_path / "truth.nii.gz", tmp_path / "prediction.nii.gz"
    for row, path in zip((truth, prediction), pair, strict=True):
        sitk.WriteImage(sitk.GetImageFromArray(np.tile(np.array(list(row), np.uint8), (2, 2, 1))), path)
    choice = choose_postprocessing([pair], DESCRIPTION)
    assert [step["labels_or_regions"] for step in choice.postprocessing.steps] == structures
    assert choice.dice == pytest.approx(dice)
    assert read_postprocessing(choice.postprocessing.write_into(tmp_path)) == choice.postprocessing


def test_a_step_that_helps_one_region_and_harms_another_is_not_chosen(tmp_path):
    description = {**DESCRIPTION, **REGIONS}
    pair = tmp_path / "truth.nii.gz", tmp_path / "prediction.nii.gz"
    # The stray piece of the core lies inside the whole region, which removing it would cut.
    for row, path in zip(("2211111000", "2211211000"), pair, strict=True):
        sitk.WriteImage(sitk.GetImageFromArray(np.tile(np.array(list(row), np.uint8), (2, 2, 1))), path)
    choice = choose_postprocessing([pair], description)
    assert (choice.postprocessing.steps, choice.dice) == ([], pytest.approx((1 + 0.8) / 2))
