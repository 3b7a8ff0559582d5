"""Fits plans with a time budget to this machine, by timing real steps of networks that are then thrown away."""

from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from math import ceil
from statistics import median
from time import perf_counter
from typing import Any

import torch
import torch.distributed as dist
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager

from ..compat.datasets import open_dataset
from ..compat.trainer import get_default_augmentation
from ..core.compilation import Compilation, has_regions
from ..core.device import compute_dtype, is_cuda, prepare_process, repays_compiling, should_use_channels_last, wait_for
from ..core.errors import InputError
from ..inference.channels_last import use_channels_last
from ..network_architectures.routes.kernel_choice import choose_kernels
from ..objectives import Objective
from ..objectives.objective import Task
from ..objectives.optimizer import build_optimizer
from ..objectives.schedule import stage_shares
from ..planning.cost import network_for, trace_cost
from ..planning.networks import SCANEXT, family_of
from ..planning.planner import memory_budget, task_of
from ..planning.recipe import RecipeRule
from ..planning.time_budget import Pace, TimeFitter
from ..store.model_folder import ModelFolder
from ..store.preprocessed import PreprocessedData, TurnedDataset
from ..store.settings import Settings, Training, read_settings
from .augmentation.recipes import AugmentationGeometry
from .data import Sampling, require_previous_stage
from .loader import BatchLoader
from .overlap_counts import OverlapCounts
from .precision import training_dtype
from .replay import WARM_UP_STEPS, Replayer
from .seeding import Seeds
from .step import Step, on_device

# nnU-Net's share of patches that must hold foreground.
FOREGROUND_SHARE = 0.33
MIN_TIMED_STEPS = 2
# On a GPU, so that the batches which the workers have queued do not hide a slow loader.
CUDA_WARM_UP_STEPS = 30


def compiles(settings: Settings, device: torch.device) -> bool:
    """Whether a run is long enough for it. One with no time budget is left to nnU-Net's rule."""
    return settings.time_budget is None or repays_compiling(device, 60 * settings.time_budget.minutes)


def _ignore(line: str) -> None:
    pass


def _seconds(work: Callable[[], object], count: int, device: torch.device) -> float:
    start = perf_counter()
    for _ in range(count):
        work()
    wait_for(device)
    return perf_counter() - start


def _steady_seconds(work: Callable[[], object], seconds: float, device: torch.device) -> float:
    """The median of five rounds, so that one hiccup of the machine does not cost every fold its steps."""
    first = _seconds(work, 1, device)
    count = round(seconds / 5 / first)
    if not count:
        return median([first, *(_seconds(work, 1, device) for _ in range(MIN_TIMED_STEPS))])
    return median(_seconds(work, count, device) / count for _ in range(5))


