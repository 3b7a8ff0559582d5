"""Writes a model's networks as ONNX, with a description of everything that must happen around them."""

import logging
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from ..core.errors import InputError
from ..core.files import publish, write_json
from ..network_architectures.routing import plain_routes
from .model import Model
from .training_scans import TrainingScans

DESCRIPTION = "preprocessing.json"
# Of the largest logit.
TOLERANCE = 1e-3


def describe(model: Model) -> dict[str, Any]:
    configuration, plans = model.configuration, model.plans
    channels = zip(configuration.normalization_schemes, configuration.use_mask_for_norm, strict=True)
    resampling = {key: value for key, value in configuration.configuration.items() if key.startswith("resampling_fn")}
    return {
        "networks": [f"fold_{fold}.onnx" for fold in model.networks],
        "input": {"name": "image", "shape": [1, model.input_channels, *configuration.patch_size]},
        "output": {"name": "logits", "shape": [1, model.labels.num_segmentation_heads, *configuration.patch_size]},
        "channel_names": model.dataset_json.get("channel_names"),
        "previous_stage": configuration.previous_stage_name,
        "image_reader": plans.plans["image_reader_writer"],
        "storage_order": asdict(order) if (order := TrainingScans.of(model, reorient=True).order) else None,
        "transpose_forward": plans.transpose_forward,
        "crop_to_nonzero": True,
        "normalization": [
            {
                "scheme": scheme,
                "within_nonzero_mask": masked,
                **plans.foreground_intensity_properties_per_channel[str(c)],
            }
            for c, (scheme, masked) in enumerate(channels)
        ],
        "spacing": configuration.spacing,
        **resampling,
        "sliding_window": {"step_size": 0.5, "gaussian_sigma_scale": 1 / 8, "mirror_axes": model.mirror_axes},
        "activation": "sigmoid" if model.labels.has_regions else "softmax",
        "labels": model.dataset_json["labels"],
        "regions_class_order": model.dataset_json.get("regions_class_order"),
    }


@torch.no_grad()
def _export_network(network: nn.Module, shape: list[int], path: Path) -> float:
    import onnxruntime

    traced, unseen = torch.randn(2, *shape, generator=torch.Generator().manual_seed(0))
    partial = path.with_name(f".{path.name}.partial")
    try:
        with plain_routes():
            program = torch.onnx.export(
                network, (traced,), input_names=["image"], output_names=["logits"], verbose=False
            )
        assert program is not None
        program.save(partial, external_data=False)
        session = onnxruntime.InferenceSession(partial, providers=["CPUExecutionProvider"])
        expected, (found,) = network(unseen).numpy(), session.run(None, {"image": unseen.numpy()})
        error = float(np.abs(found - expected).max() / np.abs(expected).max())
        if not error <= TOLERANCE:
            raise InputError(
                f"{path.name} was not written: in onnxruntime it is off by {error:.2g} of the largest logit."
            )
        publish(partial, path)
    finally:
        partial.unlink(missing_ok=True)
    return error


def export_model(model: Model, folder: Path) -> dict[Path, float]:
    """Each file that was written, with how far onnxruntime's logits are from torch's."""
    if not all(map(find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise InputError("Export needs three more packages: pip install onnx onnxscript onnxruntime")
    if any(folder.glob("fold_*.onnx")) and (folder / DESCRIPTION).exists():
        raise InputError(f"{folder} holds an export already; give -o another folder.")
    # The exporter warns of every optional package that it could have supported.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    description = describe(model)
    folder.mkdir(parents=True, exist_ok=True)
    errors = {
        folder / name: _export_network(network, description["input"]["shape"], folder / name)
        for name, network in zip(description["networks"], model.networks.values(), strict=True)
    }
    write_json(folder / DESCRIPTION, description)
    return errors
