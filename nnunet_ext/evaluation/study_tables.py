"""A comparison's tables: by model, by label, by site and by case."""

from collections.abc import Callable, Sequence
from dataclasses import astuple

import numpy as np

from .comparison import Comparison, Entry
from .folder_scores import MEASURES, CaseScores, as_array
from .statistics import foreground_mean, limits_of_agreement
from .tables import Cell, Table
from .trained_runs import Setup

AVERAGED = MEASURES[:6]
DISTANCES = ("hd95", "nsd", "assd")
COUNTS = ("cases", "missed", "spurious", "absent")
LESION_COUNTS = ("lesions_found", "lesions_missed", "lesions_false")
LESION_COLUMNS = (*LESION_COUNTS, "false_volume_ml", "lesion_f1", "lesion_dice")
VOLUME_COLUMNS = ("volume_bias_ml", "volume_lower_limit_ml", "volume_upper_limit_ml")
ALL_LABELS = "mean of labels"


def case_table(scores: CaseScores) -> Table:
    rows = [[case, label, *astuple(each)] for case, labels in scores.items() for label, each in labels.items()]
    return Table(["case", "label", *MEASURES], rows)


def volumes_ml(scores: CaseScores, name: str) -> tuple[np.ndarray, np.ndarray]:
    """The reference's and the prediction's, in the cases where either has the structure."""
    both = np.array([(case[name].volume_reference, case[name].volume_prediction) for case in scores.values()]) / 1000
    true, found = both[both.any(1)].T
    return true, found


class _Summaries:
    """Each takes the indices of the structures to sum up."""

    def __init__(self, scores: CaseScores) -> None:
        self._arrays = {measure: as_array(scores, measure) for measure in MEASURES}

    def means(self, measures: Sequence[str], which: Sequence[int] | slice) -> list[Cell]:
        return [foreground_mean(self._arrays[measure][:, which]) for measure in measures]

    def counts(self, which: Sequence[int] | slice) -> list[Cell]:
        true, found = (self._arrays[measure][:, which] > 0 for measure in ("volume_reference", "volume_prediction"))
        return [int(kind.sum()) for kind in (true | found, true & ~found, ~true & found, ~true & ~found)]

    def lesions(self, which: Sequence[int] | slice) -> list[Cell]:
        """F1 is that of all the cases' lesions together."""
        found, missed, false = (int(self._arrays[measure][:, which].sum()) for measure in LESION_COUNTS)
        f1 = 2 * found / (2 * found + missed + false) if found + missed + false else np.nan
        false_ml = float(self._arrays["false_volume"][:, which].sum()) / 1000
        return [found, missed, false, false_ml, f1, *self.means(["lesion_dice"], which)]


def label_table(scores: CaseScores) -> Table:
    """A row for each structure, and last their mean, whose `iou` is the mIoU."""
    summaries, rows = _Summaries(scores), []

    def row(label: str, which: Sequence[int] | slice) -> list[Cell]:
        return [label, *summaries.means(AVERAGED, which), *summaries.counts(which), *summaries.lesions(which)]

    for index, label in enumerate(next(iter(scores.values()))):
        true, found = volumes_ml(scores, label)
        rows.append([*row(label, [index]), *limits_of_agreement(found - true)])
    rows.append([*row(ALL_LABELS, slice(None)), *[None] * len(VOLUME_COLUMNS)])
    return Table(["label", *AVERAGED, *COUNTS, *LESION_COLUMNS, *VOLUME_COLUMNS], rows)


def site_table(comparison: Comparison, entry: Entry) -> Table:
    rows: list[list[Cell]] = []
    for site, cases in comparison.cohort.by_site(list(entry.scores)).items():
        scores, patients = {case: entry.scores[case] for case in cases}, comparison.cohort.patients(cases)
        summaries, interval = _Summaries(scores), patients.interval(as_array(scores, "dice"))
        dice, *distances = summaries.means(["dice", *DISTANCES], slice(None))
        rows.append([site, len(cases), patients.count, dice, *interval, *distances, *summaries.lesions(slice(None))])
    return Table(["site", "cases", "patients", "dice", "dice_low", "dice_high", *DISTANCES, *LESION_COLUMNS], rows)


def of_each_model(comparison: Comparison, table_of: Callable[[Entry], Table]) -> Table:
    tables = [(entry.title, table_of(entry)) for entry in comparison.entries]
    return Table(["model", *tables[0][1].columns], [[title, *row] for title, table in tables for row in table.rows])


def _model_row(entry: Entry) -> list[Cell]:
    difference, run = entry.difference, entry.run
    paired = [difference.mean, *difference.interval, difference.p_value] if difference else [None] * 4
    costs = [run.hours_per_fold, run.memory_gib(), run.parameters / 1e6, *run.setup] if run else []
    dice = entry.mean("dice"), *entry.dice_interval
    return [entry.title, len(entry.scores), *dice, *paired, *map(entry.mean, DISTANCES), *costs]


def model_table(comparison: Comparison) -> Table:
    columns = ["model", "cases", "dice", "dice_low", "dice_high", "difference", "difference_low", "difference_high"]
    columns += ["p_holm", *DISTANCES]
    if comparison.runs:
        columns += ["hours_per_fold", "gpu_gib_estimate", "million_parameters", *Setup._fields]
    return Table(columns, [_model_row(entry) for entry in comparison.entries])
