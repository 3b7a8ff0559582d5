"""What `compare` and `evaluate` write: one page, and its tables as CSV and LaTeX."""

import io
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib.style
from matplotlib.figure import Figure

from ..core.csv_file import is_blank
from ..core.files import write_json
from . import figures
from .comparison import Comparison
from .lesions import MATCH_IOU
from .readable_tables import COSTS, MODELS, SETUPS, for_reading
from .report.page import Page, Section, write_page
from .report.pictures import embedded
from .study_tables import (
    ALL_LABELS,
    COUNTS,
    DISTANCES,
    LESION_COLUMNS,
    VOLUME_COLUMNS,
    case_table,
    label_table,
    model_table,
    of_each_model,
    site_table,
)
from .tables import Table
from .worst_cases import worst_cases


def _plots(plots: Mapping[str, Figure]) -> dict[str, str]:
    sources = {}
    for title, figure in plots.items():
        figure.savefig(content := io.BytesIO(), format="png", dpi=150)
        sources[title] = embedded(content, "png")
    return sources


@dataclass(frozen=True)
class StudyReport:
    comparison: Comparison
    models: Table
    labels: Table
    sites: Table
    cases: Table

    @staticmethod
    def of(comparison: Comparison) -> "StudyReport":
        return StudyReport(
            comparison,
            model_table(comparison),
            of_each_model(comparison, lambda entry: label_table(entry.scores)),
            of_each_model(comparison, lambda entry: site_table(comparison, entry)),
            of_each_model(comparison, lambda entry: case_table(entry.scores)),
        )

    def _of_labels(self, *columns: str) -> Table:
        """The mean of labels only where it adds something."""
        has_mean = len(self.comparison.scorer.structures) > 1 and columns != VOLUME_COLUMNS
        rows = [row for row in self.labels.rows if has_mean or row[1] != ALL_LABELS]
        return for_reading(Table(self.labels.columns, rows), [*self._model_column, "label", *columns])

    @property
    def _model_column(self) -> list[str]:
        return ["model"] if len(self.comparison.entries) > 1 else []

    @property
    def _readable_sites(self) -> Table:
        return for_reading(
            self.sites, [*self._model_column, "site", "cases", "patients", "dice", *DISTANCES, *LESION_COLUMNS]
        )

    def print(self) -> None:
        if self.comparison.runs:
            for_reading(self.models, SETUPS).print()
        else:
            self._of_labels("dice", "iou", *DISTANCES, *LESION_COLUMNS).print()
        if self.sites.rows:
            self._readable_sites.print()
        for_reading(self.models, [*MODELS, *COSTS]).print()

    def _overview(self) -> Section:
        comparison, entries = self.comparison, self.comparison.entries
        tables, notes = [for_reading(self.models, [*MODELS, *COSTS])], list(comparison.notes)
        plots = {
            "Dice by class": figures.per_class(comparison, "dice", "Dice"),
            "HD95 by class": figures.per_class(comparison, "hd95", "HD95, mm"),
        }
        notes.append(
            "Scores are averaged over cases and then over classes. No interval covers what another seed would change."
        )
        notes.append(f"NSD is at {comparison.scorer.tolerance:g} mm.")
        if len(entries) > 1:
            notes.insert(0, f"The baseline is {entries[0].title}.")
        if comparison.runs:
            tables.append(for_reading(self.models, SETUPS))
            notes.append("Scores are from each fold's validation. GPU memory is an estimate.")
            plots["Learning curves"] = figures.learning_curves(comparison)
            plots["Dice against cost"] = figures.dice_against_cost(comparison)
        return Section("", tables, notes, _plots(plots))

    def _sections(self) -> Iterator[Section]:
        yield self._overview()
        lines = "The reference is solid and the prediction dashed. Press and hold a picture to hide the outlines."
        of_best = ["The cases are chosen by the model with the highest Dice."] * (len(self.comparison.entries) > 1)
        yield Section("Cases", notes=[lines, *of_best], cases=worst_cases(self.comparison))
        if self.sites.rows:
            yield Section("By site", [self._readable_sites], ["A small site's interval comes out too narrow."])
        matching = (
            f"A lesion is a connected part of at least {self.comparison.scorer.min_lesion:g} mm³. It is found if one "
            f"predicted lesion overlaps it with an IoU of {MATCH_IOU:g} or more. In lesion-wise Dice, each missed or "
            "false lesion scores 0. Counts, volumes and F1 are of all cases together, "
            "and of all labels in their mean's row."
        )
        yield Section("By lesion", [self._of_labels(*LESION_COLUMNS)], [matching])
        whole = (
            "A structure that only one side has is wholly missed or spurious. It scores a Dice of 0, and the image's "
            "diagonal as its distance. One that is absent from both sides is left out of the means."
        )
        yield Section("By class", [self._of_labels("dice", "iou", *DISTANCES, *COUNTS)], [whole])
        limits = (
            "Prediction minus reference, in the cases where either has the structure. The limits of agreement, dashed "
            "in the plots, lie 1.96 standard deviations from the bias."
        )
        plot = _plots(
            {f"Bland-Altman plot of {name}": each for name, each in figures.bland_altman(self.comparison).items()}
        )
        yield Section("Volumes", [self._of_labels(*VOLUME_COLUMNS)], [limits], plot)

    # nnU-Net's progress plot leaves its own huge fonts set for the whole process.
    @matplotlib.style.context(["default", {"text.parse_math": False}])
    def _write(self, folder: Path, by_case: Mapping[str, Table]) -> Path:
        page = Page(self.comparison.title, self.comparison.verdict, list(self._sections()))
        tables = {"models.csv": self.models, "labels.csv": self.labels, "sites.csv": self.sites, **by_case}
        latex = {"models.tex": for_reading(self.models, [*MODELS, *COSTS]), "labels.tex": self.labels}
        return write_page(page, folder / "report.html", tables, latex)

    def write_cross_validation(self, folder: Path) -> Path:
        return self._write(folder, {"cases.csv": self.cases})

    def _summary(self, title: str) -> dict[str, Any]:
        *labels, mean = (
            {key: None if is_blank(cell) else cell for key, cell in zip(self.labels.columns[1:], row[1:], strict=True)}
            for row in self.labels.rows
            if row[0] == title
        )
        return {"miou": mean["iou"], "mean": mean, "labels": labels}

    def write_test_set(self, folder: Path) -> Path:
        """The folder may be that of the predictions, which has a `cases.csv` and nnU-Net's `summary.json`."""
        metrics = Table([*self.cases.columns[1:], "model"], [[*row[1:], row[0]] for row in self.cases.rows])
        path, (first, *others) = self._write(folder, {"metrics.csv": metrics}), self.comparison.entries
        scorer = self.comparison.scorer
        summary: dict[str, Any] = {
            "cases": len(first.scores),
            "nsd_tolerance_mm": scorer.tolerance,
            "min_lesion_mm3": scorer.min_lesion,
        }
        summary |= self._summary(first.title)
        if others:
            summary |= {"other_models": {entry.title: self._summary(entry.title) for entry in others}}
        write_json(folder / "metrics_summary.json", summary)
        return path
