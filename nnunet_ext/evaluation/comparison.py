"""Models' scores on the same cases, and what can be said of their differences."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import isnan

from .case_scans import ScanOf
from .cohort import Cohort
from .folder_scores import CaseScores, Pair, Scorer, as_array
from .statistics import LEVEL, Patients, foreground_mean, holm
from .trained_runs import TrainedRun


@dataclass(frozen=True)
class Difference:
    """In Dice, from the baseline."""

    mean: float
    interval: tuple[float, float]
    # Holm-corrected.
    p_value: float


@dataclass(frozen=True)
class Entry:
    title: str
    # By case.
    files: Mapping[str, Pair]
    scores: CaseScores
    dice_interval: tuple[float, float]
    is_paired: bool = True
    # Only a cross-validation has one.
    run: TrainedRun | None = None
    difference: Difference | None = None

    @staticmethod
    def of(title: str, files: Mapping[str, Pair], scorer: Scorer, cohort: Cohort) -> "Entry":
        scores = scorer.score_files(files)
        return Entry(title, files, scores, cohort.patients(list(files)).interval(as_array(scores, "dice")))

    def mean(self, measure: str) -> float:
        return foreground_mean(as_array(self.scores, measure))


@dataclass(frozen=True)
class Comparison:
    title: str
    scorer: Scorer
    # The baseline comes first.
    entries: Sequence[Entry]
    cohort: Cohort
    scan_of: ScanOf
    notes: Sequence[str]

    @property
    def runs(self) -> dict[str, TrainedRun]:
        """By title. A test set has none."""
        return {entry.title: entry.run for entry in self.entries if entry.run}

    @property
    def verdict(self) -> str:
        baseline, cases = self.entries[0].title, len(self.entries[0].scores)
        rivals = [(entry.title, entry.difference) for entry in self.entries if entry.difference]
        if isnan(self.entries[0].mean("dice")):
            return f"Neither the references nor the predictions of {baseline} hold any structure."
        if not rivals and not self.runs:
            low, high = self.entries[0].dice_interval
            return f"Dice is {self.entries[0].mean('dice'):.3f} ({low:.3f} to {high:.3f}) on {cases} cases."
        if not rivals:
            return f"There is nothing to choose from: no other model is validated on the same split as {baseline}."
        if better := [(title, d) for title, d in rivals if d.mean > 0 and d.p_value < LEVEL]:
            title, best = max(better, key=lambda rival: rival[1].mean)
            return f"Use {title}: its Dice is {best.mean:.3f} above that of {baseline} (p = {best.p_value:.2g})."
        if alike := [title for title, d in rivals if d.p_value >= LEVEL]:
            return f"These {cases} cases cannot tell {' or '.join(alike)} apart from {baseline}."
        return f"Use {baseline}: its Dice is above that of every model compared with it."


def with_differences(entries: Sequence[Entry], patients: Patients) -> list[Entry]:
    baseline = as_array(entries[0].scores, "dice")
    rivals = {index: as_array(entry.scores, "dice") for index, entry in enumerate(entries) if index and entry.is_paired}
    p_values = holm([patients.p_value(dice, baseline) for dice in rivals.values()])
    differences = {
        index: Difference(foreground_mean(dice) - foreground_mean(baseline), patients.interval(dice, baseline), p_value)
        for (index, dice), p_value in zip(rivals.items(), p_values, strict=True)
    }
    return [replace(entry, difference=differences.get(index)) for index, entry in enumerate(entries)]
