"""The network, patch, batch and steps with which a fold gets furthest in a given time."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from math import ceil, log, prod
from typing import Any, NamedTuple

from nnunetv2.inference.sliding_window_prediction import compute_steps_for_sliding_window

from ..core.errors import InputError
from ..store.settings import SETTINGS_KEY, Settings, TimeBudget, fill, read_settings
from .fitting import MIN_BATCH
from .networks import Family
from .patches import candidate_patches
from .recipe import RecipeRule


class Rung(NamedTuple):
    # One of each family's `sizes`.
    size: int
    patch_voxels: int
    batch_size: int
    # It is only worth its cost with time for this many steps at its full patch.
    steps: int


# Each costs about twice the one before. As compute grows, it is shared between a step's cost and their number.
LADDER = (
    Rung(0, 20_000, MIN_BATCH, 0),
    Rung(0, 45_000, MIN_BATCH, 300),
    Rung(0, 100_000, MIN_BATCH, 350),
    Rung(1, 100_000, MIN_BATCH, 400),
    Rung(2, 170_000, MIN_BATCH, 1200),
    Rung(2, 350_000, MIN_BATCH, 2500),
    Rung(2, 700_000, MIN_BATCH, 6000),
    Rung(2, 2_500_000, MIN_BATCH, 15_000),
    Rung(3, 2_500_000, MIN_BATCH, 50_000),
    Rung(3, 2_500_000, 2 * MIN_BATCH, 250_000),
)
PATCH_GROWTH = [0.25, 0.45]
# Of the image, as in nnU-Net. Many such patches are empty, and the Dice of one alone ignores its false positives.
BATCH_DICE_BELOW = 0.25
# Where the search starts on the CPU, and on a GPU.
FIRST_RUNGS = {"cpu": 2, "cuda": 6}
# How much more a rung needs than the one before, in cost and steps together.
RUNG_RATIO = 3.5
MIN_STEPS, MAX_STEPS = 20, 250_000_000
# So that a timing stays within one size of a growing patch.
MIN_REHEARSED_STEPS = 500
MIN_EPOCHS, MAX_ITERATIONS_PER_EPOCH = 20, 250
# Pseudo Dice only shows progress, so it gets far fewer batches than in nnU-Net.
STEPS_PER_VALIDATION_BATCH = 25
FOLDS = 5
# Besides steps and predictions: imports, checkpoints and plots, and for each validation case its files.
FIXED_SECONDS, SECONDS_PER_VOXEL = 12, 3e-7
# Of the budget, for timing each candidate and then the chosen one, and at most so many seconds.
GLANCE, LOOK = (0.002, 3), (0.04, 40)


@dataclass(frozen=True)
class Pace:
    """In seconds."""

    # The mean over the sizes of a growing patch.
    step: float
    # Of a whole batch, without gradients.
    forward: float
    # The same in the precision of the fold's final validation, which is nnU-Net's.
    prediction: float
    # What the first steps take beyond that, to compile and to capture graphs.
    start: float


# Times a configuration for about so many seconds. The flag tells whether it is the final choice.
Timer = Callable[[Mapping[str, Any], float, bool], Pace]


def _with_training(configuration: Mapping[str, Any], **values: Any) -> dict[str, Any]:
    stored = configuration[SETTINGS_KEY]
    return {**configuration, SETTINGS_KEY: {**stored, "training": {**stored["training"], **values}}}


def _tiles(configuration: Mapping[str, Any]) -> int:
    patch = configuration["patch_size"]
    image = [max(round(n), side) for n, side in zip(configuration["median_image_size_in_voxels"], patch, strict=True)]
    return prod(map(len, compute_steps_for_sliding_window(image, patch, 0.5)))


@dataclass(frozen=True)
class TimeFitter:
    # With nnU-Net's patch, which is the largest to consider.
    configuration: Mapping[str, Any]
    family: Family
    cases: int
    recipe_for: Callable[[Mapping[str, Any]], RecipeRule]
    fits_memory: Callable[[Mapping[str, Any]], bool]
    timer: Timer
    device_type: str
    # Each size of a growing patch would be compiled anew.
    compiles: bool

    @cached_property
    def _settings(self) -> Settings:
        return read_settings(self.configuration)

    @property
    def _budget(self) -> TimeBudget:
        assert self._settings.time_budget
        return self._settings.time_budget

    @cached_property
    def _patches(self) -> list[list[int]]:
        base = self.configuration
        if "patch_size" in self._budget.fixed:
            return [list(base["patch_size"])]
        return candidate_patches(base["median_image_size_in_voxels"], base["spacing"], self._budget.patch_multiple)

    def _sized(self, rung: Rung) -> dict[str, Any]:
        budget, settings, base = self._budget, self._settings, self.configuration
        size = self.family.sizes[rung.size] if settings.preset == "base" else self.family.presets[settings.preset]
        for_labels = self.family.for_thin_labels if budget.thin_labels else {}
        options = fill(self.family.options, {**size, **for_labels, **(settings.network_options or {})})
        limit = min(rung.patch_voxels, prod(base["patch_size"]))
        patch = next((each for each in self._patches if prod(each) <= limit), self._patches[-1])
        is_small = prod(patch) < BATCH_DICE_BELOW * prod(base["median_image_size_in_voxels"])
        sized = {**base, "patch_size": patch, "batch_dice": base.get("batch_dice", False) or is_small}
        if "batch_size" not in budget.fixed:
            sized["batch_size"] = rung.batch_size
        if "architecture" not in budget.fixed:
            sized["architecture"] = self.family.architecture(options, patch, base["spacing"])
        return sized

    def _with_steps(self, sized: Mapping[str, Any], steps: float) -> dict[str, Any]:
        steps = min(steps, MAX_STEPS)
        epochs = max(min(MIN_EPOCHS, int(steps // 5)), ceil(steps / MAX_ITERATIONS_PER_EPOCH), 1)
        per_epoch = max(1, round(steps / epochs))
        validation = ceil(per_epoch / STEPS_PER_VALIDATION_BATCH)
        return _with_training(sized, epochs=epochs, iterations_per_epoch=per_epoch, val_iterations_per_epoch=validation)

    def _steps(self, sized: Mapping[str, Any], pace: Pace, seconds: float) -> float:
        """What is left for training once the fold's validation cases are paid for."""
        per_step = pace.step + pace.forward / STEPS_PER_VALIDATION_BATCH
        training = read_settings(self._with_steps(sized, seconds / per_step)).training
        mirrored = self.recipe_for(sized).choices(training).get("mirror_axes", training.mirror_axes)
        passes = _tiles(sized) * 2 ** len(mirrored)
        per_case = passes * pace.prediction / sized["batch_size"]
        per_case += SECONDS_PER_VOXEL * prod(sized["median_image_size_in_voxels"])
        return (seconds - FIXED_SECONDS - pace.start - ceil(self.cases / FOLDS) * per_case) / per_step

    def _glance(self, sized: Mapping[str, Any], seconds: float) -> float:
        """About how many steps it would get at its full patch."""
        if not self.fits_memory(sized):
            return 0
        pace = self.timer(_with_training(sized, patch_growth=[]), min(GLANCE[0] * seconds, GLANCE[1]), False)
        return self._steps(sized, pace, seconds)

    def _choose(self, seconds: float) -> tuple[dict[str, Any], float]:
        """The highest rung that gets its steps, and those steps. Each timing tells how many rungs to move."""
        candidates, steps = list(map(self._sized, LADDER)), dict[int, float]()
        low, high, index = 0, len(LADDER) - 1, FIRST_RUNGS[self.device_type]
        while low < high:
            # For small images, or with sizes that the user has set, several rungs are the same.
            if (first := candidates.index(candidates[index])) not in steps:
                steps[first] = self._glance(candidates[index], seconds)
            surplus = max(steps[first], 1) / LADDER[index].steps
            low, high = (index, high) if surplus >= 1 else (low, index - 1)
            index = min(max(index + round(log(surplus, RUNG_RATIO)), low + 1), high)
        return candidates[low], steps.get(candidates.index(candidates[low]), 0)

    def fit(self, seconds_spent: Callable[[], float]) -> dict[str, Any]:
        """The configuration with its sizes and length."""
        seconds = 60 * self._budget.minutes
        sized, rough_steps = self._choose(seconds)
        if not self.compiles and "patch_growth" not in self._budget.fixed:
            sized = _with_training(sized, patch_growth=PATCH_GROWTH)
        # The length decides how much augmentation there is to pay for.
        rehearsed = self._with_steps(sized, max(2 * rough_steps, MIN_REHEARSED_STEPS))
        pace = self.timer(rehearsed, min(LOOK[0] * seconds, LOOK[1]), True)
        # Only the first fold pays for the search, so it ends a little late and the others a little early.
        steps = self._steps(sized, pace, seconds - min(seconds_spent() / 2, 0.05 * seconds))
        if steps < MIN_STEPS:
            needed = seconds + (MIN_STEPS - steps) * pace.step
            raise InputError(
                f"{self._budget.minutes:g} minutes are too few for a fold on this {self.device_type}: "
                f"give at least --minutes {ceil(1.5 * needed / 60)}."
            )
        fitted = self._with_steps(sized, steps)
        fitted[SETTINGS_KEY]["time_budget"] = {**fitted[SETTINGS_KEY]["time_budget"], "fitted_on": self.device_type}
        return fitted
