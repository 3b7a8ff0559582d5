"""Compares the trained models of a dataset on the cases that they share."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..core.errors import InputError
from ..core.files import read_json
from ..data.patients import dataset_table
from ..planning.trainer_lookup import STOCK_TRAINER
from ..store import folders
from ..store.model_folder import ModelFolder
from ..store.preprocessed import TRUTHS
from ..store.split_file import read_record
from .case_scans import raw_scans
from .cohort import Cohort
from .comparison import Comparison, Entry, with_differences
from .defaults import MIN_LESION_MM3, NSD_TOLERANCE_MM
from .folder_scores import Scorer
from .trained_runs import TrainedRun, read_run


def _titles(runs: Sequence[TrainedRun]) -> list[str]:
    """The trainer, and the plans or configuration only where it has several."""
    parts, titles = [run.folder.parts for run in runs], []
    for own in parts:
        alike = [other for other in parts if other[0] == own[0]]
        titles.append(" ".join(part for i, part in enumerate(own) if not i or any(o[i] != part for o in alike)))
    return titles


def _matches(run: TrainedRun, name: str) -> bool:
    return f"{run.name}__".startswith(f"{name}__")


def find_runs(dataset: str, names: Sequence[str], baseline: str | None) -> tuple[list[TrainedRun], list[str]]:
    """The baseline first, and a note on each model that has no results."""
    found = {folder.name: read_run(folder) for folder in ModelFolder.trained_on(dataset)}
    runs = [run for run in found.values() if run]
    if not runs:
        raise InputError(f"No model of {dataset} has a validated fold; train some with `nnunet-ext crossval`.")
    for name in [*names, *([baseline] if baseline else [])]:
        count = sum(_matches(run, name) for run in runs)
        if not count or (name == baseline and count > 1):
            raise InputError(f"{name} names {count} models. Those with results are {', '.join(r.name for r in runs)}.")

    def rank(run: TrainedRun) -> tuple:
        preferred = (baseline or "", f"{STOCK_TRAINER}__nnUNetPlans__3d_fullres", STOCK_TRAINER, "nnUNetTrainerExt")
        return *(not _matches(run, name) for name in preferred), run.folder.parts

    chosen = [run for run in runs if not names or any(_matches(run, name) for name in [*names, baseline or ""])]
    return sorted(chosen, key=rank), [f"{name} has no validated fold yet." for name, run in found.items() if not run]


def require_same_labels(runs: Sequence[TrainedRun], scorer: Scorer) -> None:
    for run in runs:
        if list(run.labels.values()) != list(scorer.labels.label_dict.values()):
            raise InputError(f"{run.name} was trained on other labels than dataset.json has; pick others with -m.")


def _cohort(dataset: str, cases: Sequence[str], table: Path | None, ending: str) -> Cohort:
    given = Cohort.of_table(table, cases, ending) if table else Cohort()
    imported, record = Cohort.of_found_table(dataset_table(dataset), cases, ending), read_record(dataset)
    of_split = Cohort(record.get("patients", {}), record.get("sites", {}))
    return given.failing_that(of_split).failing_that(imported.of_repeat_scans()).failing_that(Cohort.of_names(cases))


def compare_models(
    dataset: str,
    names: Sequence[str],
    baseline: str | None = None,
    tolerance: float = NSD_TOLERANCE_MM,
    min_lesion: float = MIN_LESION_MM3,
    table: Path | None = None,
) -> Comparison:
    """`names` and `baseline` are model folders' names, or their first parts. No `names` means every model."""
    preprocessed = folders.root(folders.PREPROCESSED) / dataset
    runs, notes = find_runs(dataset, names, baseline)
    scorer = Scorer(read_json(preprocessed / "dataset.json"), tolerance, min_lesion)
    require_same_labels(runs, scorer)
    paired: list[TrainedRun] = []
    shared = set(runs[0].predictions)
    for run in runs:
        if all(run.shares_split_with(other) for other in paired) and shared & run.predictions.keys():
            paired.append(run)
            shared &= run.predictions.keys()
    cohort = _cohort(dataset, sorted({case for run in runs for case in run.predictions}), table, scorer.ending)
    notes += [
        f"{run.name} has scans of one patient in different folds, so its Dice is too high."
        for run in runs
        if run.splits_a_patient(cohort.patient_of)
    ]
    entries = []
    for run, title in zip(runs, _titles(runs), strict=True):
        is_paired, predictions = any(run is other for other in paired), run.predictions
        cases = sorted(shared if is_paired else predictions)
        files = {case: (preprocessed / TRUTHS / (case + scorer.ending), predictions[case]) for case in cases}
        entries.append(replace(Entry.of(title, files, scorer, cohort), is_paired=is_paired, run=run))
        if not is_paired:
            notes.append(f"{title} has another split or other folds, so it is scored on its own cases and not tested.")
        elif len(cases) < len(predictions):
            notes.append(
                f"{title} is scored on the {len(cases)} of its {len(predictions)} cases that all models share."
            )
    if np.isnan(entries[0].mean("dice")):
        raise InputError("Neither the shared cases nor their predictions hold any foreground.")
    entries, scans = with_differences(entries, cohort.patients(sorted(shared))), raw_scans(dataset, scorer.dataset_json)
    return Comparison(dataset, scorer, entries, cohort, scans, [*notes, *cohort.notes(sorted(shared))])
