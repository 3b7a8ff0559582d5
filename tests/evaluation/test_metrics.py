from dataclasses import astuple
from math import hypot, sqrt

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import gaussian_filter

from benchmarks.evaluation import monai_scores
from nnunet_ext.evaluation import surfaces
from nnunet_ext.evaluation.metrics import score_case

ONE = {"one": (1,)}


def box(shape, *spans):
    labels = np.zeros(shape, np.uint8)
    labels[tuple(slice(*span) for span in spans)] = 1
    return labels


def test_two_plates_are_as_far_apart_as_their_slices():
    near, far = (box((9, 8, 8), (z, z + 1), (1, 5), (2, 7)) for z in (2, 5))
    assert astuple(score_case(near, far, (2.5, 1, 0.5), ONE, None, 7)["one"]) == (0, 0, 7.5, 0, 7.5, 7.5, 25, 25)
    assert score_case(near, far, (2.5, 1, 0.5), ONE, None, 7.5)["one"].nsd == 1


def test_a_cube_within_a_cube():
    """The inner surface has 26 voxels. Of the outer one's 98, 36 lie on edges and 8 on corners."""
    outer, inner = box((9, 9, 9), *[(2, 7)] * 3), box((9, 9, 9), *[(3, 6)] * 3)
    inward = 2 * (54 + 36 * sqrt(2) + 8 * sqrt(3))
    expected = (54 / 152, 27 / 125, 2 * sqrt(3), 80 / 124, (52 + inward) / 124, 2, 1000, 216)
    assert astuple(score_case(outer, inner, (2, 2, 2), ONE, None, 2)["one"]) == pytest.approx(expected)
    assert score_case(inner, outer, (2, 2, 2), ONE, None, 2)["one"].avg_hd == pytest.approx(inward / 98)


def test_a_structure_on_one_side_scores_worst_and_one_on_neither_is_left_out():
    some, none, diagonal = box((4, 6), (1, 3), (1, 3)), np.zeros((4, 6), np.uint8), hypot(12, 6)
    worst = (0, 0, diagonal, 0, diagonal, diagonal)
    assert astuple(score_case(some, none, (3, 1), ONE, None, 1)["one"]) == pytest.approx((*worst, 12, 0))
    assert astuple(score_case(none, some, (3, 1), ONE, None, 1)["one"]) == pytest.approx((*worst, 0, 12))
    assert np.isnan(astuple(score_case(none, none, (3, 1), ONE, None, 1)["one"])[:6]).all()


def test_ignored_voxels_count_for_nothing_and_make_no_border():
    reference, prediction = box((12, 12), (2, 12), (0, 12)), box((12, 12), (4, 12), (0, 12))
    reference[:, :3] = reference[:, 4:] = reference[8:] = 2
    prediction[0, 8] = 1
    scores = score_case(reference, prediction, (1.5, 1), ONE, 2, 1)["one"]
    assert astuple(scores) == pytest.approx((0.8, 4 / 6, 3, 0, 3, 3, 9, 6))


@given(
    seed=st.integers(0, 1000),
    shape=st.sampled_from([(7, 30, 26), (20, 9, 14), (40, 33)]),
    spacing=st.tuples(*[st.floats(0.4, 8)] * 3),
    slab=st.sampled_from([1, 1000, 2**20]),
)
def test_labels_and_regions_score_as_in_monai(seed, shape, spacing, slab):
    rng, spacing = np.random.default_rng(seed), spacing[: len(shape)]
    fields = gaussian_filter(rng.normal(size=(2, 4, *shape)), (0, 0, *[1.5] * len(shape)))
    reference, prediction = (field.argmax(0).astype(np.uint8) for field in (fields[0], fields[0] + 0.6 * fields[1]))
    structures = {"a": (1,), "b": (3,), "region": (1, 2)}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(surfaces, "SLAB_VOXELS", slab)
        scores = score_case(reference, prediction, spacing, structures, None, 2.345)
    for name, expected in monai_scores(reference, prediction, spacing, structures, 2.345).items():
        assert {key: getattr(scores[name], key) for key in expected} == pytest.approx(expected, abs=1e-3)
