"""Models that answer together, and the first stages that the cascades among them need."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from ..core.device import compute_dtype, repays_bf16
from ..core.errors import InputError
from ..scans.meanings import moved_name
from ..scans.plausibility import Levels
from ..scans.reading import Scan
from ..store.checksums import compute_checkpoint_fingerprint
from ..store.model_folder import REORIENTING_SUFFIX, ModelFolder
from ..store.settings import SETTINGS_KEY
from .engine import Reserve, Stream, segment, use_streams
from .model import Fold, Model, is_ours, is_stock_unet, load_model
from .preparation import Prepared, prepare
from .resident_folds import ResidentFolds
from .sliding_window import SlidingWindow
from .tiles import mirrorings
from .training_scans import TrainingScans
from .trust.assessment import Assessor, Evidence

BF16_FROM_PASSES = 4


@dataclass(frozen=True)
class ReadyCase:
    # For each model. None for a cascade whose first stage has yet to run, and then the scan is kept.
    prepared: list[Prepared | None]
    scan: Scan | None
    # Those that `allow_unusual` has overruled.
    objections: list[str]


class Segmented(NamedTuple):
    # In the scan's own order.
    labels: np.ndarray
    # nnU-Net's record of the crop.
    properties: dict[str, Any]
    evidence: Evidence | None


@dataclass(frozen=True)
class Options:
    checkpoint: str
    device: torch.device
    step_size: float
    mirroring: bool
    volumes_on_device: bool
    reorient: bool
    allow_unusual: bool
    fast: bool
    fp32: bool


def _require_compatible(models: Sequence[Model]) -> None:
    def traits(model: Model) -> dict[str, Any]:
        return {
            "labels": (list(model.dataset_json["labels"].items()), model.dataset_json.get("regions_class_order")),
            "number of channels": model.image_channels,
            "image reader": model.plans.plans["image_reader_writer"].removesuffix(REORIENTING_SUFFIX),
        }

    first = traits(models[0])
    for model in models:
        for trait, value in traits(model).items():
            if value != first[trait]:
                raise InputError(
                    f"{models[0].folder.path} and {model.folder.path} cannot be ensembled: they differ in {trait}."
                )
    for one, other in combinations(models, 2):
        if moved := moved_name(one.dataset_json, other.dataset_json):
            raise InputError(
                f"{one.folder.path} and {other.folder.path} cannot be ensembled: they differ in order ({moved})."
            )


def _fingerprint(models: Sequence[Model], checkpoint: str) -> str:
    """Of the models' configurations, labels and weights."""
    parts = []
    for model in models:
        # Our settings only shape the weights, and change with each format.
        configuration = {key: value for key, value in model.configuration.configuration.items() if key != SETTINGS_KEY}
        parts.append(json.dumps([configuration, model.dataset_json], sort_keys=True))
        paths = [model.folder.get_checkpoint_path(fold, checkpoint) for fold in model.networks]
        parts += map(compute_checkpoint_fingerprint, paths)
    return hashlib.sha256("".join(parts).encode()).hexdigest()[:16]


def _dtype(model: Model, options: Options) -> torch.dtype:
    """nnU-Net's, or bf16 on a processor that has it, where an ensemble averages its rounding away."""
    if options.fp32:
        return torch.float32
    network, passes = (
        next(iter(model.networks.values())),
        len(model.networks) * len(mirrorings(model, options.mirroring)),
    )
    suits_bf16 = (is_stock_unet(network) or is_ours(network)) and passes >= BF16_FROM_PASSES
    if suits_bf16 and repays_bf16(options.device, model.configuration.patch_size):
        return torch.bfloat16
    return compute_dtype("nnunet", options.device)


def _window(model: Model, options: Options) -> SlidingWindow:
    folds = ResidentFolds(model, options.device, dtype=_dtype(model, options), needs_logits=options.fast)
    return SlidingWindow(model, folds, options.step_size, options.mirroring, options.fast)


