import numpy as np
import pytest

from nnunet_ext.planning.sides import has_left_right_pair, sided_axes
from nnunet_ext.store.preprocessed import Blob
from nnunet_ext.training.augmentation.draws import ThreeDTURecipe

PAIRED = ["kidney_left", "kidney_right"]


@pytest.mark.parametrize(
    "names",
    [
        PAIRED,
        ["Left Kidney", "kidney (right)"],
        ["Lung_L", "Lung_R"],
        ["LeftLung", "RightLung"],
        ["leftkidney", "rightkidney"],
        ["LKid", "RKid"],
        ["rib_left_3", "rib_right_3"],
        ["left", "right"],
    ],
)
def test_pairs_are_found(names):
    assert has_left_right_pair(["background", *names])


@pytest.mark.parametrize(
    "names", [["LV", "RV"], ["liver", "river"], ["left_atrium", "right_ventricle"], ["L1", "L2"], ["bright", "cleft"]]
)
def test_other_names_are_no_pair(names):
    assert not has_left_right_pair(names)


def cases(offset, spread=(10, 10, 10), together=True):
    """Two classes, the second at `offset` from the first, in scans that are each cropped differently."""
    rng, found = np.random.default_rng(0), []
    for case in range(20):
        centre = rng.normal(0, 5, 3)
        blobs = {1: Blob(centre, np.full(3, 10)), 2: Blob(centre + offset(rng), np.array(spread))}
        found.append(blobs if together else {1 + case % 2: blobs[1 + case % 2]})
    return found


@pytest.mark.parametrize(
    ("layout", "midline_axis", "expected"),
    [
        (cases(lambda _: [5, 0, 90]), 2, {2}),
        (cases(lambda _: [5, 0, 90], together=False), 2, {2}),
        (cases(lambda _: [0, 90, 5]), None, {1}),
        (cases(lambda _: [0, 0, 90], (16, 10, 12)), 2, {2}),
        (cases(lambda _: [0, 90, 0], (16, 10, 12)), 2, set()),
        (cases(lambda _: [0, 0, 90], (30, 30, 30)), 2, set()),
        (cases(lambda _: [0, 0, 8]), 2, set()),
        (cases(lambda rng: [0, 0, rng.choice([-90, 90])]), 2, set()),
    ],
    ids=["pair", "never together", "no header", "lobes", "unlike neighbours", "liver", "nested", "either side"],
)
def test_pairs_are_found_from_where_they_lie(layout, midline_axis, expected):
    assert sided_axes(["background", "a", "b"], layout, midline_axis) == expected


def test_names_count_where_positions_show_nothing():
    centred = cases(lambda _: [0, 0, 0], together=False)
    assert sided_axes(PAIRED, centred, 1) == {1}
    assert sided_axes(PAIRED, centred, None) == {0, 1, 2}


def test_no_quarter_turn_moves_a_sided_axis():
    recipe = ThreeDTURecipe(patch_size=(8, 8, 8), spacing=(1, 1, 1), sided_axes=[2])
    assert [plane for _, plane in recipe.draw(np.random.default_rng(0), 1).quarter_turns] == [(0, 1)]
