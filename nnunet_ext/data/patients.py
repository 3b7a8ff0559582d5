"""Which patient and site each case belongs to, from a table or from the case names."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..core.csv_file import canonical, read_csv
from ..core.errors import InputError, some
from ..scans.case_table import PLACEHOLDERS
from ..scans.cases import composed
from ..store import folders

# Words that mark the number after them as a person's.
PERSON = r"(?i)(?<![a-z])(patient|pat|pt|p|subject|subj|sub|participant)[-_ ]?\d+$"
MAX_SCANS_PER_PATIENT, MIN_PATIENTS, MAX_NUMBERS = 12, 5, 4
UNKNOWN = (*PLACEHOLDERS, "none")
# In a raw dataset, from the table that it was imported from.
DATASET_TABLE = "patients.csv"


def _rows(path: Path, column: str) -> Iterator[tuple[int, str, str]]:
    """Line number, case, and the cell in `column`."""
    titles, lines = read_csv(path, lambda header: {"case", column} <= set(header), f"case and {column}")
    header = [canonical(title) for title in titles]
    if any(header.count(title) > 1 for title in ("case", column)):
        raise InputError(f"{path} has two columns named case or {column}; keep one of each.")
    for number, cells in lines:
        yield number, cells[header.index("case")], cells[header.index(column)]


def table_columns(path: Path) -> set[str]:
    """Which of `patient` and `site` it has."""
    known = {"patient", "site"}
    titles, _ = read_csv(path, lambda header: "case" in header and bool(known & {*header}), "case, and patient or site")
    return known & set(map(canonical, titles))


def dataset_table(dataset: str) -> Path | None:
    path = folders.root(folders.RAW) / dataset / DATASET_TABLE if os.environ.get(folders.RAW) else None
    return path if path and path.is_file() else None


def _cells_by_case(path: Path, column: str, cases: Sequence[str], file_ending: str) -> Iterator[tuple[int, str, str]]:
    """Line number, case and cell. Rows about other cases are passed over: the table may cover a test set too."""
    lookalikes: dict[str, list[str]] = {}
    for case in cases:
        lookalikes.setdefault(canonical(case), []).append(case)
    seen: dict[str, str] = {}
    for line, entry, cell in _rows(path, column):
        name = re.sub(f"{re.escape(file_ending)}$", "", entry, flags=re.IGNORECASE)
        matches = lookalikes.get(canonical(name)) or lookalikes.get(canonical(re.sub(r"_\d{4}$", "", name)), [])
        if len(matches) > 1 and name not in matches:
            raise InputError(f"{path}, line {line}: {entry!r} could be {' or '.join(matches)}; spell it exactly.")
        if not matches:
            continue
        case = name if name in matches else matches[0]
        yield line, case, cell
        if seen.setdefault(case, canonical(cell)) != canonical(cell):
            raise InputError(f"{path}, line {line}: {case} is listed under both {seen[case]} and {canonical(cell)}.")
    if missing := [case for case in cases if case not in seen]:
        raise InputError(f"{path} has no row for {some(missing)}; every case needs its {column}.")


def patients_from_table(path: Path, cases: Sequence[str], file_ending: str) -> dict[str, str]:
    patients = {}
    for line, case, patient in _cells_by_case(path, "patient", cases, file_ending):
        if canonical(patient) in UNKNOWN:
            raise InputError(f"{path}, line {line}: {case} has no patient; fill in every row.")
        patients[case] = canonical(patient)
    return {case: patients[case] for case in cases}


def sites_from_table(path: Path, cases: Sequence[str], file_ending: str) -> dict[str, str]:
    """Of the cases that have one, if there is such a column. Each site is spelt as it is first."""
    spellings, sites = dict[str, str](), {}
    for _, case, site in _cells_by_case(path, "site", cases, file_ending) if "site" in table_columns(path) else ():
        if canonical(site) not in UNKNOWN:
            # Without the apostrophe that keeps a spreadsheet from running a cell.
            sites[case] = spellings.setdefault(canonical(site), site.removeprefix("'"))
    return sites


def patients_from_names(pattern: str, cases: Sequence[str]) -> dict[str, str]:
    """The patient is what the pattern's groups capture, or its whole match if it has none."""
    try:
        matches = {case: re.search(composed(pattern), composed(case)) for case in cases}
    except re.error as error:
        raise InputError(f"--group-by {pattern!r} is not a regular expression: {error}.") from error
    patients = {case: "_".join(filter(None, m.groups() or [m[0]])) if m else "" for case, m in matches.items()}
    if missing := [case for case, patient in patients.items() if not patient]:
        raise InputError(f"--group-by {pattern!r} finds no patient in {some(missing)}.")
    return patients


def repeat_scan_pattern(cases: Sequence[str]) -> str | None:
    """A pattern for `patients_from_names`, if the names plainly show repeat scans, as `patient001_frame12` does.

    The patient is a name up to its first number, or up to a later one if the first is shared as a site's would be.
    """
    for numbers in range(1, MAX_NUMBERS + 1):
        pattern = rf"^(?:\D*\d+(?!\d)){{{numbers}}}|.+"
        scans = Counter(patients_from_names(pattern, cases).values())
        repeated = [patient for patient, count in scans.items() if count > 1]
        are_people = len(scans) > 1 and all(re.search(PERSON, patient) for patient in repeated)
        if repeated and (are_people or (len(scans) >= MIN_PATIENTS and max(scans.values()) <= MAX_SCANS_PER_PATIENT)):
            return pattern
    return None
