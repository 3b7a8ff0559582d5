from math import prod

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from nnunetv2.experiment_planning.experiment_planners.network_topology import get_pool_and_conv_props

from benchmarks.memory_estimate import measured_peak_bytes, sized
from nnunet_ext.network_architectures.layers.strides import total_stride
from nnunet_ext.objectives.objective import Task
from nnunet_ext.planning.cost import GIB, network_for, trace_cost
from nnunet_ext.planning.fitting import Budget, Fitter
from nnunet_ext.planning.networks import FAMILIES
from nnunet_ext.planning.patches import paper_patch
from nnunet_ext.planning.request import make_request
from nnunet_ext.planning.trainer_lookup import PLAIN_TRAINERS, STOCK_TRAINER

shapes = st.tuples(*[st.integers(8, 1000)] * 3)
spacings = st.tuples(*[st.floats(1, 20)] * 3)


def fit(network, shape, spacing, task, gib=8, cases=100, preset="base"):
    base = {"median_image_size_in_voxels": shape, "spacing": spacing}
    return Fitter(make_request(network, preset), base, task, cases, Budget(gib)).fit()


@pytest.mark.parametrize(
    ("patch", "spacing", "stride"),
    [
        ((64, 128, 128), (2, 1, 1), [2, 4, 4]),
        ((16, 160, 160), (6, 1.5, 1.5), [1, 4, 4]),
        ((40, 56, 40), (1, 1, 1), [4] * 3),
    ],
)
def test_embedding_stride_follows_the_spacing(patch, spacing, stride):
    assert sized("scanext", patch, spacing)["architecture"]["arch_kwargs"]["strides"][1] == stride


@pytest.mark.parametrize(("patch", "depths"), [((10, 128, 128), [1, 1, 1, 1]), ((14, 256, 224), [1, 1, 2, 4])])
def test_scanext_has_its_published_depth_on_large_patches(patch, depths):
    assert sized("scanext", patch, (6, 1.5, 1.5))["architecture"]["arch_kwargs"]["depths"] == depths


@pytest.mark.parametrize("patch", [(64, 128, 128), (128, 128, 128), (192, 192, 192), (40, 56, 40)])
def test_3dtu_has_at_most_2048_tokens_and_not_far_fewer(patch):
    strides = sized("3dtu", patch, (1, 1, 1))["architecture"]["arch_kwargs"]["strides"]
    assert 1024 < prod(patch) / prod(total_stride(strides)) <= 2048


@settings(max_examples=300)
@given(network=st.sampled_from(["scanext", "3dtu"]), size=st.tuples(*[st.integers(2, 400)] * 3), spacing=spacings)
def test_strides_divide_any_patch_that_nnunet_can_plan(network, size, spacing):
    patch = [int(n) for n in get_pool_and_conv_props(spacing, size, 4, 999)[3]]
    strides = total_stride(sized(network, patch, spacing)["architecture"]["arch_kwargs"]["strides"])
    assert [n % stride for n, stride in zip(patch, strides, strict=True)] == [0, 0, 0]


@pytest.mark.parametrize("network", ["scanext", "3dtu", "resenc"])
@settings(max_examples=4)
@given(shape=shapes, spacing=spacings, channels=st.integers(1, 8), classes=st.integers(2, 120))
@example(shape=(1000, 1000, 1000), spacing=(20, 1, 1), channels=8, classes=120)
@example(shape=(9, 8, 1000), spacing=(1, 20, 7), channels=1, classes=2)
def test_any_dataset_gets_a_plan_that_fits_and_runs(network, shape, spacing, channels, classes):
    """The planner's trace has run the step at full size. Here real numbers go through the smallest such patch."""
    task = Task(channels, classes)
    result = fit(network, shape, spacing, task)
    assert result.cost.gpu_bytes() <= 8 * GIB
    patch = [2 * stride for stride in total_stride(result.configuration["architecture"]["arch_kwargs"]["strides"])]
    with torch.no_grad():
        logits = network_for(result.configuration, task, initialize_weights=False)(torch.randn(1, channels, *patch))[0]
    assert logits.shape == (1, classes, *patch)
    assert logits.isfinite().all()


@pytest.mark.parametrize(("network", "gib"), [("scanext", 16), ("3dtu", 8), ("unet", 24)])
def test_a_large_dataset_fills_most_of_the_budget(network, gib):
    assert 0.7 * gib <= fit(network, (150, 512, 512), (3, 0.8, 0.8), Task(1, 14), gib).cost.gpu_bytes() / GIB <= gib


def test_small_images_get_a_larger_batch_up_to_five_percent_of_the_dataset():
    configuration = fit("3dtu", (36, 50, 35), (1, 1, 1), Task(1, 3), cases=208).configuration
    assert (configuration["patch_size"], configuration["batch_size"]) == ([40, 56, 40], 7)


@pytest.mark.parametrize(("network", "published"), [("scanext", 43e6), ("3dtu", 70e6)])
def test_paper_presets_have_the_published_size_and_fit_the_papers_gpu(network, published):
    result = fit(network, (148, 512, 512), (3, 0.76, 0.76), Task(1, 9), gib=24, preset="paper")
    assert result.configuration["patch_size"] == [64, 128, 128]
    assert result.cost.parameters == pytest.approx(published, rel=0.1)


def test_paper_patches_follow_the_geometry():
    assert paper_patch((13, 246, 213), (6.35, 1.5, 1.5), (2, 2, 2)) == [16, 160, 160]
    assert paper_patch((138, 169, 138), (1, 1, 1), (2, 2, 2)) == [128, 128, 128]


def test_multiply_adds_of_a_two_stage_unet_are_counted_exactly():
    full, half = 8**3, 4**3
    convolutions = 27 * (full * (1 * 4 + 4 * 4 + 8 * 4 + 4 * 4) + half * (4 * 8 + 8 * 8))
    expected = convolutions + half * 8 * 8 * 4 + full * 4 * 2
    assert trace_cost(sized("unet", (8, 8, 8), (1, 1, 1), assignments=["width=4"]), Task(1, 2)).macs == expected


@pytest.mark.parametrize("network", ["scanext", "3dtu"])
def test_traced_memory_is_close_to_the_allocators_peak(network):
    configuration, task = sized(network, (32, 48, 48), (1, 1, 1)), Task(2, 4)
    estimate = trace_cost(configuration, task, on_gpu=False).peak_bytes
    assert estimate == pytest.approx(measured_peak_bytes(configuration, task), rel=0.15)


def test_the_plain_trainers_are_nnunets_and_those_of_the_network_families():
    assert {STOCK_TRAINER, *(name for family in FAMILIES.values() for name in family.trainers)} == PLAIN_TRAINERS
