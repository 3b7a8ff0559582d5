"""Compares folders of predictions on a test set."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ..core.errors import InputError
from ..core.files import read_json
from ..data.patients import DATASET_TABLE
from ..inference.output_folder import read_predictions
from ..scans.meanings import moved_name
from .case_scans import ScanOf, predicted_scans, scans_in
from .cohort import Cohort
from .comparison import Comparison, Entry, with_differences
from .folder_scores import Scorer

MAX_FOLDERS = 20


def _titles(folders: Sequence[Path]) -> list[str]:
    """Their names, with as much of their paths as tells them apart."""
    paths = [Path(os.path.normpath(folder.absolute())) for folder in folders]
    if len({path.resolve() for path in paths}) < len(paths):
        raise InputError("A folder of predictions is named twice.")
    if len({path.name for path in paths}) == len(paths):
        return [path.name for path in paths]
    return [str(path.relative_to(os.path.commonpath([each.parent for each in paths]))) for path in paths]


def _require_same_meanings(folders: Sequence[Path], scorer: Scorer) -> None:
    for folder in folders:
        own = read_json(folder / "dataset.json") if (folder / "dataset.json").exists() else None
        if own and (moved := moved_name({"labels": own.get("labels", {})}, {"labels": scorer.dataset_json["labels"]})):
            raise InputError(f"The dataset.json in {folder} gives its labels other values ({moved}).")


def _cohort(references: Path, cases: Sequence[str], table: Path | None, pattern: str | None, ending: str) -> Cohort:
    given = Cohort.of_table(table, cases, ending) if table else Cohort()
    beside = Cohort.of_found_table(references.absolute().parent / DATASET_TABLE, cases, ending)
    by_names = Cohort.of_names(cases, pattern)
    if pattern:
        return by_names.failing_that(given).failing_that(beside)
    return given.failing_that(beside.of_repeat_scans()).failing_that(by_names).failing_that(beside)


def _scans(references: Path, predictions: Path, images: Path | None, scorer: Scorer) -> ScanOf:
    if images:
        return scans_in(images, scorer.dataset_json)
    references = references.absolute()
    if references.name.startswith("labels"):
        with suppress(InputError):
            return scans_in(references.with_name(references.name.replace("labels", "images", 1)), scorer.dataset_json)
    return predicted_scans(read_predictions(predictions), scorer.dataset_json)


def compare_folders(
    references: Path,
    predictions: Sequence[Path],
    scorer: Scorer,
    table: Path | None = None,
    pattern: str | None = None,
    images: Path | None = None,
) -> Comparison:
    """The first of `predictions` is the baseline. `table` and `pattern` tell each case's patient."""
    if len(predictions) > MAX_FOLDERS:
        raise InputError(f"{len(predictions)} folders of predictions are past the limit of {MAX_FOLDERS}.")
    titles, files = _titles(predictions), [scorer.pair_folders(references, folder) for folder in predictions]
    _require_same_meanings(predictions, scorer)
    cases = list(files[0])
    cohort = _cohort(references, cases, table, pattern, scorer.ending)
    scans = _scans(references, predictions[0], images, scorer)
    entries = [Entry.of(title, own, scorer, cohort) for title, own in zip(titles, files, strict=True)]
    title = "/".join(references.resolve().parts[-2:])
    return Comparison(
        title, scorer, with_differences(entries, cohort.patients(cases)), cohort, scans, list(cohort.notes(cases))
    )
