"""What to tell the user when training cannot go on."""

import shlex
from collections.abc import Mapping
from math import floor
from pathlib import Path
from typing import Any

import torch

from ..core.device import free_bytes, held_bytes
from ..objectives.objective import Task
from ..planning.cost import GIB, trace_cost
from ..planning.frozen_plans import CHOSEN_BY_TIME
from ..planning.networks import Family, family_of
from ..planning.planner import CONFIGURATIONS
from ..planning.request import make_request
from ..store.plans import is_from_our_planner
from ..store.preprocessed import PreprocessedData
from ..store.settings import read_settings
from .checkpoints import furthest_checkpoint

# What was expected to fit has not, so the next plan must be well under it.
SHRINKAGE = 0.8


def after_divergence(fold_folder: Path, epoch: int, cause: str) -> str:
    last = furthest_checkpoint(fold_folder)
    kept = f"The last good checkpoint is {last}." if last else "No checkpoint had been written."
    return (
        f"Training stopped in epoch {epoch}: {cause}. {kept} Run `nnunet-ext check` on the data; "
        "if that is sound, plan again with a lower lr, or with precision=bf16."
    )


def _settings_to_repeat(configuration: Mapping[str, Any], family: Family) -> dict[str, Any]:
    """All but the patch and the batch, which are to shrink."""
    settings = read_settings(configuration)
    preset = make_request(family.key, settings.preset, [f"optimizer={settings.training.optimizer}"]).settings
    current, implied = settings.training.model_dump(), preset.training.model_dump()
    for key in preset.model_extra or {}:
        current |= getattr(settings, key, None) or {}
        implied |= getattr(preset, key)
    changed = {key: value for key, value in current.items() if key == "optimizer" or value != implied.get(key)}
    # Left out, it would follow from the length of an epoch.
    changed["val_iterations_per_epoch"] = settings.training.val_iterations_per_epoch
    chosen = {*settings.left_to_recipe, *(CHOSEN_BY_TIME if settings.time_budget else ())}
    changed = {key: value for key, value in changed.items() if key not in chosen}
    if {*configuration["normalization_schemes"]} == {"ZScoreNormalization"} and not any(
        configuration["use_mask_for_norm"]
    ):
        changed["normalization"] = "zscore"
    return changed | (settings.network_options or {})


def after_running_out_of_memory(data: PreprocessedData, task: Task, device: torch.device) -> str:
    configuration = data.configuration
    family, settings = family_of(configuration), read_settings(configuration)
    if family is None or data.name not in CONFIGURATIONS:
        return "Out of memory. Lower batch_size or patch_size in the plans, under a new name."
    limit = min(SHRINKAGE * trace_cost(configuration, task).gpu_bytes(), free_bytes(device) + held_bytes(device))
    gib = f"{floor(10 * limit / GIB) / 10:g}"
    name = f"{data.plans['plans_name']}_{gib}GB"
    command = ["nnunet-ext", "plan", "-d", data.dataset, "-c", data.name]
    command += ["--network", family.key, "--preset", settings.preset, "--gpu-memory", gib, "--name", name]
    if settings.time_budget:
        command += ["--minutes", f"{settings.time_budget.minutes:g}"]
    if settings.initial_weights:
        command += ["--like", settings.initial_weights.path]
    for key, value in _settings_to_repeat(configuration, family).items():
        command += [
            "--set",
            f"{key}={','.join(map(str, value)) or 'none' if isinstance(value, tuple | list) else value}",
        ]
    is_unknown = settings.network_options is None and is_from_our_planner(data.plans)
    addition = ", adding each --set that you gave the network" if is_unknown else ""
    advice = f"Out of memory. Make smaller plans with this command{addition}, and train with -p {name}:"
    return f"{advice}\n{shlex.join(command)}"
