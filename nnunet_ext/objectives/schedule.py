"""How the patch and the learning rate change over a run."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate

from torch.optim import Optimizer

from ..store.settings import Training
from .optimizer import set_learning_rate


def stage_shares(settings: Training) -> list[float]:
    """Each patch's share of the steps, the full one last. All get the same work, so the small ones get more steps."""
    steps = [1 / share for share in (*settings.patch_growth, 1)]
    return [count / sum(steps) for count in steps]


def stage_at(settings: Training, step: int) -> int:
    ends = list(accumulate(stage_shares(settings)[:-1]))
    return bisect_right(ends, step / settings.steps)


def work_done(settings: Training, step: int) -> float:
    """From 0 to 1. If the rate fell by the step, little of it would be left for the full patch."""
    shares, stage = stage_shares(settings), stage_at(settings, step)
    within_stage = (step / settings.steps - sum(shares[:stage])) / shares[stage]
    return (stage + within_stage) / len(shares)


def learning_rate(settings: Training, step: int) -> float:
    """A linear warm-up over the share `warmup` of the steps, times nnU-Net's polynomial decay."""
    warmup_steps = max(1, min(settings.max_warmup_steps, settings.warmup * settings.steps))
    decay = max(0, 1 - work_done(settings, step)) ** settings.decay_exponent
    return float(settings.lr) * min(1, (step + 1) / warmup_steps) * decay


@dataclass(frozen=True)
class StepSchedule:
    """Stands in for nnU-Net's scheduler. It asks at each step, since scripts may change a run's length late."""

    optimizer_and_settings: Callable[[], tuple[Optimizer, Training]]

    def go_to(self, step: int) -> None:
        optimizer, settings = self.optimizer_and_settings()
        set_learning_rate(optimizer, learning_rate(settings, step))

    def step(self, epoch: int) -> None:
        self.go_to(epoch * self.optimizer_and_settings()[1].iterations_per_epoch)
