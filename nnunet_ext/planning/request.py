"""What the user asked the planner for: a network, a preset and settings, validated before any work is done."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nnunetv2.utilities.label_handling.label_handling import determine_num_input_channels
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from ..compat.checkpoint_names import find_checkpoint
from ..core.errors import InputError
from ..network_architectures.layers.strides import total_stride
from ..scans.meanings import input_names
from ..store.checkpoint_file import compute_weights_digest, read_checkpoint
from ..store.fold_folder import FINAL
from ..store.model_folder import ModelFolder
from ..store.plans import resolve
from ..store.settings import (
    InitialWeights,
    Layout,
    Section,
    Settings,
    TimeBudget,
    Training,
    fill,
    parse_assignments,
)
from .networks import FAMILIES, Family, family_of
from .networks.family import NetworkOptions

MIN_MINUTES, MAX_MINUTES = 0.5, 100_000


@dataclass(frozen=True)
class TrainedModel:
    """The model that `--like` names."""

    configuration_name: str
    configuration: Mapping[str, Any]
    weights: InitialWeights

    @staticmethod
    def read(path: Path) -> "TrainedModel":
        """`path` is a model's folder, a fold's, or a checkpoint. Of a model it takes the fold `all`, or the first."""
        path = path.resolve()
        model = ModelFolder(path.parents[1] if find_checkpoint(path) else path.parent if path.match("fold_*") else path)
        model.require_trained()
        plans, name, dataset_json = model.plans(), model.configuration, model.dataset_json()
        configuration = resolve(plans, name)
        if len(configuration["patch_size"]) != 3 or family_of(configuration) is None:
            raise InputError(f"{model.name} is not a 3D model of one of the networks {', '.join(FAMILIES)}.")
        candidates = [path, *(fold / FINAL for fold in (path, model.fold("all"), *sorted(path.glob("fold_*"))))]
        if not (checkpoint := next(filter(None, map(find_checkpoint, candidates)), None)):
            raise InputError(f"{path} has no {FINAL} to start from; name another checkpoint of it in its place.")
        channels = input_names(dataset_json, determine_num_input_channels(PlansManager(plans), name, dataset_json))
        digest = compute_weights_digest(read_checkpoint(checkpoint))
        weights = InitialWeights(path=str(checkpoint), sha256=digest, channels=tuple(channels))
        return TrainedModel(name, configuration, weights)


@dataclass(frozen=True)
class Request:
    family: Family
    options: NetworkOptions
    layout: Layout
    settings: Settings
    like: TrainedModel | None = None
    # The keys that the user has set.
    given: frozenset[str] = frozenset()

    @property
    def follows_paper(self) -> bool:
        return self.settings.preset == "paper" and self.family.volumetric

    def architecture(self, patch_size: Sequence[int], spacing: Sequence[float]) -> dict[str, Any]:
        if self.like:
            return self.like.configuration["architecture"]
        return self.family.architecture(self.options, patch_size, spacing)

    def for_thin_labels(self) -> "Request":
        """What a preset or the user has set stays."""
        defaults = {
            key: value for key, value in self.family.for_thin_labels.items() if key not in self.options.model_fields_set
        }
        return replace(self, options=self.options.model_copy(update=defaults))

    def patch_multiple(self) -> Sequence[int]:
        if self.like:
            return total_stride(self.like.configuration["architecture"]["arch_kwargs"]["strides"])
        return self.options.patch_multiple()


def _choose_family(network: str | None, like: TrainedModel | None) -> Family:
    trained = family_of(like.configuration) if like else None
    family = FAMILIES.get(network.lower()) if network else trained
    if family is None:
        given = f"Unknown network {network!r}" if network else "No network is named"
        raise InputError(f"{given}; --network takes {', '.join(FAMILIES)}.")
    if trained and trained is not family:
        raise InputError(f"--like names a {trained.title} model; use --network {trained.key} or leave it out.")
    return family


def _time_budget(
    minutes: float, given: Mapping[str, str], values: Mapping[str, Any], like: TrainedModel | None
) -> TimeBudget:
    if not MIN_MINUTES <= minutes <= MAX_MINUTES:
        raise InputError(f"--minutes {minutes:g} is not allowed; give {MIN_MINUTES} to {MAX_MINUTES}.")
    if lengths := [key for key in given if key.endswith(("epochs", "iterations_per_epoch"))]:
        raise InputError(f"--minutes decides the length of the run, so {lengths[0]} cannot be set.")
    fixed = [key for key in ("patch_size", "batch_size", "patch_growth") if key in values]
    return TimeBudget(minutes=minutes, fixed=(*fixed, *["architecture"] * bool(like)))


def make_request(
    network: str | None,
    preset: str = "base",
    assignments: Iterable[str] = (),
    like: TrainedModel | None = None,
    minutes: float | None = None,
) -> Request:
    family, preset = _choose_family(network, like), preset.lower()
    if preset not in family.presets:
        raise InputError(f"Unknown preset {preset!r}; --preset takes {', '.join(family.presets)}.")
    of_objectives = {objective.key: objective.settings_type for objective in family.objectives if objective.key}
    sections: list[type[Section]] = [Training, Layout, family.options, *of_objectives.values()]
    given = parse_assignments(assignments, sections)
    values = {**family.presets[preset], **given}
    if like:
        if fixed := sorted(given.keys() & family.options.model_fields.keys()):
            raise InputError(f"--like keeps the trained architecture, so {', '.join(fixed)} cannot be set.")
        depth = like.configuration["architecture"]["arch_kwargs"].get("input_depth")
        if depth:
            values.setdefault("patch_size", like.configuration["patch_size"])
            if (fill(Layout, values).patch_size or ())[:1] != (depth,):
                raise InputError(f"The cube extractor's weights fix axis 0 of patch_size at {depth}.")
    # As in nnU-Net, an epoch validates on a fifth as many batches as it trains on.
    values.setdefault("val_iterations_per_epoch", -(-fill(Training, values).iterations_per_epoch // 5))
    for_objectives: dict[str, Any] = {
        key: fill(kind, values).model_dump(mode="json") for key, kind in of_objectives.items()
    }
    settings = Settings(
        preset=preset,
        training=fill(Training, values),
        initial_weights=like.weights if like else None,
        network_options={key: value for key, value in given.items() if key in family.options.model_fields},
        time_budget=None if minutes is None else _time_budget(minutes, given, values, like),
        **for_objectives,
    )
    return Request(family, fill(family.options, values), fill(Layout, values), settings, like, frozenset(given))
