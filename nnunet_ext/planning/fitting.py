"""The largest patch, and then the largest batch, whose training step fits a GPU."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import ceil, prod
from typing import Any

from ..core.errors import InputError
from ..network_architectures.layers.strides import require_multiple
from ..objectives.objective import Task
from ..store.settings import SETTINGS_KEY
from .cost import GIB, Cost, trace_cost
from .patches import candidate_patches, paper_patch, patch_multiples
from .request import Request

# Both are nnU-Net's: a batch has two patches or more, and beyond that covers at most 5% of the dataset.
MIN_BATCH = 2
MAX_DATASET_SHARE = 0.05
FIRST_GUESS_VOXELS = 128**3


@dataclass(frozen=True)
class Budget:
    gib: float
    # True if nobody stated it and no card is present. Sizes that the user or a paper fixed may then exceed it.
    assumed: bool = False

    def holds(self, cost: Cost, growth: float = 1) -> bool:
        return cost.gpu_bytes(growth) <= self.gib * GIB


@dataclass(frozen=True)
class Fit:
    configuration: dict[str, Any]
    cost: Cost


@dataclass(frozen=True)
class Fitter:
    request: Request
    # nnU-Net's configuration, which gives the spacing and the median image.
    base: Mapping[str, Any]
    task: Task
    cases: int
    budget: Budget

    def _try(self, patch: list[int], batch: int) -> Fit:
        configuration = {
            **self.base,
            "patch_size": patch,
            "batch_size": batch,
            "architecture": self.request.architecture(patch, self.base["spacing"]),
            SETTINGS_KEY: self.request.settings.model_dump(mode="json"),
        }
        return Fit(configuration, trace_cost(configuration, self.task))

    def _patches(self) -> list[list[int]]:
        shape, spacing = self.base["median_image_size_in_voxels"], self.base["spacing"]
        patch, multiple = self.request.layout.patch_size, self.request.patch_multiple()
        if patch:
            try:
                require_multiple(patch, patch_multiples(patch, spacing, multiple))
            except ValueError as error:
                raise InputError(str(error)) from error
            return [list(patch)]
        if self.request.follows_paper:
            return [paper_patch(shape, spacing, multiple)]
        return candidate_patches(shape, spacing, multiple)

    def _largest_patch(self, patches: list[list[int]], batch: int) -> Fit:
        """Or the smallest, if none fits. A trace takes a second, so each one predicts where to look next."""
        voxels, last = [prod(patch) for patch in patches], len(patches) - 1
        probe = next((i for i, n in enumerate(voxels) if n <= FIRST_GUESS_VOXELS), last)
        low, high, best = 0, last, None
        while True:
            fit = self._try(patches[probe], batch)
            predicted = next((i for i, n in enumerate(voxels) if self.budget.holds(fit.cost, n / voxels[probe])), last)
            if self.budget.holds(fit.cost):
                if predicted == probe:
                    return fit
                best, high = fit, probe - 1
            else:
                low = probe + 1
            if low > high:
                return best or fit
            probe = min(max(predicted, low), high)

    def _largest_batch(self, fit: Fit) -> Fit:
        patch = fit.configuration["patch_size"]
        dataset_voxels = self.cases * prod(self.base["median_image_size_in_voxels"])
        batch, latest = round(MAX_DATASET_SHARE * dataset_voxels / prod(patch)), fit
        while batch > MIN_BATCH:
            if self.budget.holds(latest.cost, batch / latest.configuration["batch_size"]):
                latest = self._try(patch, batch)
                if self.budget.holds(latest.cost):
                    return latest
            batch -= 1
        return fit

    def fit(self) -> Fit:
        layout = self.request.layout
        if self.request.settings.time_budget:
            # The largest that the first fold may choose. It checks the memory of the card that it finds.
            patches = self._patches()
            largest = next((each for each in patches if prod(each) <= prod(self.base["patch_size"])), patches[-1])
            return self._try(largest, layout.batch_size or MIN_BATCH)
        fit = self._largest_patch(self._patches(), layout.batch_size or MIN_BATCH)
        if self.budget.holds(fit.cost):
            return fit if layout.batch_size else self._largest_batch(fit)
        if self.budget.assumed and (layout.patch_size or self.request.follows_paper):
            return fit
        patch, batch = "×".join(map(str, fit.configuration["patch_size"])), fit.configuration["batch_size"]
        raise InputError(
            f"Nothing fits in {self.budget.gib:g} GB. The smallest budget that would do is "
            f"--gpu-memory {ceil(fit.cost.gpu_bytes() / GIB * 10) / 10:g}, for patch {patch} and batch {batch}."
        )
