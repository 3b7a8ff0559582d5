"""Prediction on a machine that cannot compile, or that runs out of memory."""

import numpy as np
import pytest
import torch
from torch._dynamo.utils import counters

from nnunet_ext.core.errors import InputError
from nnunet_ext.inference import Predictor, engine
from nnunet_ext.inference.placement import Tile
from nnunet_ext.objectives.objective import Task
from nnunet_ext.planning.cost import network_for
from nnunet_ext.planning.request import make_request
from support.models import read, write_model, write_scan

SPACING = (1, 1, 1)


@pytest.fixture
def model(preprocessed, tmp_path):
    return write_model(preprocessed, tmp_path, "3dtu", folds=(0, 1))


@pytest.fixture
def image(tmp_path):
    return read(write_scan(tmp_path / "scan.nii.gz"))


@pytest.fixture
def compiled_in_small_batches(monkeypatch):
    monkeypatch.setenv("nnUNet_compile", "true")
    monkeypatch.setattr("nnunet_ext.inference.placement.BATCH_VOXELS", 3 * 8 * 16 * 16)
    torch.compiler.reset()
    counters.clear()


def test_without_a_compiler_every_case_is_predicted(model, image, request, monkeypatch, tmp_path, caplog):
    expected = Predictor(model, device="cpu").predict_probabilities(image, SPACING)
    request.getfixturevalue("compiled_in_small_batches")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    with torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",)}):
        predictor = Predictor(model, device="cpu")
        for _ in range(2):
            np.testing.assert_allclose(predictor.predict_probabilities(image, SPACING), expected, atol=1e-5)
    assert caplog.text.count("Compilation failed, so the work goes on uncompiled") == 1


def test_scans_of_other_sizes_compile_nothing_again(model, image, compiled_in_small_batches, monkeypatch):
    compile_ = torch.compile
    monkeypatch.setattr(torch, "compile", lambda work, dynamic, **_: compile_(work, backend="eager", dynamic=dynamic))
    predictor = Predictor(model, device="cpu")
    for rows, free in ((13, 1e9), (9, 1e6), (5, 1e12)):
        monkeypatch.setattr(engine, "free_bytes", lambda device, free=free: free)
        predictor.predict(image[:rows], SPACING)
    # The extractor, a cell and the decoder, for both folds.
    assert counters["stats"]["unique_graphs"] == 3


def test_plans_may_give_one_width_for_all_stages(preprocessed, tmp_path, image):
    architecture = make_request("unet", "tiny").architecture((8, 16, 16), SPACING)
    architecture["arch_kwargs"]["features_per_stage"] = 4
    predictor = Predictor(write_model(preprocessed, tmp_path, architecture=architecture), device="cpu")
    assert predictor.models[0].first_stage_width == 4
    assert predictor.predict(image, SPACING).shape == image.shape


def run_out_above(predictor, tiles):
    def check(_, inputs):
        if len(inputs[0]) > tiles:
            raise torch.OutOfMemoryError

    predictor.models[0].networks[1].register_forward_pre_hook(check)


def test_a_batch_that_does_not_fit_is_halved_until_it_does(model, image):
    expected = Predictor(model, device="cpu").predict_probabilities(image, SPACING)
    predictor = Predictor(model, device="cpu")
    run_out_above(predictor, 3)
    np.testing.assert_allclose(predictor.predict_probabilities(image, SPACING), expected, atol=1e-5)


def test_a_tile_that_does_not_fit_is_named(model, image):
    predictor = Predictor(model, device="cpu")
    run_out_above(predictor, 0)
    with pytest.raises(InputError, match="too little free memory for one tile"):
        predictor.predict(image, SPACING)


def test_volumes_that_do_not_fit_move_to_the_host(model, image, monkeypatch):
    def run_out(*_):
        raise torch.OutOfMemoryError

    expected = Predictor(model, device="cpu").predict(image, SPACING)
    monkeypatch.setattr(engine, "place_volumes", run_out)
    np.testing.assert_array_equal(Predictor(model, device="cpu").predict(image, SPACING), expected)


@pytest.mark.cuda
@pytest.mark.inductor
@pytest.mark.parametrize("network", ["unet", "scanext", "3dtu"])
def test_a_tile_takes_about_its_estimate(network):
    """Marked for the run without values, as it needs none and they would take long."""
    patch = (64, 128, 128)
    architecture = make_request(network).architecture(patch, (2, 1, 1))
    built = network_for({"architecture": architecture}, Task(1, 9)).cuda().eval()
    built.decoder.deep_supervision, tiles = False, torch.randn(4, 1, *patch, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with torch.inference_mode(), torch.autocast("cuda"):
        built(tiles).float().add_(built(tiles))
    estimate = len(tiles) * Tile(patch, architecture["arch_kwargs"]["features_per_stage"][0], 9).bytes
    assert 0.6 < (torch.cuda.max_memory_allocated() - before) / estimate < 1.1
