"""`agreement` against each fold's own prediction, and the warnings."""

import itertools
import shutil

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from torch.nn import functional as F

from nnunet_ext.data.phantoms import make_phantom
from nnunet_ext.inference import Predictor
from nnunet_ext.inference.trust import poll
from support.models import REGIONS, read, write_model
from support.results import add_run, rows
from support.workspace import call

SPACING = (1, 1, 1)
MANY_CLASSES = {"labels": {"background": 0, **{f"class{value}": value for value in range(1, 40)}}}
UNNORMALISED = {"normalization_schemes": ["NoNormalization"]}


def phantom(shape=(8, 16, 16), seed=5):
    return make_phantom(np.random.default_rng(seed), shape)[0]


def pairwise_dice(label_maps, values):
    masks = [np.isin(labels, values) for labels in label_maps]
    pairs = list(itertools.combinations(masks, 2))
    dice = [2 * (a & b).sum() / (a.sum() + b.sum()) if (a | b).any() else 1 for a, b in pairs]
    return pytest.approx(np.mean(dice), abs=2e-3) if np.any(masks) else None


def agreements(predictor, image):
    return [row.agreement for row in predictor.predict_with_trust(image, SPACING)[1].structures]


def threshold(level, has_regions=False):
    """A network that sees one voxel at a time, so that its answer is the same in every tile and mirroring."""

    def network(tiles):
        organ, lesion = tiles - level, tiles - level - 100
        return torch.cat([organ, lesion] if has_regions else [0 * tiles, organ, organ + lesion], 1)

    return network


def with_networks(model, networks, **options):
    predictor = Predictor(model, device="cpu", **{"allow_unusual": True, **options})
    predictor.ensemble.windows[0].folds.networks = networks
    return predictor


@pytest.mark.parametrize(
    ("changes", "structures"),
    [
        ({}, [1, 2]),
        ({"dataset": REGIONS}, [(1, 2), 2]),
        ({"dataset": MANY_CLASSES}, range(1, 40)),
        ({"name": "2d", "folds": (0, 1)}, [1, 2]),
    ],
    ids=["labels", "regions", "late head", "2d"],
)
def test_agreement_is_the_mean_dice_between_the_folds_own_predictions(preprocessed, tmp_path, changes, structures):
    model, image = write_model(preprocessed, tmp_path, **{"folds": (0, 1, 2), **changes}), phantom()
    predictor = Predictor(model, device="cpu")
    alone = [Predictor(model, [fold], device="cpu").predict(image, SPACING) for fold in predictor.models[0].networks]
    assert agreements(predictor, image) == [pairwise_dice(alone, values) for values in structures]


@pytest.mark.parametrize("has_regions", [False, True])
@pytest.mark.parametrize("shape", [(5, 16, 41), (19, 27, 30)])
def test_each_voxel_counts_once_whatever_the_tiles_and_the_memory(
    preprocessed, tmp_path, monkeypatch, shape, has_regions
):
    model = write_model(preprocessed, tmp_path, folds=range(3), dataset=REGIONS if has_regions else {}, **UNNORMALISED)
    levels, image = (250, 270, 300), phantom(shape)
    alone = [(image > level).astype(int) + (image > level + 100) for level in levels]
    expected = [pairwise_dice(alone, values) for values in ((1, 2) if has_regions else 1, 2)]

    def scarce(tiles):
        if len(tiles) > 3:
            raise torch.OutOfMemoryError
        return threshold(levels[2], has_regions)(tiles)

    networks = [*(threshold(level, has_regions) for level in levels[:2]), scarce]
    assert agreements(with_networks(model, networks), image) == expected
    monkeypatch.setattr(poll, "MAX_SUMMED_VALUES", 0)
    assert agreements(with_networks(model, networks), image) == expected


def test_fast_scores_the_folds_that_it_ran(preprocessed, tmp_path):
    model, image = write_model(preprocessed, tmp_path, folds=range(4), **UNNORMALISED), np.ones((8, 16, 16), "f4")
    image[2:6, 2:12, 2:12], image[2, 2, 2:12] = 290, 260
    predictor = with_networks(model, [threshold(level) for level in (250, 270, 0, 0)], fast=True)
    assert agreements(predictor, image) == [pytest.approx(2 * 390 / 790, abs=1e-3), None]
    assert predictor.share_of_passes == 2 / 16


