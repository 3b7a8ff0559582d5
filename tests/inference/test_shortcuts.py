"""The ways to the whole ensemble's answer that are faster, each against the plain way."""

from copy import deepcopy

import numpy as np
import pytest
import torch

from nnunet_ext.core import device
from nnunet_ext.inference import Predictor, resident_folds, tile_graphs
from nnunet_ext.inference.channels_last import suit_to_cpu, use_channels_last
from nnunet_ext.inference.model import load_model
from nnunet_ext.planning.request import make_request
from nnunet_ext.store.networks import build_network
from support.models import read, write_model, write_scan

SPACING = (1.3, 0.7, 0.8)
MANY_CLASSES = {"labels": {"background": 0, **{f"class{value}": value for value in range(1, 40)}}}
OTHER_RESAMPLING = {
    "resampling_fn_probabilities": "resample_torch_fornnunet",
    "resampling_fn_probabilities_kwargs": {"is_seg": False, "force_separate_z": False},
}


@pytest.fixture
def image(tmp_path):
    return read(write_scan(tmp_path / "scan.nii.gz"))


@pytest.mark.parametrize("tiles", [1, 2])
def test_a_stock_network_in_channels_last_gives_the_same_logits(preprocessed, tmp_path, tiles):
    network, batch = load_model(write_model(preprocessed, tmp_path)).networks[0], torch.randn(tiles, 1, 8, 16, 16)
    expected = network(batch)
    suit_to_cpu(network, torch.float32)
    torch.testing.assert_close(network(batch), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("network", "changes"),
    [("unet", {}), ("unet", OTHER_RESAMPLING), ("resenc", {"folds": (0,)}), ("scanext", {}), ("3dtu", {})],
)
def test_a_head_after_the_mean_gives_the_mean_of_the_logits(
    preprocessed, tmp_path, image, monkeypatch, network, changes
):
    model = write_model(preprocessed, tmp_path, network, dataset=MANY_CLASSES, **{"folds": (0, 1), **changes})
    for path in model.glob("fold_*/*.pth"):
        checkpoint = torch.load(path, weights_only=False)
        for name, weight in checkpoint["network_weights"].items():
            if "seg_layers" in name and name.endswith("bias"):
                weight.normal_()
        torch.save(checkpoint, path)
    late = Predictor(model, device="cpu")
    monkeypatch.setattr(resident_folds, "take_heads", lambda networks: None)
    plain = Predictor(model, device="cpu")
    assert late.ensemble.windows[0].output_channels <= 16 < plain.ensemble.windows[0].output_channels
    expected = plain.predict_probabilities(image, SPACING)
    np.testing.assert_allclose(late.predict_probabilities(image, SPACING), expected, atol=1e-4)
    assert (late.predict(image, SPACING) == expected.argmax(0)).mean() > 0.999


@pytest.mark.skipif(not device.has_fast_bf16(device.CPU), reason="needs a processor with bf16")
@pytest.mark.parametrize("network", ["unet", "scanext", "3dtu"])
def test_an_ensemble_runs_in_bf16_and_gives_fp32s_answer(preprocessed, tmp_path, image, monkeypatch, network):
    monkeypatch.setattr(device, "BF16_FROM_VOXELS", 1)
    model = write_model(preprocessed, tmp_path, network, folds=(0, 1))
    half, full = (Predictor(model, device="cpu", fp32=fp32) for fp32 in (False, True))
    lone = Predictor(model, [0], device="cpu", mirroring=False)
    dtypes = [predictor.ensemble.windows[0].folds.dtype for predictor in (half, full, lone)]
    assert dtypes == [torch.bfloat16, torch.float32, torch.float32]
    difference = np.abs(half.predict_probabilities(image, SPACING) - full.predict_probabilities(image, SPACING))
    assert 0 < difference.mean() < 0.003


@pytest.mark.cuda
@pytest.mark.parametrize("fast", [False, True])
def test_tiles_replayed_as_graphs_give_what_ordinary_passes_give(preprocessed, tmp_path, image, monkeypatch, fast):
    monkeypatch.setattr("nnunet_ext.inference.placement.CUDA_BATCH_VOXELS", 4 * 8 * 16 * 16)
    model, scan = write_model(preprocessed, tmp_path, folds=(0, 1)), (image[:7, :24, :24], SPACING)
    expected = Predictor(model, device="cuda", fast=fast).predict_probabilities(*scan)
    monkeypatch.setattr(tile_graphs, "PASSES_BEFORE_GRAPH", 1)
    monkeypatch.setattr(tile_graphs, "SHORT_SECONDS", 60)
    predictor = Predictor(model, device="cuda", fast=fast)
    np.testing.assert_allclose(predictor.predict_probabilities(*scan), expected, atol=2e-3)
    assert len(predictor.ensemble.windows[0].folds.graphs) == 2


@pytest.mark.cuda
def test_graphs_are_captured_on_the_predictors_device(preprocessed, tmp_path, image, monkeypatch):
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    capture_devices = set()
    begin_capture = torch.cuda.CUDAGraph.capture_begin

    def record_device(*arguments, **options):
        capture_devices.add(torch.cuda.current_stream().device)
        begin_capture(*arguments, **options)

    monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_begin", record_device)
    monkeypatch.setattr(tile_graphs, "PASSES_BEFORE_GRAPH", 0)
    Predictor(write_model(preprocessed, tmp_path), device=device, mirroring=False).predict(image[:7, :16, :16], SPACING)
    assert (capture_devices, torch.cuda.current_device()) == ({device}, 0)


@pytest.mark.parametrize("network", ["unet", "resenc"])
def test_channels_last_keeps_a_networks_weights_outputs_and_gradients(network):
    architecture = make_request(network, "tiny").architecture([8, 16, 16], [1, 1, 1])
    reference = build_network(architecture, 1, 3, deep_supervision=False).double()
    converted = deepcopy(reference)
    use_channels_last(converted)
    torch.testing.assert_close(converted.state_dict(), reference.state_dict(), rtol=0, atol=0)
    batch = torch.randn(2, 1, 8, 16, 16, dtype=torch.float64)
    kernels = [weight for weight in converted.parameters() if weight.ndim == 5]
    assert all(kernel.is_contiguous(memory_format=torch.channels_last_3d) for kernel in kernels)
    results = []
    for candidate in (converted, reference):
        logits = candidate(batch)
        logits.square().mean().backward()
        results.append((logits, [weight.grad for weight in candidate.parameters() if weight.grad is not None]))
    torch.testing.assert_close(*results)
