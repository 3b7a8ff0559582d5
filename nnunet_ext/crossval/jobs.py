"""The folds that a cross-validation needs, in an order in which they can be trained."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from typing import Any

from ..core.errors import InputError
from ..core.files import read_json
from ..data.default_split import ensure_split
from ..planning.frozen_plans import architecture_for
from ..planning.networks import FAMILIES, Family, family_of
from ..planning.trainer_lookup import PLAIN_TRAINERS, STOCK_TRAINER, find_trainer
from ..store import folders
from ..store.fold_folder import finished_validation
from ..store.model_folder import ModelFolder
from ..store.preprocessed import PreprocessedData
from ..store.settings import read_settings
from ..store.split_file import held_out_cases, require_fold
from ..store.staleness import require_fresh
from .inputs import ModelInputs

STOCK_PLANS = "nnUNetPlans"
# The names of a trainer and of its plans.
Pair = tuple[str, str]


@dataclass(frozen=True)
class Job:
    dataset: str
    trainer: str
    plans: str
    configuration: str
    fold: str
    # For nnUNetv2_train.
    flags: tuple[str, ...]
    # A cascade's first stage, which must have predicted every case.
    after: tuple["Job", ...] = ()

    @property
    def model(self) -> ModelFolder:
        return ModelFolder.of(self.dataset, self.trainer, self.plans, self.configuration)

    @property
    def folder(self) -> Path:
        return self.model.fold(self.fold)

    @property
    def log(self) -> Path:
        return self.folder / "crossval.log"

    @property
    def command(self) -> list[str]:
        return [sys.executable, "-u", "-m", "nnunet_ext.crossval.train_fold", str(self.folder), *self.flags]

    def summary(self) -> dict[str, Any] | None:
        lacks_probabilities = "--npz" in self.flags and not any(self.folder.glob("validation/*.npz"))
        return None if lacks_probabilities else finished_validation(self.folder)


def _stages(dataset: str, plans: str, configuration: str) -> list[PreprocessedData]:
    """The configuration's data, after that of any earlier stage."""
    if not (path := folders.root(folders.PREPROCESSED) / dataset / f"{plans}.json").exists():
        raise InputError(f"{path} does not exist; run nnUNetv2_plan_and_preprocess, or `nnunet-ext plan`, first.")
    content = read_json(path)
    if configuration not in content["configurations"]:
        raise InputError(f"{plans} has no configuration {configuration}; use {', '.join(content['configurations'])}.")
    stages = [PreprocessedData(content, configuration)]
    while (earlier := stages[0].configuration.get("previous_stage")) and all(s.name != earlier for s in stages):
        stages.insert(0, PreprocessedData(content, earlier))
    for stage in stages:
        if not stage.names:
            raise InputError(f"{stage.name} is not preprocessed; run nnUNetv2_preprocess for it first.")
    return stages


def identify(trainer: str) -> tuple[bool, Family | None]:
    """Whether it is one of our trainers, and the network that it insists on."""
    if trainer in PLAIN_TRAINERS:
        own = (family for family in FAMILIES.values() if trainer in family.trainers)
        return trainer != STOCK_TRAINER, next((family for family in own if family.volumetric), None)
    trainer_class = find_trainer(trainer)
    return hasattr(trainer_class, "family"), getattr(trainer_class, "family", None)


def _why_unsuited(trainer: str, data: PreprocessedData) -> str | None:
    """A stock trainer builds whatever network the plans name, and ignores all our settings."""
    named, plans = family_of(data.configuration), data.plans["plans_name"]
    is_ours, family = identify(trainer)
    if is_ours:
        try:
            architecture_for(family, data.configuration)
        except InputError as error:
            return str(error)
    elif named and named.volumetric:
        return (
            f"{plans} describe {named.title}, which {trainer} would train under its own name; use -tr {named.trainer}."
        )
    elif read_settings(data.configuration).initial_weights:
        return f"{plans} are for fine-tuning, which {trainer} would ignore; use -tr nnUNetTrainerExt."
    elif read_settings(data.configuration).time_budget:
        return f"{plans} have a time budget, which {trainer} would ignore; use -tr nnUNetTrainerExt."
    return None


def pair_with_plans(dataset: str, trainers: Sequence[str], plans: Sequence[str], configuration: str) -> list[Pair]:
    """Each trainer with its own plans. If one name is given for all, those that it does not suit get nnU-Net's."""
    if len(plans) not in (1, len(trainers)):
        raise InputError(f"-p has {len(plans)} names for {len(trainers)} trainers; give one, or one for each.")
    pairs = list(dict.fromkeys(zip(trainers, cycle(plans))))
    # A mistyped trainer would otherwise come to light when its turn comes, days later.
    causes = {pair: _why_unsuited(pair[0], _stages(dataset, pair[1], configuration)[-1]) for pair in pairs}
    unsuited = [pair for pair in pairs if causes[pair]]
    if unsuited and (len(plans) > 1 or unsuited == pairs):
        raise InputError(str(causes[unsuited[0]]))
    for trainer, _ in unsuited:
        print(f"{trainer} gets {STOCK_PLANS}, since {plans[0]} were made for another trainer.")
    return [(trainer, STOCK_PLANS if (trainer, name) in unsuited else name) for trainer, name in pairs]


def plan_jobs(
    dataset: str, pairs: Sequence[Pair], configuration: str, folds: Sequence[str], flags: Sequence[str]
) -> list[Job]:
    """No `folds` means all of the split."""
    stages = {plans: _stages(dataset, plans, configuration) for _, plans in pairs}
    for data in {data.folder: data for each in stages.values() for data in each}.values():
        require_fresh(data)
        split = ensure_split(data, print)
    for fold in folds:
        require_fold(dataset, int(fold) if fold.isdecimal() else fold)
    every_fold = [str(fold) for fold in range(len(split))]
    wanted = list(dict.fromkeys(str(int(fold)) if fold.isdecimal() else fold for fold in folds)) or every_fold
    jobs: list[Job] = []
    for trainer, plans in pairs:
        if "all" in wanted and held_out_cases(dataset) and not identify(trainer)[0]:
            raise InputError(f"Fold all of {trainer} would train on the split's test cases; move them out of imagesTr.")
        before: tuple[Job, ...] = ()
        for stage in (data.name for data in stages[plans]):
            stage_folds = wanted if stage == configuration or wanted == ["all"] else every_fold
            before = tuple(Job(dataset, trainer, plans, stage, fold, tuple(flags), before) for fold in stage_folds)
            jobs += before
    for model in dict.fromkeys(job.model for job in jobs):
        ModelInputs(model).require_unchanged()
    return jobs
