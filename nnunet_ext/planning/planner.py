"""Writes a plans file: nnU-Net's plans, with patch, batch and network fitted to a request and a GPU."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import inf
from pathlib import Path
from typing import Any

from nnunetv2.utilities.label_handling.label_handling import determine_num_input_channels
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from ..core.device import total_bytes
from ..core.errors import InputError
from ..core.files import read_json, write_json
from ..objectives.objective import Task
from ..store import folders
from ..store.migration import get_changed_defaults, migrate_plans
from ..store.model_folder import ModelFolder
from ..store.plans import PLANNER_NAME, differences, resolve
from ..store.settings import SETTINGS_KEY
from ..store.staleness import raw_cases
from .cost import GIB
from .fitting import Budget, Fit, Fitter
from .request import Request, TrainedModel
from .shared_data import find_data, preprocess
from .stock_plans import stock_plans
from .thinness import is_thin, thinnest_chord

FULLRES, LOWRES, CASCADE = CONFIGURATIONS = ("3d_fullres", "3d_lowres", "3d_cascade_fullres")
ASSUMED_GIB, MAX_GIB = 8, 1024
RESERVED_NAME = r"(?i)nnUNet(ResEnc\w*)?Plans|dataset(_fingerprint)?|splits_(final|record)"


@dataclass(frozen=True)
class Plan:
    path: Path
    fits: dict[str, Fit]
    budget: Budget


def memory_budget(gpu_memory: float | None) -> Budget:
    if gpu_memory is not None:
        if not 0 < gpu_memory <= MAX_GIB:
            raise InputError(f"--gpu-memory {gpu_memory:g} is not allowed; give gigabytes above 0, up to {MAX_GIB}.")
        return Budget(gpu_memory)
    if present := total_bytes():
        return Budget(present / GIB)
    return Budget(ASSUMED_GIB, assumed=True)


def default_name(request: Request) -> str:
    preset, time = request.settings.preset, request.settings.time_budget
    name = f"{request.family.title}Plans" + ("" if preset == "base" else f"_{preset}")
    return name + (f"_{time.minutes:g}min" if time else "")


def _plans_path(dataset: str, name: str) -> Path:
    # nnU-Net joins the name into folder names with two underscores, and splits those again.
    if not re.fullmatch(r"[A-Za-z0-9]+([_.-][A-Za-z0-9]+)*", name) or len(name) > 100:
        raise InputError(
            f"--name {name!r} is not allowed; use up to 100 letters and digits, joined by single _ . or -."
        )
    path = folders.root(folders.PREPROCESSED) / dataset / f"{name}.json"
    foreign = path.exists() and f'"{PLANNER_NAME}"' not in path.read_text(encoding="utf-8")
    if foreign or re.fullmatch(RESERVED_NAME, name):
        raise InputError(f"{path.name} belongs to nnU-Net or to you, not to this planner; choose another --name.")
    return path


def _choose_configurations(stock: Mapping[str, Any], wanted: Sequence[str], like: TrainedModel | None) -> list[str]:
    available = [name for name in CONFIGURATIONS if name in stock["configurations"]]
    if not available:
        raise InputError(
            f"{stock['dataset_name']} is two-dimensional; train its nnUNetPlans with -tr nnUNetTrainerExt."
        )
    if unknown := [name for name in wanted if name not in available]:
        raise InputError(f"-c {unknown[0]} cannot be planned for this dataset; use {', '.join(available)}.")
    if like and not wanted:
        wanted = [like.configuration_name if like.configuration_name in available else FULLRES]
    return [name for name in available if not wanted or name in wanted or (name == LOWRES and CASCADE in wanted)]


def task_of(plans: Mapping[str, Any], name: str, dataset_json: Mapping[str, Any]) -> Task:
    manager = PlansManager(dict(plans))
    labels = manager.get_label_manager(dataset_json)
    channels = determine_num_input_channels(manager, name, dataset_json)
    return Task(channels, labels.num_segmentation_heads, labels.has_regions, labels.ignore_label)


def _base_configuration(stock: Mapping[str, Any], name: str, chosen: Sequence[str], request: Request) -> dict[str, Any]:
    base = resolve(stock, name)
    base.pop("inherits_from", None)
    if CASCADE not in chosen:
        base.pop("next_stage", None)
    if request.layout.normalization == "zscore":
        base["normalization_schemes"] = ["ZScoreNormalization"] * len(base["normalization_schemes"])
        base["use_mask_for_norm"] = [False] * len(base["use_mask_for_norm"])
    return base


def _is_trained_with(path: Path, plans: Mapping[str, Any], request: Request) -> bool:
    """Whether the file holds these plans already, and has results. Raises if it has results and holds others."""
    models = [model for model in ModelFolder.trained_on(plans["dataset_name"]) if model.plans_name == path.stem]
    if not (models and path.exists()):
        return False
    stored = read_json(path)
    old, new = migrate_plans(stored), json.loads(json.dumps(plans))
    # Plans of an earlier format keep the defaults that they were made with.
    inherited = get_changed_defaults(stored) - request.given
    # The architecture shows whatever follows from the network's options.
    for configuration in (*old["configurations"].values(), *new["configurations"].values()):
        configuration.get(SETTINGS_KEY, {}).pop("network_options", None)
    if changed := [each for each in differences(old, new) if each.split()[0] not in inherited]:
        raise InputError(
            f"The plans {path.stem} have results in {models[0].name} and would change ({changed[0][:80]}); "
            "choose another --name."
        )
    return True


def _suited(request: Request, has_thin_labels: bool, gpu_memory: float | None) -> Request:
    if time := request.settings.time_budget:
        facts = {
            "gpu_memory": gpu_memory,
            "thin_labels": has_thin_labels,
            "patch_multiple": tuple(request.patch_multiple()),
        }
        request = replace(
            request, settings=request.settings.model_copy(update={"time_budget": time.model_copy(update=facts)})
        )
    return request.for_thin_labels() if has_thin_labels else request


def plan(
    dataset: str, request: Request, gpu_memory: float | None, name: str | None = None, wanted: Sequence[str] = ()
) -> Plan:
    """Plans the `wanted` configurations, or all 3D ones, and runs the fingerprint and preprocessing if missing."""
    budget = memory_budget(gpu_memory)
    path = _plans_path(dataset, default_name(request) if name is None else name)
    stock = stock_plans(dataset, request.settings.training.reorient)
    dataset_json = read_json(path.with_name("dataset.json"))
    chosen, cases = (
        _choose_configurations(stock, wanted, request.like),
        len(raw_cases(dataset)) or dataset_json["numTraining"],
    )
    chord = thinnest_chord(stock, dataset_json) if request.family.for_thin_labels else inf
    fits = {}
    for configuration_name in chosen:
        base = _base_configuration(stock, configuration_name, chosen, request)
        suited = _suited(request, is_thin(chord, base["spacing"]), gpu_memory)
        task = task_of(stock, configuration_name, dataset_json)
        fits[configuration_name] = Fitter(suited, base, task, cases, budget).fit()
    configurations = {name: fit.configuration for name, fit in fits.items()}
    plans = {
        **stock,
        "plans_name": path.stem,
        "experiment_planner_used": PLANNER_NAME,
        "configurations": configurations,
    }
    for configuration in configurations.values():
        configuration["data_identifier"] = find_data(plans, configuration, cases)
    is_kept = _is_trained_with(path, plans, request)
    for configuration_name, configuration in configurations.items():
        if not (path.parent / configuration["data_identifier"]).is_dir():
            preprocess(plans, configuration_name, configuration)
    if not is_kept:
        write_json(path, plans)
    return Plan(path, fits, budget)
