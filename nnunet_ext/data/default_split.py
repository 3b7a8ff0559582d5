"""The split that a fold uses: the dataset's own, or a new one that keeps each patient on one side."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from nnunetv2.utilities.crossval_split import generate_crossval_split

from ..compat.datasets import load_case, open_dataset
from ..core.errors import InputError, some
from ..core.files import read_json, write_json
from ..store.model_folder import ModelFolder
from ..store.preprocessed import PreprocessedData
from ..store.split_file import DEFAULT_FOLDS, DEFAULT_SEED, FoldCases, read_record, split_path
from .folds import balanced_split, save_split
from .patients import dataset_table, patients_from_names, patients_from_table, repeat_scan_pattern


def _known_patients(data: PreprocessedData, pattern: str | None) -> tuple[dict[str, str], str | None]:
    """By a pattern that the user gave, by the imported table, or by what the names show. And any pattern used."""
    if not pattern and (table := dataset_table(data.dataset)):
        patients = patients_from_table(table, data.names, "")
        if len(set(patients.values())) < len(patients):
            return patients, None
    pattern = pattern or repeat_scan_pattern(data.names)
    return patients_from_names(pattern, data.names) if pattern else {}, pattern


def _write_grouped(
    data: PreprocessedData, patients: Mapping[str, str], pattern: str | None, folds: int, record: Mapping[str, Any]
) -> str:
    """From the preprocessed data alone, so that folds which start together, on any machine, write the same."""
    source = f"the pattern {pattern} in their names" if pattern else "the table that they were imported from"
    if (count := len(set(patients.values()))) < folds:
        rule = f" --group-by '{pattern}'" if pattern else ""
        raise InputError(
            f"The cases of {data.dataset} show {count} patients, too few for {folds} folds. Run `nnunet-ext "
            f"split -d {data.dataset}{rule} --folds N`."
        )
    cases, digests = open_dataset(data.folder, data.names), {}
    for name in data.names:
        image = load_case(cases, name).image
        middle = np.asarray(image[:, image.shape[1] // 2])
        digests[name] = hashlib.sha256(middle.tobytes()).digest() if middle.min() < middle.max() else b""
    classes = {name: {str(label) for label in facts.blobs} for name, facts in data.facts.items()}
    seed, held_out = record.get("seed", DEFAULT_SEED), record.get("held_out", ())
    split = balanced_split(patients, classes, digests, folds, seed, pattern, held_out=held_out)
    save_split(data.dataset, split)
    return (
        f"Wrote a split of {len(patients)} cases that keeps each of {len(set(split.patients.values()))} patients in "
        f"one fold, going by {source}. `nnunet-ext split` makes another."
    )


def _is_nnunets_default(split: Sequence[FoldCases], cases: Sequence[str]) -> bool:
    return len(cases) >= DEFAULT_FOLDS and split == generate_crossval_split(list(cases), n_splits=DEFAULT_FOLDS)


def _leaking_patients(split: Sequence[FoldCases], patients: Mapping[str, str]) -> set[str]:
    return {p for fold in split for p in {patients[c] for c in fold["train"]} & {patients[c] for c in fold["val"]}}


def ensure_split(data: PreprocessedData, log: Callable[[str], Any]) -> list[FoldCases]:
    """A split that was made by a rule is made again for new cases, unless a trained fold depends on it."""
    dataset, path = data.dataset, split_path(data.dataset)
    split, record = (read_json(path), read_record(dataset)) if path.exists() else ([], {})
    listed = sorted({case for fold in split for case in (*fold["train"], *fold["val"])})
    is_default = not split or (not record and _is_nnunets_default(split, listed))
    if record and record.get("patients", {}).keys() - set(record["held_out"]) != set(listed):
        # It belongs to a split that has been replaced by hand.
        record = {}
    unused = sorted(set(data.names) - {*listed, *record.get("held_out", ())})
    lost = sorted(set(listed) - set(data.names))
    can_be_remade = is_default or record.get("pattern")
    patients, pattern = _known_patients(data, record.get("pattern")) if can_be_remade else ({}, None)
    leaks = _leaking_patients(split, patients) if patients and is_default and not lost else set()
    is_outdated = lost or (unused and (is_default or record))
    has_results = split and any(model.has_folds_of_the_split() for model in ModelFolder.trained_on(dataset))
    if (is_outdated or leaks) and not has_results and can_be_remade:
        if patients:
            log(_write_grouped(data, patients, pattern, len(split) or DEFAULT_FOLDS, record))
        elif len(data.names) < DEFAULT_FOLDS:
            raise InputError(
                f"{dataset} has {len(data.names)} cases, too few for {DEFAULT_FOLDS} folds. Run `nnunet-ext split -d "
                f"{dataset} --group-by '.+' --folds {len(data.names)}`."
            )
        else:
            write_json(path, generate_crossval_split(data.names, n_splits=DEFAULT_FOLDS))
        return read_json(path)
    if is_outdated:
        change = f"names {some(lost)}, which the preprocessed data lacks" if lost else f"lacks {some(unused)}"
        first = "Move the trained models out of its results folder, and run" if has_results else "Run"
        raise InputError(f"The split of {dataset} {change}. {first} `nnunet-ext split -d {dataset}` again.")
    if unused:
        log(f"Your splits_final.json leaves out {some(unused)}.")
    if leaks:
        log(
            f"nnU-Net's default split has {len(leaks)} patients on both sides, so validation Dice is too high. It "
            "stays because folds were trained on it; move those away for a split by patient."
        )
    return split
