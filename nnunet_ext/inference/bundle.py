"""A model as one zip file that can be passed on: it names no case and no path."""

import io
import json
import zipfile
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from ..core.errors import InputError, some
from ..core.files import publish, read_json
from ..store.checkpoint_file import read_checkpoint
from ..store.model_folder import APPEARANCES, FINGERPRINT, STORAGE_ORDER, VALIDATED_STRUCTURES, ModelFolder
from ..store.settings import SETTINGS_KEY
from .model import Model, load_model
from .model_card import model_card
from .postprocessing import read_postprocessing
from .training_scans import find_order
from .trust.training_cases import training_appearances, validated_structures

POSTPROCESSING, CARD = "postprocessing.json", "MODEL_CARD.md"
# Both nnU-Net releases read this format, and it has checksums.
WEIGHTS = "checkpoint_final.pth"
MAX_UNPACKED_GB = 50
# Any other key may list cases and their paths.
DESCRIPTION_KEYS = (
    *("channel_names", "modality", "labels", "regions_class_order", "file_ending", "numTraining"),
    *("overwrite_image_reader_writer", "licence", "license", "citation", "reference"),
)


def _weights(path: Path) -> bytes:
    """With no more than nnU-Net's predictor reads."""
    state, content = read_checkpoint(path), io.BytesIO()
    kept = {key: state.get(key) for key in ("network_weights", "trainer_name", "inference_allowed_mirroring_axes")}
    torch.save({**kept, "init_args": {"configuration": state["init_args"]["configuration"]}}, content)
    return content.getvalue()


def _plans(folder: ModelFolder) -> dict[str, Any]:
    plans = read_json(folder.path / "plans.json")
    for configuration in plans["configurations"].values():
        if initial := configuration.get(SETTINGS_KEY, {}).get("initial_weights"):
            initial["path"] = ""
    plans.pop(SETTINGS_KEY, None)
    return plans


def _files(model: Model, checkpoint: str) -> Iterator[tuple[str, bytes]]:
    folder, described = model.folder, dict[str, Any]()
    described["plans.json"] = _plans(folder)
    described["dataset.json"] = {key: value for key, value in model.dataset_json.items() if key in DESCRIPTION_KEYS}
    if (folder.path / FINGERPRINT).exists():
        described[FINGERPRINT] = read_json(folder.path / FINGERPRINT)
    # A stock model shows it only through its validation files.
    if order := find_order(model):
        described[STORAGE_ORDER] = asdict(order)
    described[APPEARANCES] = training_appearances(model)
    described[VALIDATED_STRUCTURES] = {name: asdict(own) for name, own in validated_structures(model).items()}
    for name, content in described.items():
        yield name, json.dumps(content, indent=4).encode()
    for fold in model.networks:
        yield f"fold_{fold}/{WEIGHTS}", _weights(folder.get_checkpoint_path(fold, checkpoint))


def write_bundle(model: Model, checkpoint: str, postprocessing: Path | None, path: Path) -> None:
    """A cascade's first stage is included."""
    if path.exists():
        raise InputError(f"{path} exists; give another name.")
    extras = {CARD: model_card(model, is_postprocessed=bool(postprocessing), checkpoint=checkpoint).encode()}
    if postprocessing:
        extras[POSTPROCESSING] = json.dumps(read_postprocessing(postprocessing).as_stored()).encode()
    stages = [model]
    if first_stage := model.configuration.previous_stage_name:
        stages.append(load_model(model.folder.other_stage(first_stage).path, None, checkpoint))
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        with zipfile.ZipFile(partial, "w") as archive:
            for stage in stages:
                # nnU-Net finds a model by these names, whatever the dataset's folder is called now.
                home = f"{stage.plans.dataset_name}/{'__'.join(stage.folder.parts)}"
                for name, content in _files(stage, checkpoint):
                    archive.writestr(f"{home}/{name}", content)
                for name, content in extras.items() if stage is model else ():
                    archive.writestr(f"{home}/{name}", content)
        publish(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def unpack_bundle(path: Path, target: Path) -> Path:
    """The folder of its model. It takes nnU-Net's own exports too."""
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_GB * 2**30:
                raise InputError(f"{path} unpacks to more than the limit of {MAX_UNPACKED_GB} GB.")
            archive.extractall(target)
    except zipfile.BadZipFile as error:
        raise InputError(f"{path} is damaged, or is no zip file. Copy it again.") from error
    models = [ModelFolder(plans.parent) for plans in sorted(target.glob("*/*__*__*/plans.json"))]
    first_stages = [
        model.other_stage(stage)
        for model in models
        if (stage := model.plans()["configurations"].get(model.configuration, {}).get("previous_stage"))
    ]
    if len(models := [model for model in models if model not in first_stages]) != 1:
        raise InputError(
            f"{path} must hold one model, and has {some(model.name for model in models) or 'none'}. "
            "nnUNetv2_install_pretrained_model_from_zip unpacks any number."
        )
    return models[0].path
