"""A split by patient, and when it may replace the one that a dataset has."""

import os
import shutil
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

from ..core.errors import InputError
from ..core.files import read_json, write_json
from ..store import folders
from ..store.model_folder import ModelFolder
from ..store.split_file import DEFAULT_SEED, record_path, split_path
from .balanced_folds import balanced_folds, balanced_share
from .duplicates import identical_scans


@dataclass(frozen=True)
class Split:
    folds: list[dict[str, list[str]]]
    patients: dict[str, str]
    held_out: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # With these it can be made again when cases are added.
    pattern: str | None = None
    seed: int = DEFAULT_SEED
    # By case, from a table.
    sites: dict[str, str] = field(default_factory=dict)


def folds_from(validation_sets: Sequence[Sequence[str]]) -> list[dict[str, list[str]]]:
    cases = {case for fold in validation_sets for case in fold}
    return [{"train": sorted(cases - set(fold)), "val": sorted(fold)} for fold in validation_sets]


def _members(folds: Sequence[Mapping[str, Any]]) -> list[tuple[set[str], set[str]]]:
    return [(set(fold["train"]), set(fold["val"])) for fold in folds]


def balanced_split(
    patients: Mapping[str, str],
    classes: Mapping[str, Collection[Any]],
    digests: Mapping[str, bytes],
    folds: int,
    seed: int,
    pattern: str | None = None,
    test_share: float = 0,
    held_out: Collection[str] = (),
) -> Split:
    """All by case. Cases with the same digest hold the same scan.

    The patients of `held_out` stay out of the folds. With a `test_share`, such patients are chosen here.
    """
    # An image that more cases share than a fold can hold is a template, not somebody's scan.
    copies = [names for names in identical_scans(digests) if len(names) <= max(2, len(patients) / folds)]
    joined = [names for names in copies if len({patients[name] for name in names}) > 1]
    for names in joined:
        same = {patients[name] for name in names}
        patients = {case: min(same) if patient in same else patient for case, patient in patients.items()}
    notes = [f"{' and '.join(names)} hold the same scan, so they count as one patient." for names in joined]
    tested = balanced_share(patients, classes, test_share, seed) if test_share else held_out
    test_patients = {patients[case] for case in tested if case in patients}
    in_folds = {case: patient for case, patient in patients.items() if patient not in test_patients}
    cross_validation = folds_from(balanced_folds(in_folds, classes, folds, seed))
    return Split(cross_validation, dict(patients), sorted(patients.keys() - in_folds.keys()), notes, pattern, seed)


def _require_nothing_depends_on(dataset: str, split: Split, changed: bool) -> None:
    raw_split = Path(os.environ.get(folders.RAW, ""), dataset, "splits_final.json")
    if raw_split.exists() and _members(read_json(raw_split)) != _members(split.folds):
        raise InputError(f"{raw_split} holds another split, which nnU-Net's planner insists on; move it away first.")
    for model in ModelFolder.trained_on(dataset) if changed and os.environ.get(folders.RESULTS) else ():
        if model.has_folds_of_the_split() or split.held_out:
            raise InputError(
                f"Folds of {model.name} were trained on the present split, so it stays. To change it, move "
                f"the results out of {model.path.parent} first."
            )


def save_split(dataset: str, split: Split) -> Path:
    """A different split that no result depends on is replaced, and kept beside the new one."""
    path = split_path(dataset)
    changed = not path.exists() or _members(read_json(path)) != _members(split.folds)
    _require_nothing_depends_on(dataset, split, changed)
    path.parent.mkdir(parents=True, exist_ok=True)
    if changed and path.exists():
        shutil.copyfile(path, path.with_name(f"{path.name}.{datetime.now():%Y-%m-%d_%H-%M-%S_%f}.bak"))
    recorded = ("patients", "held_out", "pattern", "seed", "sites")
    write_json(record_path(dataset), {key: getattr(split, key) for key in recorded})
    if changed:
        write_json(path, split.folds)
    return path