class Ensemble:
    def __init__(self, folders: Sequence[Path], folds: Sequence[Fold] | None, options: Options) -> None:
        self.options = options
        self.models = [load_model(folder, folds, options.checkpoint) for folder in folders]
        _require_compatible(self.models)
        self.training_scans = [TrainingScans.of(model, options.reorient) for model in self.models]
        self.windows = [_window(model, options) for model in self.models]
        self.fingerprint = _fingerprint(self.models, options.checkpoint)
        self.cascades = [model for model in self.models if model.configuration.previous_stage_name]
        self._first_stages: dict[ModelFolder, Ensemble] = {}

    def load_first_stages(self) -> None:
        for model in self.cascades:
            if not (folder := model.folder.other_stage(model.configuration.previous_stage_name).path).is_dir():
                raise InputError(f"{model.folder.name} needs its first stage's predictions, or the model {folder}.")
            if model.folder not in self._first_stages:
                self._first_stages[model.folder] = Ensemble([folder], None, self.options)

    def first_stage_fingerprints(self) -> list[str]:
        return [stage.fingerprint for stage in self._first_stages.values()]

    @property
    def needs_direction(self) -> bool:
        """Whether a model has no orientation to assume for an array."""
        return any(scans.trusts_every_header for scans in self.training_scans)

    @property
    def share_of_passes(self) -> float:
        """Of those that the whole ensemble would have run so far."""
        windows = [window for each in (self, *self._first_stages.values()) for window in each.windows]
        full = sum(window.full_passes for window in windows)
        return sum(window.folds.passes for window in windows) / full if full else 1.0

    def _require_usable(self, scan: Scan, previous: np.ndarray | None) -> None:
        if len(scan.voxels) != (channels := self.models[0].image_channels):
            raise InputError(f"it has {len(scan.voxels)} channel(s), and the model takes {channels}")
        if not np.isfinite([scan.voxels.min(), scan.voxels.max()]).all():
            raise InputError("it has voxels that are NaN or infinite")
        if previous is not None and not np.isin(previous, self.models[0].labels.all_labels).all():
            raise InputError("its first stage's prediction has values that are not this model's labels")

    def _objections(self, scan: Scan) -> list[str]:
        levels = [Levels.of(channel) for channel in scan.voxels]
        causes = list(dict.fromkeys(cause for usual in self.training_scans for cause in usual.objections(scan, levels)))
        if causes and not self.options.allow_unusual:
            raise InputError(f"{causes[0]}. If that is as it should be, give --allow_unusual")
        return causes

    def _prepare_for(self, index: int, scan: Scan, previous: np.ndarray | None) -> Prepared:
        wanted, shared = (self.training_scans[each].turn(scan, self.options.reorient) for each in (index, 0))
        prepared = prepare(self.models[index], scan, previous, wanted, shared)
        # A GPU resamples much faster than a reader's thread.
        return prepared.shrunk() if self.options.device.type == "cpu" else prepared

    def prepare(self, scan: Scan, previous: np.ndarray | None = None) -> ReadyCase:
        """The part that needs no device. `previous` are the (D, H, W) labels of a cascade's first stage."""
        self._require_usable(scan, previous)
        objections = self._objections(scan)
        must_wait = [model.configuration.previous_stage_name and previous is None for model in self.models]
        prepared = [None if waits else self._prepare_for(i, scan, previous) for i, waits in enumerate(must_wait)]
        return ReadyCase(prepared, scan if any(must_wait) else None, objections)

    def _after_first_stage(self, index: int, scan: Scan | None) -> Prepared:
        assert scan is not None
        first_stage = self._first_stages[self.models[index].folder]
        return self._prepare_for(index, scan, first_stage.segment(first_stage.prepare(scan), None).labels)

    @cached_property
    def assess(self) -> Assessor:
        """The models share their labels, so the first one's training cases stand for all."""
        return Assessor(self.models[0])

    def _evidence(self, streams: Sequence[Stream], objections: Sequence[str]) -> Evidence:
        """Several models have the mean of their own agreements, since their grids may differ."""
        outcomes = [stream.poll.outcome() for stream in streams if stream.poll]
        agreement = {}
        for name in outcomes[0].agreement:
            each = [outcome.agreement[name] for outcome in outcomes]
            # A model that lacks a structure disagrees with one that has it.
            agreement[name] = np.nan if np.isnan(each).all() else float(np.nan_to_num(each).mean())
        dispute = outcomes[0].dispute
        return Evidence(
            agreement, streams[0].voxel_at(dispute) if dispute else None, outcomes[0].appearance, objections
        )

    @torch.inference_mode()
    def segment(self, case: ReadyCase, reserve: Reserve | None, with_evidence: bool = False) -> Segmented:
        prepared = [own or self._after_first_stage(index, case.scan) for index, own in enumerate(case.prepared)]

        def use(streams: list[Stream]) -> Segmented:
            labels = segment(streams, reserve)
            evidence = self._evidence(streams, case.objections) if with_evidence else None
            return Segmented(labels, prepared[0].properties, evidence)

        return use_streams(self.windows, prepared, use, self.options.volumes_on_device, with_evidence)
