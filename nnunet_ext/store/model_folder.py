"""A model's results folder, which nnU-Net names TRAINER__PLANS__CONFIGURATION."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..compat.checkpoint_names import find_checkpoint, list_checkpoints
from ..core.errors import InputError
from ..core.files import read_json, write_atomically, write_json
from ..scans.orientation import RAS, Turn
from . import folders
from .migration import SETTINGS_KEY, migrate_plans

REORIENTING_SUFFIX = "WithReorient"
FINGERPRINT, STORAGE_ORDER = "dataset_fingerprint.json", "storage_order.json"
APPEARANCES, VALIDATED_STRUCTURES = "training_appearances.json", "validated_structures.json"


def _turn_from_ras(plans: Mapping[str, Any]) -> Turn | None:
    """To the order that the network was trained in, if the saved plans are to have a reorienting reader."""
    for configuration in plans["configurations"].values():
        data = configuration.get(SETTINGS_KEY, {}).get("data")
        if data and data["reorienting_reader"]:
            return Turn.between(RAS, data["order"]["targets"][0])
    return None


def _with_reader(plans: Mapping[str, Any], reader: str, turn: Turn) -> dict[str, Any]:
    forward = [turn.axes[axis] for axis in plans["transpose_forward"]]
    transposes = {"transpose_forward": forward, "transpose_backward": np.argsort(forward).tolist()}
    return {**plans, "image_reader_writer": reader, **transposes}


@dataclass(frozen=True)
class ModelFolder:
    path: Path

    @staticmethod
    def of(dataset: str, trainer: str, plans: str, configuration: str) -> "ModelFolder":
        return ModelFolder(folders.root(folders.RESULTS) / dataset / f"{trainer}__{plans}__{configuration}")

    @staticmethod
    def trained_on(dataset: str) -> "list[ModelFolder]":
        models = map(ModelFolder, sorted((folders.root(folders.RESULTS) / dataset).glob("*__*__*")))
        return [model for model in models if model.checkpoints()]

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def dataset(self) -> str:
        return self.path.parent.name

    @property
    def parts(self) -> tuple[str, str, str]:
        if self.name.count("__") < 2:
            raise InputError(f"{self.path} must keep its name, TRAINER__PLANS__CONFIGURATION.")
        trainer, rest = self.name.split("__", 1)
        plans, configuration = rest.rsplit("__", 1)
        return trainer, plans, configuration

    @property
    def trainer(self) -> str:
        return self.parts[0]

    @property
    def plans_name(self) -> str:
        return self.parts[1]

    @property
    def configuration(self) -> str:
        return self.parts[2]

    def other_stage(self, configuration: str) -> "ModelFolder":
        """The folder of the same trainer and plans in another configuration."""
        return ModelFolder(self.path.with_name(f"{self.name.rpartition('__')[0]}__{configuration}"))

    def fold(self, fold: int | str) -> Path:
        return self.path / f"fold_{fold}"

    def get_checkpoint_path(self, fold: int | str, name: str) -> Path:
        """Return the fold's checkpoint `name` in whichever format it has."""
        path = self.fold(fold) / name
        return find_checkpoint(path) or path

    def predictions_for(self, next_stage: str) -> Path:
        return self.path / "predicted_next_stage" / next_stage

    def checkpoints(self) -> list[Path]:
        return [path for fold in sorted(self.path.glob("fold_*")) for path in list_checkpoints(fold)]

    def has_folds_of_the_split(self) -> bool:
        return any(path.parent.name != "fold_all" for path in self.checkpoints())

    def require_trained(self) -> None:
        if not (self.path / "plans.json").is_file():
            beside = ", ".join(sorted(path.parent.name for path in self.path.parent.glob("*__*__*/plans.json")))
            advice = f"beside it are {beside}" if beside else "name a TRAINER__PLANS__CONFIGURATION results folder"
            raise InputError(f"{self.path} is not a trained model; {advice}.")

    def dataset_json(self) -> dict[str, Any]:
        return read_json(self.path / "dataset.json")

    def plans(self) -> dict[str, Any]:
        """In the present format, and with the reader of the preprocessed data, which the file may name a twin of."""
        plans = migrate_plans(read_json(self.path / "plans.json"))
        if turn := _turn_from_ras(plans):
            return _with_reader(plans, plans["image_reader_writer"].removesuffix(REORIENTING_SUFFIX), turn.inverse)
        return plans

    def write_description(self, plans: Mapping[str, Any], dataset_json: Mapping[str, Any], preprocessed: Path) -> None:
        """Each file appears whole, since folds that start together read them while others write them."""
        write_json(self.path / "dataset.json", dataset_json)
        write_atomically(self.path / FINGERPRINT, (preprocessed / FINGERPRINT).read_bytes())
        # nnUNetv2_predict knows nothing of our settings, so the reader and the transpose must tell it the order.
        if turn := _turn_from_ras(plans):
            plans = _with_reader(plans, plans["image_reader_writer"] + REORIENTING_SUFFIX, turn)
        write_json(self.path / "plans.json", plans)
