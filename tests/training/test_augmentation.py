"""Each transform against batchgeneratorsv2's, with the same parameters, and the draws against nnU-Net's."""

from collections import defaultdict

import numpy as np
import pytest
import torch
from batchgeneratorsv2.transforms.intensity.brightness import MultiplicativeBrightnessTransform
from batchgeneratorsv2.transforms.intensity.contrast import ContrastTransform
from batchgeneratorsv2.transforms.intensity.gamma import GammaTransform
from batchgeneratorsv2.transforms.intensity.gaussian_noise import GaussianNoiseTransform
from batchgeneratorsv2.transforms.noise.gaussian_blur import GaussianBlurTransform
from batchgeneratorsv2.transforms.spatial.low_resolution import SimulateLowResolutionTransform
from batchgeneratorsv2.transforms.spatial.spatial import SpatialTransform
from batchgeneratorsv2.transforms.utils.pseudo2d import Convert2DTo3DTransform, Convert3DTo2DTransform
from hypothesis import given
from hypothesis import strategies as st
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from scipy.stats import ks_2samp
from torch.nn import functional as F

from nnunet_ext.training.augmentation import intensity, spatial
from nnunet_ext.training.augmentation.cascade import perturb_previous_stage
from nnunet_ext.training.augmentation.draws import Draw, NnUNetRecipe, ThreeDTURecipe, affine_matrix
from nnunet_ext.training.augmentation.pipeline import Crop, CropBatch, DevicePipeline
from nnunet_ext.training.crops import needed_region
from nnunet_ext.training.seeding import global_generators_from

PLAIN = LabelManager({"background": 0, "a": 1, "b": 2, "c": 3}, None)
REGIONS = LabelManager({"background": 0, "whole": [1, 2], "core": 2, "ignore": 3}, [1, 2])
PATCH, ANGLES = (8, 12, 16), (-0.5, 0.5)
devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])


