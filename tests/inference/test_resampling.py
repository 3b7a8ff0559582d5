import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from nnunetv2.preprocessing.resampling.default_resampling import resample_data_or_seg_to_shape
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from scipy.ndimage import gaussian_filter

from nnunet_ext.core.device import CPU, free_bytes
from nnunet_ext.inference.labelling import Logits, write_labels
from nnunet_ext.inference.placement import Demand, Tile, batch_size_for, place_volumes
from nnunet_ext.inference.resampling import DEFAULT_FUNCTION, planned_resampling

shapes = st.tuples(*[st.integers(1, 14)] * 3)
spacings = st.sampled_from([(1, 1, 1), (5, 1, 1), (1, 5, 1), (1, 1, 5), (5, 5, 1)])


def both_ways(volume, new_shape, spacing, **options):
    options["force_separate_z"] = None
    plans = {"resampling_fn_data": DEFAULT_FUNCTION, "resampling_fn_data_kwargs": options}
    ours = planned_resampling(plans, "data", (volume.shape[1:], new_shape), (spacing, (1, 1, 1)))
    return ours, resample_data_or_seg_to_shape(volume, new_shape, spacing, (1, 1, 1), **options)


@settings(max_examples=100)
@given(shapes, shapes, spacings, st.sampled_from([(3, 0), (1, 0), (3, 1)]))
@example((4, 150, 70), (6, 67, 200), (5, 1, 1), (3, 0))
def test_resampling_equals_nnunets(shape, new_shape, spacing, orders):
    volume = np.random.default_rng(0).normal(size=(2, *shape)).astype(np.float32)
    ours, expected = both_ways(volume, new_shape, spacing, order=orders[0], order_z=orders[1])
    np.testing.assert_allclose(ours.apply(torch.tensor(volume)), expected, atol=1e-5)


@settings(max_examples=12)
@given(st.sampled_from([(40, 150, 70), (3, 9, 9), (20, 24, 20)]), spacings, st.integers(1, 20), st.booleans())
def test_labels_by_blocks_equal_the_argmax_of_all_logits_resampled(new_shape, spacing, piece_rows, with_probabilities):
    logits = (
        gaussian_filter(np.random.default_rng(0).normal(size=(6, 20, 24, 20)), (0, 5, 5, 5)).astype(np.float32) * 50
    )
    ours, expected = both_ways(logits, new_shape, spacing, order=1, order_z=0)

    def pieces_that_overwrite_each_other():
        buffer = torch.empty(logits.shape)
        for piece in torch.tensor(logits).split(piece_rows, 1):
            yield buffer.fill_(np.nan)[:, : piece.shape[1]].copy_(piece)

    labels = LabelManager({"background": 0, **{str(label): label for label in range(1, 6)}}, None)
    found, probabilities = np.zeros(new_shape, np.uint8), np.zeros(expected.shape) if with_probabilities else None
    write_labels([Logits(pieces_that_overwrite_each_other(), ours.axes)], labels, found, probabilities)
    np.testing.assert_allclose(np.take_along_axis(expected, found[None], 0)[0], expected.max(0), atol=1e-5)
    if with_probabilities:
        np.testing.assert_allclose(probabilities, torch.tensor(expected).softmax(0), atol=1e-5)


@pytest.mark.parametrize(
    ("gib", "on_device", "batch_size"), [(80, True, 4), (40, True, 4), (16, False, 2), (2, False, 1)]
)
def test_a_small_gpu_gets_the_tiles_and_the_host_the_volumes(gib, on_device, batch_size):
    # A tile takes 3 GiB, the image 0.9 GiB and the sums 12.6 GiB.
    gpu, tile = torch.device("cuda"), Tile((128, 128, 128), 32, 100)
    demand = Demand(tile, batch_size_for(tile, gpu, gib * 2**30), 1, (300, 512, 512), 300 * 512 * 512)
    assert (place_volumes([demand], gpu, gib * 2**30), demand.batch_size) == (gpu if on_device else CPU, batch_size)


def test_a_device_of_another_kind_gets_small_batches_and_no_volumes():
    mps, tile = torch.device("mps"), Tile((64, 64, 64), 32, 3)
    assert batch_size_for(tile, mps, free_bytes(mps)) == 2
    assert place_volumes([Demand(tile, 2, 1, (99, 99, 99), 99**3)], mps, free_bytes(mps)) == CPU