@dataclass(frozen=True)
class Rehearsal:
    data: PreprocessedData
    dataset_json: Mapping[str, Any]
    objective_type: type[Objective]
    model: ModelFolder
    device: torch.device

    @property
    def _task(self) -> Task:
        return task_of(self.data.plans, self.data.name, self.dataset_json)

    def _recipe_rule(self, configuration: Mapping[str, Any]) -> RecipeRule:
        return RecipeRule.of(self.data, configuration)

    def _step(self, configuration: Mapping[str, Any], training: Training, is_final: bool) -> Step:
        task, objective = self._task, self.objective_type(configuration)
        dtype = training_dtype(training.precision, self.device, configuration)
        network, loss = network_for(configuration, task).to(self.device), objective.build_loss(task)
        counts, compilation = OverlapCounts(task.regions, task.ignore_label), Compilation(_ignore)
        if is_final and compiles(read_settings(configuration), self.device):
            compilation.start([network, counts, loss], joins_kernels=has_regions(network))
        if should_use_channels_last(self.device, compilation.is_requested):
            use_channels_last(network)
        if is_cuda(self.device) and family_of(configuration) is SCANEXT:
            choose_kernels(self.device, dtype)
        return Step(
            network=network,
            objective=objective,
            loss=loss,
            counts=counts,
            optimizer=build_optimizer(network, training),
            scaler=torch.amp.GradScaler(self.device.type) if dtype == torch.float16 else None,
            compilation=compilation,
            dtype=dtype,
            max_gradient_norm=training.max_gradient_norm,
            casts_weights=is_cuda(self.device) and dtype != torch.float32,
        )

    def _loader(self, configuration: Mapping[str, Any], settings: Settings, first_step: int) -> BatchLoader:
        manager = ConfigurationManager(dict(configuration))
        previous = None
        if stage := manager.previous_stage_name:
            previous = self.model.other_stage(stage).predictions_for(self.data.name)
            require_previous_stage(previous, {"train": self.data.names, "val": []})
        geometry, scales = get_default_augmentation(manager)
        cases = open_dataset(self.data.folder, self.data.names, str(previous) if previous else None)
        labels = PlansManager(dict(self.data.plans)).get_label_manager(self.dataset_json)
        sampling = Sampling(
            manager, labels, manager.batch_size, FOREGROUND_SHARE, False, scales, Seeds(0, 0), self.device
        )
        turned = TurnedDataset(cases, self.data.turner(settings.data))
        followed = AugmentationGeometry(*geometry).following(settings)
        return sampling.training_loader(turned, self.data, settings, followed, first_step)

    def _time(self, work: Callable[[], object], seconds: float, cuda_warm_up: int) -> tuple[float, float]:
        """The steady seconds of one call, and what the first calls took beyond that."""
        calls = cuda_warm_up if is_cuda(self.device) else 1
        warming = _seconds(work, calls, self.device)
        steady = _steady_seconds(work, seconds, self.device)
        return steady, max(0, warming - calls * steady)

    def _pace(self, configuration: Mapping[str, Any], seconds: float, is_final: bool) -> Pace:
        settings = self._recipe_rule(configuration).completed(read_settings(configuration))
        step, replayer = self._step(configuration, settings.training, is_final), Replayer(_ignore)
        shares, mean, start = stage_shares(settings.training), 0.0, 0.0

        def train(loader: BatchLoader) -> None:
            replayer.run("training", step, *on_device(next(loader), self.device))

        for stage, share in enumerate(shares):
            first_step = ceil(sum(shares[:stage]) * settings.training.steps) + 1
            with closing(self._loader(configuration, settings, first_step)) as loader:
                steady, extra = self._time(partial(train, loader), seconds / len(shares), CUDA_WARM_UP_STEPS)
                batch = on_device(next(loader), self.device)
            mean, start = mean + share * steady, start + extra
        step.network.eval()

        def time_forward(step: Step) -> tuple[float, float]:
            with torch.no_grad():
                return self._time(partial(replayer.run, "validation", step, *batch), seconds / 10, WARM_UP_STEPS + 1)

        forward, extra = time_forward(step)
        dtype = compute_dtype("nnunet", self.device)
        prediction = time_forward(replace(step, dtype=dtype))[0] if dtype.itemsize > step.dtype.itemsize else forward
        replayer.release()
        return Pace(mean, forward, prediction, start + extra)

    def fit(self) -> dict[str, Any]:
        """The configuration, with the sizes and steps that suit its time budget."""
        start, configuration = perf_counter(), self.data.configuration
        family, settings = family_of(configuration), read_settings(configuration)
        if not (family and settings.time_budget) or dist.is_initialized():
            raise InputError("A time budget needs a network from `nnunet-ext plan`, and one device: no -num_gpus.")
        print(
            f"Timing this {self.device.type}, to fit a fold into {settings.time_budget.minutes:g} minutes.", flush=True
        )
        prepare_process(self.device)
        memory = memory_budget(settings.time_budget.gpu_memory)
        fitter = TimeFitter(
            configuration=configuration,
            family=family,
            cases=len(self.data.names),
            recipe_for=self._recipe_rule,
            fits_memory=lambda sized: not is_cuda(self.device) or memory.holds(trace_cost(sized, self._task)),
            timer=self._pace,
            device_type=self.device.type,
            compiles=compiles(settings, self.device),
        )
        return fitter.fit(lambda: perf_counter() - start)
