"""Settles the plans that a trainer runs with, so that a trained model never depends on later defaults."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from ..core.errors import InputError
from ..core.locks import exclusive
from ..objectives import OBJECTIVES, Objective
from ..scans.meanings import moved_name
from ..store.migration import migrate_configuration
from ..store.model_folder import ModelFolder
from ..store.plans import differences, resolve
from ..store.preprocessed import PreprocessedData
from ..store.settings import SETTINGS_KEY, Settings, read_settings
from .networks import Family, family_of
from .recipe import CHOSEN_BY_RECIPE, RecipeRule
from .shared_data import preprocessing_of, require_matching_data
from .survey import survey
from .thinness import is_thin, thinnest_chord

CHOSEN_BY_TIME = {
    "architecture",
    "patch_size",
    "batch_size",
    "batch_dice",
    "patch_growth",
    "epochs",
    "iterations_per_epoch",
    "val_iterations_per_epoch",
}
# How long a fold waits for another one that is timing the machine.
TIMING_PATIENCE = 1800
# Takes a configuration with a time budget, and returns it with its sizes and steps.
FitTime = Callable[[PreprocessedData], dict[str, Any]]


def architecture_for(
    family: Family | None, configuration: Mapping[str, Any], has_thin_labels: bool = False
) -> dict[str, Any]:
    """The plans' architecture if it is the trainer's network, or else that network sized to the plans' patch."""
    named = family_of(configuration)
    if family is None or named is family:
        return migrate_configuration(configuration)["architecture"]
    # nnU-Net's own plans name a U-Net too, but only one that was asked for has a preset.
    if named and (named.volumetric or "preset" in configuration.get(SETTINGS_KEY, {})):
        raise InputError(
            f"These plans were made for {named.title}, not {family.title}: train them with -tr {named.trainer}, "
            f"or make others with `nnunet-ext plan --network {family.key}`."
        )
    options = family.options(**(family.for_thin_labels if has_thin_labels else {}))
    return family.architecture(options, configuration["patch_size"], configuration["spacing"])


def _require_configuration(plans: Mapping[str, Any], name: str, family: Family | None) -> None:
    known = list(plans["configurations"])
    volumetric = [other for other in known if len(resolve(plans, other)["patch_size"]) == 3]
    if family and (name == "2d" or name in known) and name not in volumetric:
        advice = f"use {', '.join(volumetric)}" if volumetric else "this dataset has no 3D configuration"
        raise InputError(
            f"{family.title} is volumetric and cannot train {name}: {advice}. For 2D, use -tr nnUNetTrainerExt."
        )
    if name not in known:
        raise InputError(f"The plans {plans['plans_name']} have no configuration {name}; they have {', '.join(known)}.")
    if None in (spacing := resolve(plans, name)["spacing"]):
        raise InputError(
            f"{name} of {plans['plans_name']} has spacing {spacing}. The trainers of nnunet-ext size the network and "
            "its augmentation by the spacing, so they need a number for each axis."
        )


def _left_open(settings: Settings) -> set[str]:
    """The keys, of a configuration and of its training, whose values the first fold chooses."""
    keys = {key for key in CHOSEN_BY_RECIPE if getattr(settings.training, key) in ("auto", "all")}
    return keys | (CHOSEN_BY_TIME - set(settings.time_budget.fixed) if settings.time_budget else set())


def require_same_plans(saved: Mapping[str, Any], plans: Mapping[str, Any], name: str, family: Family | None) -> None:
    """Compares all that the plans state. What the first fold derived from defaults is not theirs to change."""
    old, new = resolve(saved, name), resolve(plans, name)
    if family and family_of(new) is not family:
        new["architecture"] = old["architecture"]
    written, settings = new.get(SETTINGS_KEY, {}), read_settings(new)
    stated, left_open = settings.model_dump(mode="json"), _left_open(settings)
    frozen = old.setdefault(SETTINGS_KEY, {})
    new |= {key: old[key] for key in left_open if key in old}
    new[SETTINGS_KEY] = {**frozen, "initial_weights": stated["initial_weights"], "time_budget": stated["time_budget"]}
    for section in ("training", *(objective.key for objective in OBJECTIVES)):
        if keys := (written.get(section) or {}).keys() - left_open:
            new[SETTINGS_KEY][section] = {**(frozen.get(section) or {}), **{key: stated[section][key] for key in keys}}
    if settings.time_budget and frozen.get("time_budget"):
        # The architecture is left open, so what it follows from must be the same.
        new[SETTINGS_KEY] |= {key: stated[key] for key in ("preset", "network_options")}
        new[SETTINGS_KEY]["time_budget"]["fitted_on"] = frozen["time_budget"]["fitted_on"]
    changed = differences({**old, **preprocessing_of(saved, old)}, {**new, **preprocessing_of(plans, new)})
    if changed:
        raise InputError(
            f"The plans {plans['plans_name']} changed after folds were trained with them ({'; '.join(changed)}): "
            "restore them, or give the new plans another name."
        )


