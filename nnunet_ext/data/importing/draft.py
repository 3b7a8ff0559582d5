"""A table to edit, from a folder of DICOM files."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from ...core.csv_file import as_csv
from ...core.errors import InputError, some
from ...core.files import write_atomically
from ...scans.cases import files_below
from ...scans.dicom.catalogue import LABEL_MODALITIES, Entry, catalogue, read_header, volumes_by_frame
from ...scans.dicom.read_labels import read_structures
from ...scans.sources import blaming

# In the order of the columns. The first channel gives the grid, so the finest comes first.
CHANNELS = {"CT": "CT", "MR": "MR", "PT": "PET"}


def _frame_of(labels: Entry) -> str | None:
    rois = read_header(labels.paths[0], ["StructureSetROISequence"]).get("StructureSetROISequence")
    return rois[0].get("ReferencedFrameOfReferenceUID") if rois else labels.frame


def _structure_names(labels: Entry) -> Iterator[str]:
    """Without any that names the patient or a date, which no case but this one would have anyway."""
    words = [word for text in labels.patient for word in re.split(r"[\^ ,]", text) if len(word) > 2]
    private = re.compile("|".join([r"\d{6,}|\d+[./-]\d+[./-]\d+", *map(re.escape, words)]), re.IGNORECASE)
    with blaming("the labels", labels.paths[0]):
        names = [structure.name for structure in read_structures(labels.paths[0], {})]
    return (name for name in names if name.strip() and not private.search(name))


def _cells(series: Sequence[Entry], labels: Sequence[Entry], per_folder: Counter[Path]) -> dict[str, Path]:
    cells, seen = {}, Counter[str]()
    for entry in series:
        name, folders = CHANNELS.get(entry.modality, entry.modality), {path.parent for path in entry.paths}
        seen[name] += 1
        home = Path(os.path.commonpath(folders))
        has_own_folder = per_folder[home] == 1 or len(folders) > 1
        cells[f"image:{name}" + f"_{seen[name]}" * (seen[name] > 1)] = home if has_own_folder else entry.paths[0]
    for entry in labels:
        for name in _structure_names(entry):
            column = f"mask:{name}"
            seen[column.casefold()] += 1
            cells[column + f" ({seen[column.casefold()]})" * (seen[column.casefold()] > 1)] = entry.paths[0]
    return cells


def _cell(path: Path | None, table: Path) -> str:
    """With ./ in front, no path is taken for a formula or a number."""
    return f"./{Path(os.path.relpath(path.resolve(), table.resolve().parent)).as_posix()}" if path else ""


def write_draft(folder: Path, table: Path) -> list[str]:
    """A row for each frame of reference. Returns what the user should know."""
    if table.exists():
        raise InputError(f"{table} exists, and may have your edits. Give another name with -o.")
    entries, damaged = catalogue(files_below(folder))
    by_case = volumes_by_frame(sorted(entries, key=lambda entry: entry.paths[0].parent))
    if not by_case:
        raise InputError(f"{folder} holds no DICOM volume. For other formats, write a table of cases, and name that.")
    labels: dict[str | None, list[Entry]] = {}
    for entry in (entry for entry in entries if entry.modality in LABEL_MODALITIES):
        labels.setdefault(_frame_of(entry), []).append(entry)
    per_folder = Counter(above for own in by_case.values() for entry in own for above in entry.paths[0].parents)
    rows = [
        _cells(own, [entry for entry in labels.get(frame, ()) if entry.patient == patient], per_folder)
        for (patient, frame), own in by_case.items()
    ]
    counts = Counter(column for row in rows for column in row)
    columns = sorted(
        counts, key=lambda column: (column.startswith("mask"), column.startswith("mask") and -counts[column], column)
    )
    numbers = {patient: n for n, patient in enumerate(dict.fromkeys(patient for patient, _ in by_case), start=1)}
    lines = [
        [f"case_{number:04d}", str(numbers[patient]), *(_cell(row.get(column), table) for column in columns)]
        for number, ((patient, _), row) in enumerate(zip(by_case, rows, strict=True), start=1)
    ]
    table.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(table, as_csv([["case", "patient", *columns], *lines]))
    notes = [f"Wrote {table}: {len(rows)} cases of {len(numbers)} patients."]
    if repeated := [column for column in columns if re.fullmatch(r"image:.*_\d+", column)]:
        notes.append(
            f"Some cases have several series of one kind ({some(repeated)}). See that each column has one sequence."
        )
    return notes + [f"Left out: {cause}." for cause in list(damaged.values())[:5]]
