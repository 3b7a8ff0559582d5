"""The parts of the recipe that follow from a run's length and from how often it sees its data."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from typing import Any

from ..objectives.dice import MIN_RECALL
from ..store.preprocessed import PreprocessedData
from ..store.settings import Settings, Training, read_settings

# Muon's rate in runs of up to so many steps. Longer runs average more noise, and get less by this power.
FULL_RATE, FULL_RATE_STEPS, RATE_EXPONENT = 0.01, 2000, 0.25
# A network needs many steps to learn anatomy in every mirroring, and gains from that only once it has seen its data
# many times. Very long runs get nnU-Net's augmentation whatever the data.
STEPS_TO_MIRROR, PASSES_TO_MIRROR, STEPS_TO_ALWAYS_MIRROR = 20_000, 300, 100_000
# Until it has seen its data a few times, a network learns more from real samples than from altered ones.
LEAST_SHARE, PASSES_TO_AUGMENT_ALL = 0.3, 50
# In degrees. The first is what nnU-Net allows in 3D, and the second what it allows for thick slices and in 2D.
MILD_ROTATION, ANY_ROTATION = 30.0, 180.0
CHOSEN_BY_RECIPE = ("lr", "mirror_axes", "augmented_share", "max_rotation", "min_recall")


@dataclass(frozen=True)
class RecipeRule:
    # How many batches it takes to cover the dataset once.
    steps_per_pass: float
    mirrorable_axes: tuple[int, ...]
    has_tiny_class: bool = False

    @staticmethod
    def of(data: PreprocessedData, configuration: Mapping[str, Any]) -> "RecipeRule":
        settings = read_settings(configuration)
        patch, image = configuration["patch_size"], configuration["median_image_size_in_voxels"]
        # A 2D configuration's median image is one slice.
        slices = data.plans["original_median_shape_after_transp"][0] if len(patch) == 2 else 1
        patches = len(data.names) * slices * prod(max(1, n / side) for n, side in zip(image, patch, strict=True))
        axes = tuple(axis for axis in range(len(patch)) if axis not in settings.sided_axes)
        return RecipeRule(
            patches / configuration["batch_size"], axes, bool(settings.data and settings.data.has_tiny_class)
        )

    def _is_long(self, steps: int) -> bool:
        if steps >= STEPS_TO_ALWAYS_MIRROR:
            return True
        return steps >= STEPS_TO_MIRROR and steps >= PASSES_TO_MIRROR * self.steps_per_pass

    def choices(self, training: Training) -> dict[str, Any]:
        """A value for each setting that `training` leaves to the recipe."""
        steps, is_long = training.steps, self._is_long(training.steps)
        share = min(1.0, max(LEAST_SHARE, steps / self.steps_per_pass / PASSES_TO_AUGMENT_ALL))
        values = {
            "lr": round(FULL_RATE * min(1, FULL_RATE_STEPS / steps) ** RATE_EXPONENT, 6),
            "mirror_axes": self.mirrorable_axes if is_long else (),
            "augmented_share": 1.0 if is_long else round(share, 2),
            "max_rotation": ANY_ROTATION if is_long else MILD_ROTATION,
            # Larger classes are found without it, and their slivers at a patch's edge would set it off.
            "min_recall": MIN_RECALL if self.has_tiny_class else 0.0,
        }
        chosen = {key: value for key, value in values.items() if getattr(training, key) == "auto"}
        return chosen | ({"mirror_axes": self.mirrorable_axes} if training.mirror_axes == "all" else {})

    def completed(self, settings: Settings) -> Settings:
        training = settings.training.model_copy(update=self.choices(settings.training))
        was_auto = (key for key in CHOSEN_BY_RECIPE if getattr(settings.training, key) == "auto")
        left_to_recipe = settings.left_to_recipe or tuple(was_auto)
        return settings.model_copy(update={"training": training, "left_to_recipe": left_to_recipe})
