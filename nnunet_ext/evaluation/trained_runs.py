"""The cross-validation that a results folder holds, and what it cost."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from nnunetv2.utilities.label_handling.label_handling import determine_num_input_channels
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from ..objectives.objective import Task
from ..planning.cost import GIB, trace_cost
from ..planning.networks import family_of
from ..planning.trainer_lookup import PLAIN_TRAINERS, STOCK_TRAINER
from ..store.checkpoint_file import read_checkpoint
from ..store.fold_folder import FINAL, finished_validation, validated_files
from ..store.model_folder import ModelFolder
from ..store.plans import resolve
from ..store.provenance import record_in
from ..store.settings import SETTINGS_KEY, read_settings

STOCK_STEPS_PER_EPOCH = 250


@dataclass(frozen=True)
class FoldRun:
    # By case.
    predictions: Mapping[str, Path]
    # Only our trainers record these.
    training_cases: frozenset[str] | None
    # At the end of each epoch.
    hours: np.ndarray
    pseudo_dice: np.ndarray


class Setup(NamedTuple):
    network: str
    plans: str
    # None for a stock trainer's subclass, which may have changed the length of an epoch.
    steps: int | None
    patch: str


@dataclass(frozen=True)
class TrainedRun:
    folder: ModelFolder
    setup: Setup
    labels: Mapping[str, Any]
    folds: Mapping[str, FoldRun]
    # These and the hours include a cascade's first stage, without which it can neither train nor predict.
    parameters: int
    hours_per_fold: float

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def predictions(self) -> dict[str, Path]:
        return {case: path for fold in self.folds.values() for case, path in fold.predictions.items()}

    def shares_split_with(self, other: "TrainedRun") -> bool:
        """They have a fold in common, those in common hold the same cases, and no case is in two different folds."""
        common = self.folds.keys() & other.folds.keys()
        for mine, theirs in ((self.folds[fold], other.folds[fold]) for fold in common):
            known = {mine.training_cases, theirs.training_cases} - {None}
            if mine.predictions.keys() != theirs.predictions.keys() or len(known) > 1:
                return False
        in_common = {case for fold in common for case in self.folds[fold].predictions}
        return bool(common) and self.predictions.keys() & other.predictions.keys() == in_common

    def splits_a_patient(self, patient_of: Mapping[str, str]) -> bool:
        places = {(patient_of.get(case, case), name) for name, fold in self.folds.items() for case in fold.predictions}
        return len(places) > len({patient for patient, _ in places})

    def memory_gib(self) -> float | None:
        """The planner's estimate for training on a GPU, since stock trainers record none."""
        trainer, name = self.folder.trainer, self.folder.configuration
        plans, dataset_json = PlansManager(self.folder.plans()), self.folder.dataset_json()
        configuration, labels = plans.get_configuration(name).configuration, plans.get_label_manager(dataset_json)
        if trainer not in PLAIN_TRAINERS and not trainer.startswith(f"{STOCK_TRAINER}_"):
            return None
        if trainer.startswith(f"{STOCK_TRAINER}_") or trainer == STOCK_TRAINER:
            configuration = {**configuration, SETTINGS_KEY: {"training": {"optimizer": "sgd"}}}
        channels = determine_num_input_channels(plans, name, dataset_json)
        return (
            trace_cost(configuration, Task(channels, labels.num_segmentation_heads, labels.has_regions)).gpu_bytes()
            / GIB
        )


def _setup(folder: ModelFolder, checkpoint: Mapping[str, Any]) -> Setup:
    # The checkpoint's plans have the settings that were in effect.
    configuration = resolve(checkpoint["init_args"].get("plans") or folder.plans(), folder.configuration)
    family, epochs = family_of(configuration), len(checkpoint["logging"]["epoch_end_timestamps"])
    network = family.title if family else configuration["architecture"]["network_class_name"].rpartition(".")[2]
    steps = None
    if record_in(checkpoint):
        steps = epochs * read_settings(configuration).training.iterations_per_epoch
    elif re.fullmatch(rf"{STOCK_TRAINER}(_\d+epochs?)?", folder.trainer):
        steps = epochs * STOCK_STEPS_PER_EPOCH
    return Setup(network, folder.plans_name, steps, "×".join(map(str, configuration["patch_size"])))


def read_run(folder: ModelFolder) -> TrainedRun | None:
    """None if no fold is validated. The fold `all` does not count: it is validated on its training cases."""
    folds, parameters = {}, 0
    for fold_folder in sorted(folder.path.glob("fold_[0-9]*")):
        if not (fold_folder.name.removeprefix("fold_").isdecimal() and (summary := finished_validation(fold_folder))):
            continue
        ending = folder.dataset_json()["file_ending"]
        checkpoint = read_checkpoint(folder.get_checkpoint_path(fold_folder.name.removeprefix("fold_"), FINAL))
        log, split = checkpoint["logging"], record_in(checkpoint).get("split")
        folds[fold_folder.name] = FoldRun(
            {name.removesuffix(ending): fold_folder / "validation" / name for name in validated_files(summary)},
            frozenset(split["train"]) if split else None,
            np.cumsum(np.subtract(log["epoch_end_timestamps"], log["epoch_start_timestamps"])) / 3600,
            np.array(log["mean_fg_dice"]),
        )
        # Stock networks list each weight under several names.
        parameters = sum(
            {weight.data_ptr(): weight.numel() for weight in checkpoint["network_weights"].values()}.values()
        )
    if not folds:
        return None
    hours = float(np.mean([fold.hours[-1] for fold in folds.values()]))
    previous = resolve(folder.plans(), folder.configuration).get("previous_stage")
    if previous and (first_stage := read_run(folder.other_stage(previous))):
        parameters, hours = parameters + first_stage.parameters, hours + first_stage.hours_per_fold
    return TrainedRun(folder, _setup(folder, checkpoint), folder.dataset_json()["labels"], folds, parameters, hours)
