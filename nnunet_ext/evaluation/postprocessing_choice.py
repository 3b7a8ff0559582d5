"""Chooses from a cross-validation, by nnU-Net's rule, where to keep only the largest connected component."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..core.threads import map_in_threads
from ..inference.postprocessing import Postprocessing, keep_largest
from ..scans.reading import reader_for
from .folder_scores import Scorer
from .metrics import structure_mask
from .statistics import foreground_mean

# The label values that count as one structure.
Step = tuple[int, ...]


@dataclass(frozen=True)
class Choice:
    postprocessing: Postprocessing
    dice: float


def _dice(reference: np.ndarray, prediction: np.ndarray, values: Sequence[int]) -> float:
    truth, found = structure_mask(reference, values), structure_mask(prediction, values)
    total = np.count_nonzero(truth) + np.count_nonzero(found)
    return 2 * np.count_nonzero(truth & found) / total if total else np.nan


def _means(cases: Any) -> np.ndarray:
    """Over the cases that have a structure on either side. 0 for a structure that none has."""
    cases = np.asarray(cases)
    return np.nansum(cases, 0) / np.maximum(1, np.isfinite(cases).sum(0))


class _Trial:
    def __init__(self, pairs: Sequence[tuple[Path, Path]], dataset_json: Any) -> None:
        self._pairs, self._scorer = pairs, Scorer(dataset_json)
        self._reader = reader_for(dataset_json, pairs[0][0])
        self.structures = list(self._scorer.structures.values())

    def _of_case(self, pair: tuple[Path, Path], before: Postprocessing, each_alone: bool) -> list[float]:
        reference, prediction = (self._scorer.read_labels(path, self._reader)[0] for path in pair)
        prediction, ignore_label = before(prediction), self._scorer.labels.ignore_label
        counted = ... if ignore_label is None else reference != ignore_label
        return [
            _dice(reference[counted], (keep_largest(prediction, values) if each_alone else prediction)[counted], values)
            for values in self.structures
        ]

    def dice(self, steps: Sequence[Step], each_alone: bool = False) -> np.ndarray:
        """(cases, structures) after `steps`. With `each_alone`, each structure then keeps its own largest component."""
        before = Postprocessing.of(steps)
        return np.array(map_in_threads(lambda pair: self._of_case(pair, before, each_alone), self._pairs))


def _is_improvement(before: np.ndarray, after: np.ndarray) -> bool:
    """Whether some structure's mean Dice rises and none falls."""
    change = _means(after) - _means(before)
    return bool((change > 0).any() and (change >= 0).all())


def choose_postprocessing(pairs: Sequence[tuple[Path, Path]], dataset_json: Any) -> Choice:
    """First for the whole foreground, then for each structure that gains. No step may lower any structure's Dice.

    Each pair is a reference and its held-out prediction.
    """
    trial, steps = _Trial(pairs, dataset_json), list[Step]()
    foreground = tuple(sorted({value for values in trial.structures for value in values}))
    dice, whole = trial.dice([]), trial.dice([foreground])
    if _is_improvement(dice, whole):
        steps, dice = [foreground], whole
    if len(trial.structures) == 1:
        return Choice(Postprocessing.of(steps), foreground_mean(dice))
    if sum(map(len, trial.structures)) > len(foreground):
        # Removing a component of one region also removes it from the regions that overlap it.
        for index, values in enumerate(map(tuple, trial.structures)):
            candidate = trial.dice([*steps, values])
            if _is_improvement(dice, candidate) and _means(candidate)[index] > _means(dice)[index]:
                steps, dice = [*steps, values], candidate
    elif (gains := _means(trial.dice(steps, each_alone=True)) > _means(dice)).any():
        steps += [tuple(values) for values, gain in zip(trial.structures, gains, strict=True) if gain]
        dice = trial.dice(steps)
    return Choice(Postprocessing.of(steps), foreground_mean(dice))
