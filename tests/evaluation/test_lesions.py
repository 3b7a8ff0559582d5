from dataclasses import astuple

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

from nnunet_ext.evaluation.lesions import false_lesions, score_lesions

# Found, missed and false lesions, F1, and the matches' summed Dice over all lesions, from panoptica 2.1.7.
OF_PANOPTICA = [
    [31, 39, 33, 0.4626865671641791, 0.16447880342493493],
    [52, 26, 34, 0.6341463414634146, 0.27084320565902503],
    [56, 29, 29, 0.6588235294117647, 0.26364407865006506],
    [45, 32, 28, 0.6, 0.25064408531973725],
]


def scores(reference, prediction, spacing=(1, 1), min_size=0, values=(1,), ignore=None):
    sides = (np.array(side, "u1") for side in (reference, prediction))
    return astuple(score_lesions(*sides, spacing, {"lesion": values}, ignore, min_size)["lesion"])


@pytest.mark.parametrize("seed", range(4))
def test_lesions_are_counted_as_by_panoptica(seed):
    field, error = gaussian_filter(np.random.default_rng(seed).standard_normal((2, 16, 32, 32)), (0, 1, 1, 1))
    found = scores(field > 0.25, field + 0.6 * error > 0.28, (1, 1, 1))
    assert [*found[:3], *found[4:]] == pytest.approx(OF_PANOPTICA[seed])


def test_one_prediction_finds_only_one_of_the_lesions_that_it_joins():
    reference, prediction = [[1, 1, 1, 0, 1, 0, 0, 0]], [[1, 1, 1, 1, 1, 0, 1, 1]]
    assert scores(reference, prediction, (2, 3)) == pytest.approx((1, 1, 1, 12, 2 / 4, 6 / 8 / 3))
    assert np.flatnonzero(false_lesions(np.array(reference, bool), np.array(prediction, bool), 0)).tolist() == [6, 7]


def test_a_part_under_the_least_size_counts_on_neither_side():
    reference, prediction = [[1, 0, 0, 1, 1, 0, 0, 0]], [[0, 0, 0, 1, 1, 0, 0, 1]]
    assert scores(reference, prediction, (np.float32(0.7), 1), min_size=1.4) == (1, 0, 0, 0, 1, 1)
    assert np.isnan(scores(reference, prediction, min_size=3)[4:]).all()


def test_a_region_is_one_lesion_and_ignored_voxels_hold_none():
    assert scores([[1, 2, 0, 3]], [[2, 1, 0, 1]], values=(1, 2), ignore=3) == (1, 0, 0, 0, 1, 1)
