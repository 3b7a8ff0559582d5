"""Fits each contender's steps to its share of the time, from a pace taken while nothing else runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil, log
from pathlib import Path
from statistics import mean

from nnunet_ext.core.errors import InputError
from nnunet_ext.planning.fitting import MIN_BATCH

from .contenders import CONFIGURATION, NARROW, STOCK, Contender
from .study import Study

# nnU-Net validates on one batch for every five that it trains on.
STEPS_PER_VALIDATION = 5
# Stock lowers its learning rate by the epoch, and needs many of them for a smooth decay.
EPOCHS = 100
MAX_STEPS_PER_EPOCH = 250
# Below this many steps, stock gains more from further steps than from a larger batch.
ENOUGH_STEPS = 10_000
WIDTHS = range(4, 33, 4)


@dataclass(frozen=True)
class Run:
    name: str
    contender: Contender
    # The contender with all that the study adds to its settings.
    in_full: Contender
    length: str
    steps_per_epoch: int
    epochs: int
    pace: float | None


def divide_into_epochs(steps: float, round_up: bool) -> tuple[int, int]:
    """Steps per epoch, and epochs."""
    rounds = max(1, round(steps / EPOCHS / STEPS_PER_VALIDATION))
    per_epoch = min(MAX_STEPS_PER_EPOCH, rounds * STEPS_PER_VALIDATION)
    return per_epoch, ceil(steps / per_epoch) if round_up else int(steps // per_epoch)


@dataclass(frozen=True)
class Scheduler:
    study: Study
    pace_seconds: float

    def _complete(self, contender: Contender, batch_size: int) -> Contender:
        patch = [f"patch_size={self.study.patch_size}"] if self.study.patch_size else []
        return contender.with_defaults([*patch, f"batch_size={batch_size}"])

    def pace(self, contender: Contender) -> float:
        """Seconds per step, with loading, augmentation and the step's share of validation."""
        contender = contender.without("seed")
        answer = Path(self.study.folder, "paces", str(contender), "pace.json")
        return self.study.once("pace", answer, contender=str(contender), seconds=self.pace_seconds)

    def batch_size(self, minutes: float | None) -> int:
        """nnU-Net's, or a smaller one if stock would get too few steps with that."""
        planned = self.study.stock_plans()["configurations"][CONFIGURATION]["batch_size"]
        if minutes is None or planned <= MIN_BATCH:
            return planned
        patches = MIN_BATCH * minutes * 60 / self.pace(self._complete(Contender(STOCK), MIN_BATCH))
        return max(MIN_BATCH, min(planned, int(patches / ENOUGH_STEPS)))

    def _narrowed(self, contender: Contender, batch_size: int) -> Contender:
        """The U-Net whose pace is nearest to the mean of our two networks'."""
        goal = mean(self.pace(self._complete(Contender(kind), batch_size)) for kind in ("scanext", "3dtu"))
        paces: dict[int, float] = {}
        width = 12
        while width not in paces:
            paces[width] = self.pace(self._complete(contender.with_defaults([f"width={width}"]), batch_size))
            # Convolutions grow with the square of the width, and everything else in proportion.
            guess = width * (goal / paces[width]) ** (1 / 1.5)
            width = min(WIDTHS, key=lambda candidate: abs(candidate - guess))
        return contender.with_defaults([f"width={min(paces, key=lambda tried: abs(log(paces[tried] / goal)))}"])

    def runs(
        self, contenders: Sequence[Contender], minutes: float | None, steps: int | None, batch_size: int | None
    ) -> list[Run]:
        """Stock gets `minutes` and the others half of that, or else all get `steps`."""
        batch_size, runs = batch_size or self.batch_size(minutes), []
        for contender in contenders:
            if contender.kind == NARROW and not contender.sets("width"):
                contender = self._narrowed(contender, batch_size)
            in_full, is_stock = self._complete(contender, batch_size), contender.kind == STOCK
            if minutes:
                own_minutes, pace = minutes if is_stock else minutes / 2, self.pace(in_full)
                length, own_steps = f"{own_minutes:g} min", own_minutes * 60 / pace
            else:
                length, own_steps, pace = f"{steps} steps", steps or 0, None
            per_epoch, epochs = divide_into_epochs(own_steps, round_up=is_stock and bool(minutes))
            if own_steps < 2 * STEPS_PER_VALIDATION:
                raise InputError(f"{length} would give {contender} under {2 * STEPS_PER_VALIDATION} steps; give more.")
            name = f"{contender}@{length.replace(' ', '')}_batch{batch_size}"
            runs.append(Run(name, contender, in_full, length, per_epoch, epochs, pace))
        return runs