@pytest.mark.parametrize(
    ("shape", "mirroring", "extra_passes"), [((8, 16, 16), True, 0), ((8, 40, 40), False, 0), ((8, 16, 16), False, 1)]
)
def test_one_fold_is_judged_by_perturbed_passes(preprocessed, tmp_path, shape, mirroring, extra_passes):
    model, image, calls = write_model(preprocessed, tmp_path, **UNNORMALISED), np.ones(shape, "f4"), []
    image[2:6, 3:-3, 3:-3] = 250

    def steady(tiles):
        calls.append(len(tiles))
        return threshold(170)(tiles).index_fill(1, torch.tensor([2]), -1e3)

    def erratic(tiles):
        """It finds the organ only in the first rows of each tile."""
        return steady(tiles * F.pad(torch.ones(9, 16), (0, 0, 0, 7)))

    predictor = with_networks(model, [steady], mirroring=mirroring)
    assert agreements(predictor, image)[0] > 0.97
    assert sum(calls) == predictor.ensemble.windows[0].full_passes + extra_passes
    assert agreements(with_networks(model, [erratic], mirroring=mirroring), image)[0] < 0.85


@pytest.mark.parametrize("order", ["LPS", "RAS", "ASL", "IRP"])
def test_the_dispute_is_found_in_the_scans_own_order(workspace, order):
    plans = {"transpose_forward": [2, 0, 1], "transpose_backward": [1, 2, 0]}
    model, voxels = add_run(workspace, "unet", 0, plans=plans, **UNNORMALISED), np.ones((20, 30, 26), "f4")
    voxels[:3], voxels[5:15, 4:14, 4:14], voxels[16, 25, 7] = 0, 290, 260
    image = sitk.DICOMOrient(sitk.GetImageFromArray(voxels), order)
    stored, predictor = sitk.GetArrayFromImage(image), with_networks(model, [threshold(250), threshold(270)])
    _, trust = predictor.predict_with_trust(stored, SPACING, direction=image.GetDirection())
    assert stored[tuple(trust.dispute)] == 260


@pytest.fixture
def validated(workspace):
    return add_run(workspace, "unet", 0)


def warnings_of(model, image, labels):
    """If the model found `labels`."""
    predictor = Predictor(model, device="cpu", mirroring=False, allow_unusual=True)
    predictor._postprocess = lambda _: labels
    return [row.warnings for row in predictor.predict_with_trust(image, SPACING)[1].structures]


def test_warnings_say_what_is_unusual_for_the_training_set(workspace, validated):
    image, labels = make_phantom(np.random.default_rng(9), (16, 24, 16))
    assert warnings_of(validated, image, labels) == warnings_of(validated, 1000 * image, labels) == [[], []]
    missing = "lesion is missing, though all 6 validated training cases have it"
    known = sorted((read(path) == 1).sum() / 1000 for path in (workspace.raw / "labelsTr").iterdir())
    large = f"organ has an unusually large volume: 6.14 mL, against {known[0]:.3g} to {known[-1]:.3g} in training"
    assert warnings_of(validated, image, np.ones_like(labels)) == [[large], [missing]]
    noise = np.random.default_rng(0).normal(0, 300, image.shape)
    assert "unusual intensities: noisier" in warnings_of(validated, image + noise, labels)[1][0]
    assert "channel 0 is blank: every voxel is 7" in warnings_of(validated, 0 * image + 7, labels)[0]


def test_a_bundle_warns_without_the_training_data_and_a_bare_model_says_what_it_cannot(
    workspace, validated, tmp_path, caplog
):
    call("nnunet-ext", "export", "--bundle", "-m", validated, "-o", tmp_path / "model.zip")
    image, labels = np.random.default_rng(0).normal(300, 100, (16, 24, 16)), np.ones((16, 24, 16), "u1")
    expected = warnings_of(validated, image, labels)
    assert list(map(len, expected)) == [2, 2]
    for folder in (workspace.preprocessed, *validated.glob("fold_*/validation")):
        shutil.rmtree(folder)
    assert warnings_of(tmp_path / "model.zip", image, labels) == expected
    assert "too little" not in caplog.text
    assert warnings_of(validated, image, labels) == [[], []]
    assert caplog.text.count("too little of its training cases to warn of volumes or missing structures or intens") == 1


def test_the_table_has_agreement_and_warnings_after_a_continued_run(workspace, validated, tmp_path):
    images = shutil.copytree(workspace.raw / "imagesTs", tmp_path / "images")
    command = "nnunet-ext", "predict", "-i", images, "-o", tmp_path / "out", "-m", validated, "--fast", "--c"
    first, table = call(*command), rows(tmp_path / "out/cases.csv")
    assert list(table[0]) == ["case", "label", "volume_ml", "agreement", "warnings"]
    assert all(0 <= float(row["agreement"]) < 0.7 for row in table)
    assert call(*command).splitlines()[-3:] == first.splitlines()[-3:]
    assert rows(tmp_path / "out/cases.csv") == table


@pytest.mark.cuda
@pytest.mark.parametrize("folds", [(0, 1), (0,)])
def test_agreement_on_a_gpu_is_the_cpus(preprocessed, tmp_path, folds):
    model = write_model(preprocessed, tmp_path, folds=folds)
    found, expected = (
        agreements(Predictor(model, device=device, mirroring=len(folds) > 1, fp32=True), phantom())
        for device in ("cuda", "cpu")
    )
    assert found == pytest.approx(expected, abs=0.02)