def require_same_labels(current: Mapping[str, Any], model: ModelFolder) -> None:
    """All folds share one dataset.json, from which prediction takes the meaning of their outputs."""
    saved = model.dataset_json()
    old, new = ((list(d["labels"].values()), d.get("regions_class_order")) for d in (saved, current))
    if old != new:
        raise InputError(
            f"The labels in dataset.json changed after folds of {model.name} were trained ({old[0]} -> "
            f"{new[0]}): restore them, or train under plans of another name."
        )
    if moved := moved_name(saved, current):
        raise InputError(
            f"dataset.json changed after folds of {model.name} were trained ({moved}): restore it, or train "
            "under plans of another name."
        )


def require_same_data(digest: str | None, data: PreprocessedData, model: ModelFolder) -> None:
    """`digest` is that of the data which the earlier folds had, if it was recorded."""
    if digest and not data.has_digest(digest):
        raise InputError(
            f"The cases or labels of {data.dataset} changed after folds of {model.name} were trained, and folds of "
            "different data must not be mixed. Move that model away, or train under plans of another name."
        )


def _resolved_settings(data: PreprocessedData, dataset_json: Mapping[str, Any], objective: type[Objective]) -> Settings:
    settings, dimensions = read_settings(data.configuration), len(data.configuration["patch_size"])
    found, axes = survey(data, dataset_json["labels"], settings.training.reorient), settings.training.mirror_axes
    if not isinstance(axes, str) and any(axis >= dimensions for axis in axes):
        raise InputError(f"mirror_axes={axes} is not allowed; {data.name} has axes 0 to {dimensions - 1}.")
    if unknown := (settings.model_extra or {}).keys() - {each.key for each in (*OBJECTIVES, objective)}:
        raise InputError(f"The plans' {SETTINGS_KEY}.{min(unknown)} is no group of settings.")
    of_objective = (
        {objective.key: objective(data.configuration).settings.model_dump(mode="json")} if objective.key else {}
    )
    return settings.model_copy(update={"data": found, **of_objective})


def _with_recipe(plans: dict[str, Any], name: str) -> dict[str, Any]:
    data = PreprocessedData(plans, name)
    settings = RecipeRule.of(data, data.configuration).completed(read_settings(data.configuration))
    configuration = {**plans["configurations"][name], SETTINGS_KEY: settings.model_dump(mode="json")}
    return {**plans, "configurations": {**plans["configurations"], name: configuration}}


def _timed_by_another_fold(plans: Mapping[str, Any], model: ModelFolder, device_type: str) -> dict[str, Any] | None:
    """Folds that start together must agree before any of them has a checkpoint."""
    if not (model.path / "plans.json").exists():
        return None
    saved, name = model.plans(), model.configuration
    with suppress(InputError):
        require_same_plans(saved, plans, name, None)
        found, wanted = (read_settings(resolve(each, name)) for each in (saved, plans))
        if found.time_budget and found.time_budget.fitted_on == device_type and found.data == wanted.data:
            return saved
    return None


def settle_plans(
    plans: Mapping[str, Any],
    dataset_json: Mapping[str, Any],
    family: Family | None,
    objective: type[Objective],
    model: ModelFolder,
    device_type: str,
    fit_time: FitTime,
) -> dict[str, Any]:
    """The plans with every value of the model's configuration spelled out: those of earlier folds, if it has any."""
    settled = json.loads(json.dumps({key: value for key, value in plans.items() if key != "continue_training"}))
    name = model.configuration
    _require_configuration(settled, name, family)
    data = PreprocessedData(settled, name)
    architecture = architecture_for(family, data.configuration)
    require_matching_data(settled, data.configuration)
    if model.checkpoints():
        saved = model.plans()
        require_same_plans(saved, settled, name, family)
        require_same_labels(dataset_json, model)
        recorded = read_settings(resolve(saved, name)).data
        require_same_data(recorded.digest if recorded else None, data, model)
        return saved
    if family and family.for_thin_labels and family_of(data.configuration) is not family:
        has_thin_labels = is_thin(thinnest_chord(settled, dataset_json), data.configuration["spacing"])
        architecture = architecture_for(family, data.configuration, has_thin_labels)
    settings = _resolved_settings(data, dataset_json, objective)
    settled["configurations"][name] |= {"architecture": architecture, SETTINGS_KEY: settings.model_dump(mode="json")}
    if not settings.time_budget or settings.time_budget.fitted_on:
        return _with_recipe(settled, name)
    model.path.mkdir(parents=True, exist_ok=True)
    with exclusive(model.path, "timing", TIMING_PATIENCE):
        if timed := _timed_by_another_fold(settled, model, device_type):
            return timed
        settled["configurations"][name] = fit_time(PreprocessedData(settled, name))
        settled = _with_recipe(settled, name)
        model.write_description(settled, dataset_json, data.folder.parent)
    return settled
