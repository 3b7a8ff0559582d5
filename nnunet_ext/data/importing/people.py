"""Carries the table's patients and sites into the dataset, and its patients into the split."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from ...core.csv_file import as_csv, read_csv
from ...core.errors import InputError
from ...core.files import read_json, write_atomically
from ...scans.case_table import Row
from ...store import folders
from ...store.split_file import DEFAULT_FOLDS, DEFAULT_SEED, read_record, split_path
from ..folds import balanced_split, save_split
from ..patients import DATASET_TABLE, patients_from_table
from .staging import CaseRecord

COLUMNS = ["case", "patient", "site"]


def _write_split(dataset: str, records: Mapping[str, CaseRecord], patients: Mapping[str, str]) -> str:
    """A stock trainer knows nothing of the table, and would put one patient's scans on both sides."""
    path, before = split_path(dataset), read_record(dataset)
    if path.exists() and (not before or before["held_out"]):
        return f"Your split stays as it is. `nnunet-ext split -d {dataset}` makes one by the table's patients."
    folds = len(read_json(path)) if path.exists() else min(DEFAULT_FOLDS, len(set(patients.values())))
    classes = {
        case: {name for names, voxels in record.counts if voxels for name in names} for case, record in records.items()
    }
    digests = {case: "".join(record.images).encode() for case, record in records.items()}
    try:
        save_split(dataset, balanced_split(patients, classes, digests, max(2, folds), before.get("seed", DEFAULT_SEED)))
    except InputError as error:
        return f"No split was written: {error}"
    return f"The split has {folds} folds, with each patient in one."


def record_people(folder: Path, records: Mapping[str, CaseRecord], rows: Mapping[str, Row]) -> Iterator[str]:
    """Yields what the user should know."""
    path, people = folder / DATASET_TABLE, {}
    if path.exists():
        _, lines = read_csv(path, lambda header: header[:3] == COLUMNS, ", ".join(COLUMNS))
        # Without the apostrophe that keeps a spreadsheet from running a cell.
        people = {line.cells[0]: [cell.removeprefix("'") for cell in line.cells[1:3]] for line in lines}
    for case in records.keys() & rows.keys():
        # Until it is said whose a case is, it is a patient of its own.
        patient, site = people.get(case, (case, ""))
        people[case] = [rows[case].cells.get("patient", patient), rows[case].cells.get("site", site)]
    if not (path.exists() or any({"patient", "site"} & row.cells.keys() for row in rows.values())):
        return
    write_atomically(path, as_csv([COLUMNS, *([case, *people.get(case, (case, ""))] for case in records)]))
    patients = patients_from_table(path, list(records), "")
    if len(set(patients.values())) < len(patients) and os.environ.get(folders.PREPROCESSED):
        yield _write_split(folder.name, records, patients)
