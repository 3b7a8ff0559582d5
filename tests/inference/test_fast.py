"""`--fast` against the whole ensemble, with folds whose answers are known."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.ndimage import label
from torch.nn import functional as F

from nnunet_ext.core.errors import InputError
from nnunet_ext.inference import Predictor
from nnunet_ext.inference.sparing import is_settled, spread_passes
from support.models import REGIONS, read, write_model, write_scan
from support.workspace import call

SHAPE, SPACING, WHOLE = (24, 72, 72), (1, 1, 1), (slice(None),) * 3
# The first two folds are the least sensitive, so on their own they miss faint lesions.
THRESHOLDS = (7.0, 6.5, 4.5, 4.0, 4.5)


def detector(threshold, has_regions):
    """Finds what is bright in all of a voxel's neighbours, so a lesion that a tile's edge cuts is lost."""

    def network(tiles):
        score = F.avg_pool3d(tiles, 3, 1, 1) - threshold
        never = torch.full_like(score, -20)
        return torch.cat([score, never] if has_regions else [torch.zeros_like(score), score, never], 1)

    return network


@pytest.fixture(scope="module", params=[False, True], ids=["labels", "regions"])
def detectors(request, preprocessed, tmp_path_factory):
    """The whole ensemble, and the sparing one."""
    folder, dataset = tmp_path_factory.mktemp("detectors"), REGIONS if request.param else {}
    model = write_model(
        preprocessed, folder, folds=range(5), dataset=dataset, normalization_schemes=["NoNormalization"]
    )
    predictors = [Predictor(model, device="cpu", fast=fast, allow_unusual=True) for fast in (False, True)]
    for predictor in predictors:
        predictor.ensemble.windows[0].folds.networks = [detector(each, request.param) for each in THRESHOLDS]
    return predictors


def scan_with(lesions):
    image = np.random.default_rng(0).normal(-3, 0.2, SHAPE).astype(np.float32)
    for place, brightness in lesions:
        image[tuple(slice(start, start + 3) for start in place)] = brightness
    return image


@settings(max_examples=8)
@given(
    st.lists(st.tuples(st.tuples(*(st.integers(0, n - 3) for n in SHAPE)), st.floats(5.5, 12)), min_size=1, max_size=4)
)
def test_no_lesion_of_the_whole_ensemble_is_lost_in_a_nearly_empty_scan(detectors, lesions):
    expected, found = (predictor.predict(scan_with(lesions), SPACING) for predictor in detectors)
    components, count = label(expected)
    assert set(np.unique(components[found > 0])) == set(range(1, count + 1))


def test_a_lesion_that_the_first_two_folds_miss_is_found_with_few_passes(detectors):
    whole, sparing = detectors
    image, window = scan_with([((10, 30, 46), 6.0)]), sparing.ensemble.windows[0]
    window.full_passes = window.folds.passes = 0
    expected = whole.predict(image, SPACING)
    assert np.argwhere(expected).tolist() == [[11, 31, 47]]
    np.testing.assert_array_equal(sparing.predict(image, SPACING), expected)
    assert whole.share_of_passes == 1
    assert sparing.share_of_passes < 0.08
    assert sparing.predict_probabilities(image, SPACING)[-2, 20:].max() < 0.01


@given(st.integers(1, 6), st.sampled_from([1, 2, 4, 8]))
def test_each_fold_gets_each_mirroring_once_and_the_first_two_passes_differ_in_both(folds, count):
    mirrorings = [(index,) for index in range(count)]
    passes = spread_passes(folds, mirrorings)
    assert sorted(passes) == [(fold, flips) for fold in range(folds) for flips in mirrorings]
    assert [len(set(part)) for part in zip(*passes[:2], strict=True)] == [min(2, folds), min(2, count)]


def test_halves_must_agree_on_each_structure_and_leave_no_faint_one():
    def halves():
        shortfall = torch.full((2, 24, 24, 24), 9.0)
        shortfall[0, 2:12, 2:12, 2:12] = 0
        return shortfall, shortfall.clone()

    def settles_with(box, value, core=WHOLE):
        first, second = halves()
        first[box] = value
        return is_settled([first, second], 4, core)

    assert is_settled(halves(), 4, WHOLE)
    assert settles_with((0, 12, 5, 5), 1), "the rim of a structure"
    assert not settles_with((1, 12, 5, 5), 1), "another class at that rim"
    assert not settles_with((0, 21, 21, 21), 1), "a faint spot of its own"
    assert settles_with((0, 21, 21, 21), 1, (slice(16),) * 3), "which another tile decides"
    assert not settles_with((0, slice(2, 6)), 9), "much of the structure"


@pytest.mark.parametrize("kind", ["3d_fullres", "2d", "3d_cascade_fullres"])
def test_folds_that_disagree_get_every_pass_and_the_command_says_so(preprocessed, tmp_path, kind):
    write_model(preprocessed, tmp_path, name="3d_lowres", spacing=[2, 2, 2], folds=(0, 1))
    stage = {"previous_stage": "3d_lowres"} if "cascade" in kind else {}
    model, source = write_model(preprocessed, tmp_path, name=kind, folds=(0, 1), **stage), tmp_path / "in"
    write_scan(source / "case_0000.nii.gz")
    command = "nnunet-ext", "predict", "-i", source, "-m", model, "-device", "cpu", "-o"
    assert "passes" not in call(*command, tmp_path / "whole")
    assert "% of the whole ensemble's passes" in call(*command, tmp_path / "fast", "--fast")
    assert (read(tmp_path / "fast/case.nii.gz") == read(tmp_path / "whole/case.nii.gz")).mean() > 0.999
    with pytest.raises(InputError, match=r"other models|settings"):
        call(*command, tmp_path / "fast", "--c")
