"""Builds a fold's two loaders."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from nnunetv2.training.dataloading.data_loader import nnUNetDataLoader
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager

from ..core.device import data_workers
from ..core.errors import InputError, some
from ..objectives.schedule import stage_at
from ..planning.growth import growing_patches
from ..store.preprocessed import PreprocessedData
from ..store.settings import Settings, Training
from ..store.split_file import FoldCases
from .augmentation.draws import Recipe
from .augmentation.pipeline import DevicePipeline
from .augmentation.recipes import AugmentationGeometry, training_recipe
from .crops import CropSource
from .loader import BatchLoader
from .seeding import Purpose, Seeds


def require_previous_stage(folder: Path, cases: FoldCases) -> None:
    predicted = {path.stem for path in folder.glob("*")}
    if missing := sorted({*cases["train"], *cases["val"]} - predicted):
        raise InputError(
            f"The cascade lacks the first stage's prediction of {some(missing)} in {folder}: train every fold of "
            "that stage first, with the same -tr and -p."
        )


def _patch_at(patches: Sequence[Sequence[int]], training: Training, step: int) -> Sequence[int]:
    return patches[stage_at(training, step)]


@dataclass(frozen=True)
class Sampling:
    """How batches are cut. The loaders take one of nnU-Net's datasets, and the step at which to start."""

    configuration: ConfigurationManager
    labels: LabelManager
    batch_size: int
    foreground_share: float
    is_probabilistic: bool
    target_scales: Sequence[Sequence[float]] | None
    seeds: Seeds
    device: torch.device
    clamp_foreground_patches: bool = False

    def _loader(
        self,
        cases: Any,
        recipe: Recipe,
        crop: Sequence[int],
        purpose: Purpose,
        first: int,
        patch_at: Callable[[int], Sequence[int]],
        by_class: Mapping[Any, Sequence[str]],
    ) -> BatchLoader:
        patch, workers = self.configuration.patch_size, data_workers(self.device)
        oversampling = {"probabilistic_oversampling": self.is_probabilistic}
        placer = nnUNetDataLoader(
            cases, self.batch_size, crop, patch, self.labels, self.foreground_share, **oversampling
        )
        labels = self.labels.foreground_labels
        source = CropSource(
            cases, placer, recipe, labels, self.seeds, purpose, patch_at, by_class, self.clamp_foreground_patches
        )
        masked = [channel for channel, is_masked in enumerate(self.configuration.use_mask_for_norm) if is_masked]
        pipeline = DevicePipeline(len(patch) == 2, self.labels, masked, self.target_scales, self.device)
        return BatchLoader(source, pipeline, first, workers if purpose is Purpose.TRAINING else -(-workers // 2))

    def training_loader(
        self, cases: Any, data: PreprocessedData, settings: Settings, geometry: AugmentationGeometry, first_step: int
    ) -> BatchLoader:
        configuration, training = self.configuration.configuration, settings.training
        recipe, crop_size = training_recipe(settings, configuration, geometry)
        patch_at = partial(_patch_at, growing_patches(configuration, training.patch_growth), training)
        by_class = data.cases_by_class(cases.identifiers) if training.balance_classes else {}
        return self._loader(cases, recipe, crop_size, Purpose.TRAINING, first_step, patch_at, by_class)

    def validation_loader(self, cases: Any, first_step: int) -> BatchLoader:
        patch = self.configuration.patch_size
        return self._loader(
            cases, Recipe(), patch, Purpose.VALIDATION, first_step, partial(_patch_at, [patch], Training()), {}
        )