def random_crop(shape, label_channels=1):
    coarse = torch.randint(-1, 4, (1, label_channels, *(n // 3 for n in shape))).float()
    return torch.randn(2, *shape), F.interpolate(coarse, shape)[0].short()


def run_pipeline(image, labels, draw, manager=PLAIN, masked=(), scales=None, device="cpu", patch=PATCH):
    """Ours, from nnU-Net's oversized crop, of which it takes only the region that the workers would read."""
    outer = np.array(image.shape[1:])
    start, stop = needed_region(outer, np.array(patch), draw.affine)
    region = (slice(None), *map(slice, start, stop))
    crop = Crop("case", tuple((stop - start).tolist()), tuple((outer - 1) / 2 - start), draw)
    batch = CropBatch(image[region].flatten(1), labels[region].flatten(1), [crop], (1, *patch)[-3:])
    return DevicePipeline(len(patch) == 2, manager, masked, scales, torch.device(device))(batch)


def stock_transforms(planar=False, **options):
    return nnUNetTrainer.get_training_transforms(
        PATCH, ANGLES, options.pop("scales", None), (0, 1, 2), planar, **options
    )


@devices
@pytest.mark.parametrize("planar", [False, True])
@pytest.mark.parametrize(("angles", "scale"), [((0.4, -0.3, 0.2), 1), ((0, 0, 0), 0.73), ((-0.5, 0.1, 2.9), 1.37)])
def test_rotation_and_scaling_match_stock(angles, scale, planar, device):
    image, labels = random_crop((8 if planar else 15, 19, 22))
    stock = next(t for t in stock_transforms(planar).transforms if isinstance(t, SpatialTransform))
    angles = angles[1:] if planar else angles
    stock.p_rotation = stock.p_scaling = 1
    stock.rotation, stock.scaling = lambda image, dim: angles[dim], scale
    expected = {"image": image.clone(), "segmentation": labels.clone()}
    for transform in [Convert3DTo2DTransform(), stock, Convert2DTo3DTransform()] if planar else [stock]:
        expected = transform(**expected)
    ours = run_pipeline(image, labels, Draw(affine_matrix(angles[-1:] if planar else angles, scale)), device=device)
    torch.testing.assert_close(ours["data"][0].cpu(), expected["image"], atol=1e-4, rtol=0)
    # Stock compares its votes in fp16, so a few near-ties fall the other way.
    assert (ours["target"][0].cpu() != expected["segmentation"].clamp_min(0)).float().mean() < 0.002


def test_voting_on_every_voxel_gives_what_voting_on_borders_gives():
    _, labels = random_crop((15, 19, 22), label_channels=2)
    positions = spatial.source_positions(affine_matrix((0.4, 0.2, 1), 1.3), (7, 9, 10), PATCH, labels.device)
    assert torch.equal(*(spatial.warp_labels(labels, positions, borders_only) for borders_only in (False, True)))


@devices
@pytest.mark.parametrize(
    ("name", "value", "stock"),
    [
        ("blur", [0.5, 0.7, 0.99], GaussianBlurTransform(lambda shape, dim: [0.5, 0.7, 0.99][dim - 1])),
        ("brightness", 1.2, MultiplicativeBrightnessTransform(1.2, False)),
        ("contrast", 1.2, ContrastTransform(1.2, True, False)),
        ("low_resolution", [0.6] * 3, SimulateLowResolutionTransform(0.6, False, True, None)),
        ("low_resolution", [1, 0.8, 0.8], SimulateLowResolutionTransform(0.8, False, True, (0,))),
        ("gamma", 0.7, GammaTransform(0.7, 0, False, 1, 1)),
        ("inverted_gamma", 1.4, GammaTransform(1.4, 1, False, 1, 1)),
    ],
)
def test_intensity_transforms_match_stock_on_the_chosen_channel_alone(name, value, stock, device):
    image, labels = random_crop(PATCH)
    ours = run_pipeline(image.clone(), labels, Draw(intensity={name: {1: value}}), device=device)["data"][0].cpu()
    assert torch.equal(ours[0], image[0])
    torch.testing.assert_close(ours[1], stock(image=image.clone())["image"][1], atol=1e-4, rtol=0)


def test_noise_has_stocks_deviation_and_differs_between_channels():
    image, labels = torch.zeros(2, *PATCH), random_crop(PATCH)[1]
    ours = run_pipeline(image, labels, Draw(intensity={"noise": {0: 0.08, 1: 0.08}}))["data"][0]
    stock = GaussianNoiseTransform(0.08, 1, True)(image=image.clone())["image"]
    assert ks_2samp(ours.flatten(), stock.flatten()).pvalue > 0.01
    assert abs(torch.corrcoef(ours.flatten(1))[0, 1]) < 0.1


@given(exponent=st.floats(0.7, 1.5), level=st.floats(-5, 5))
def test_an_empty_patch_stays_finite(exponent, level):
    assert intensity.gamma(torch.full((1, 2, 3, 4), level), [exponent]).isfinite().all()


@devices
@pytest.mark.parametrize("manager", [PLAIN, REGIONS], ids=["labels", "regions"])
@pytest.mark.parametrize("cascade", [False, True])
def test_cropping_mirroring_masks_and_targets_match_stock(manager, cascade, device):
    image, labels = random_crop((13, 19, 22), 1 + cascade)
    scales = [[1, 1, 1], [1, 0.25, 0.25], [0.5, 0.25, 0.125]]
    expected = {"image": image.clone(), "segmentation": labels.clone()}
    for transform in stock_transforms(
        scales=scales,
        use_mask_for_norm=[False, True],
        is_cascaded=cascade,
        foreground_labels=manager.foreground_labels,
        regions=manager.foreground_regions if manager.has_regions else None,
        ignore_label=manager.ignore_label,
    ).transforms:
        transform.p_rotation = transform.p_scaling = transform.apply_probability = 0
        is_mirror = hasattr(transform, "allowed_axes")
        expected = transform.apply(expected, axes=[0, 2]) if is_mirror else transform(**expected)
    ours = run_pipeline(image, labels, Draw(mirrored_axes=[0, 2]), manager, [1], scales, device)
    assert torch.equal(ours["data"][0].cpu(), expected["image"])
    torch.testing.assert_close([level[0].cpu() for level in ours["target"]], expected["segmentation"])


def stock_draws(planar, samples):
    """What nnU-Net's pipeline draws for two channels, as lists of numbers by our names."""
    found, image = defaultdict(list), torch.zeros(2, 2, 2, 2)
    spatial_transform, *others = (t for t in stock_transforms(planar).transforms if "Convert" not in type(t).__name__)
    names = ["noise", "blur", "brightness", "contrast", "low_resolution", "inverted_gamma", "gamma"]
    keys = ["sigmas", "sigmas", "multipliers", "multipliers", "scales", "gamma", "gamma"]
    spatial_transform.patch_size = (2, 2) if planar else (2, 2, 2)
    for _ in range(samples):
        if (affine := spatial_transform.get_parameters(image=image[0] if planar else image)["affine"]) is not None:
            found["scale"].append(round(np.linalg.norm(affine[0]), 6))
            found["turn"].append(affine[0, 1])
        for name, key, transform in zip(names, keys, others, strict=False):
            if transform.get_parameters()["apply_transform"]:
                values = np.ravel(transform.transform.get_parameters(image=image)[key]).tolist()
                found[name] += values * 2 if name == "noise" else values
        found["mirror"] += others[len(names)].get_parameters()["axes"]
    return found


@pytest.mark.parametrize("planar", [False, True])
def test_probabilities_and_ranges_are_nnunets(planar):
    rng, ours, samples = np.random.default_rng(0), defaultdict(list), 10_000
    for _ in range(samples):
        draw = NnUNetRecipe((0, 1, 2), angle_range=ANGLES, planar=planar).draw(rng, 2)
        if draw.affine is not None:
            ours["scale"].append(round(np.linalg.norm(draw.affine[0]), 6))
            ours["turn"].append(draw.affine[0, 1])
        for name, values in draw.intensity.items():
            ours[name] += np.ravel(list(values.values())).tolist()
        ours["mirror"] += draw.mirrored_axes
    with global_generators_from(rng):
        stock = stock_draws(planar, samples)
    assert ours.keys() == stock.keys()
    for name, values in stock.items():
        assert len(ours[name]) == pytest.approx(len(values), rel=0.1), name
        assert ks_2samp(ours[name], values).statistic < 0.06, name
        if name != "turn":
            assert [min(ours[name]), max(ours[name])] == pytest.approx([min(values), max(values)], abs=0.005), name


def test_the_previous_stage_is_damaged_often_but_keeps_its_labels():
    labels = torch.zeros(20, 20, 20, dtype=torch.int16)
    labels[2:8, 2:8, 2:8], labels[12:18, 12:18, 12:18] = 1, 2
    rng = np.random.default_rng(0)
    results = [perturb_previous_stage(labels, [1, 2], rng) for _ in range(100)]
    assert 20 < sum(not torch.equal(result, labels) for result in results) < 55
    assert torch.stack(results).unique().tolist() == [0, 1, 2]


def test_the_3dtu_recipe_turns_only_between_like_axes_and_brightens_three_percent():
    recipe, rng = ThreeDTURecipe(patch_size=(10, 10, 10), spacing=(2, 1, 1)), np.random.default_rng(0)
    assert {turn for _ in range(50) for turn in recipe.draw(rng, 1).quarter_turns} == {(k, (1, 2)) for k in range(4)}
    image, labels = random_crop((10, 10, 10))
    draw = Draw(intensity={"highlights": {0: 1.2}}, quarter_turns=[(1, (1, 2))])
    ours = run_pipeline(image.clone(), labels, draw, patch=(10, 10, 10))
    expected = torch.where(image[0] > image[0].quantile(0.97), 1.2 * image[0], image[0])
    torch.testing.assert_close(ours["data"][0, 0], expected.rot90(1, (1, 2)))
    assert torch.equal(ours["target"][0], labels.clamp_min(0).rot90(1, (2, 3)))
