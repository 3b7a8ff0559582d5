"""nnU-Net's `splits_final.json`, and the record beside it of patients and held-out cases."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..core.errors import InputError, some
from ..core.files import read_json
from . import folders

DEFAULT_FOLDS, DEFAULT_SEED = 5, 12345
# One fold's `train` and `val` cases.
FoldCases = Mapping[str, Sequence[str]]


def split_path(dataset: str) -> Path:
    return folders.root(folders.PREPROCESSED) / dataset / "splits_final.json"


def record_path(dataset: str) -> Path:
    return split_path(dataset).with_name("splits_record.json")


def read_record(dataset: str) -> dict[str, Any]:
    """Empty unless we wrote the split."""
    return read_json(record_path(dataset)) if record_path(dataset).exists() else {}


def require_fold(dataset: str, fold: int | str) -> None:
    """nnU-Net would answer an unknown fold with a random split, which ignores patients."""
    path = split_path(dataset)
    folds = len(read_json(path)) if path.exists() else DEFAULT_FOLDS
    if fold != "all" and fold not in range(folds):
        raise InputError(f"The split of {dataset} has no fold {fold}; use {', '.join(map(str, range(folds)))} or all.")


def require_same_split(recorded: FoldCases, current: FoldCases, fold_folder: Path) -> None:
    changes = [
        f"{part} {verb} {some(sorted(cases))}"
        for part in ("train", "val")
        for verb, cases in (
            ("gained", {*current[part]} - {*recorded[part]}),
            ("lost", {*recorded[part]} - {*current[part]}),
        )
        if cases
    ]
    if changes:
        raise InputError(
            f"The split changed after {fold_folder} was started ({'; '.join(changes)}): restore splits_final.json, "
            "or move that folder away to train the fold anew."
        )


def own_test_set(dataset: str) -> set[str]:
    """From `--test-share`. The record has no patients of a published one."""
    return held_out_cases(dataset) & read_record(dataset).get("patients", {}).keys()


def held_out_cases(dataset: str) -> set[str]:
    """A test set, which fold `all` must leave out too, unless the split file has since taken it in."""
    if not (record_path(dataset).exists() and split_path(dataset).exists()):
        return set()
    in_folds = {case for fold in read_json(split_path(dataset)) for case in fold["train"] + fold["val"]}
    return set(read_json(record_path(dataset))["held_out"]) - in_folds
