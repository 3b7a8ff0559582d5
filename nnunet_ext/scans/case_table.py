"""The table that says which files make each case."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..core.csv_file import Line, canonical, read_csv
from ..core.errors import InputError
from .cases import composed
from .structures import plain

PLAIN_COLUMNS = ("case", "patient", "site", "labels")
# In a cell of labels: somebody has looked, and there is nothing to draw.
ABSENT = "none"
PLACEHOLDERS = {"", "-", "?", "na", "n/a", "#n/a", "nan", "null", "unknown"}
CASE_NAME, MAX_CASES = r"\w([\w .+()-]{0,99}(?<![ .]))?", 100_000


@dataclass(frozen=True)
class Row:
    line: int
    case: str
    # By column, as `CaseTable` spells them. Empty cells are left out.
    cells: dict[str, str]


@dataclass(frozen=True)
class CaseTable:
    path: Path
    columns: list[str]
    other_columns: list[str]
    rows: list[Row]

    def _named(self, kind: str) -> list[str]:
        return [column.removeprefix(kind) for column in self.columns if column.startswith(kind)]

    @property
    def channels(self) -> list[str]:
        return self._named("image:")

    @property
    def masks(self) -> list[str]:
        return self._named("mask:")

    def file(self, row: Row, column: str) -> Path:
        """Tables that were made on Windows have backslashes."""
        if column not in row.cells:
            raise InputError(f"its cell under {column} is empty")
        return self.path.parent / Path(row.cells[column].replace("\\", "/")).expanduser()


def _column(title: str) -> str | None:
    if named := re.fullmatch(r"(image|mask)\s*:\s*(\S.*)", " ".join(composed(title).split()), re.IGNORECASE):
        return f"{named[1].lower()}:{named[2]}"
    return canonical(title) if canonical(title) in PLAIN_COLUMNS else None


def _is_header(cells: Sequence[str]) -> bool:
    return "case" in cells and any(re.match(r"image ?:", cell) for cell in cells)


def _row(path: Path, line: Line, columns: Sequence[str | None]) -> Row:
    if any(line.cells[len(columns) :]):
        raise InputError(f"{path}, line {line.number}: it has more cells than the header. Quote any that hold a comma.")
    cells = {
        column: cell
        for column, cell in zip(columns, line.cells, strict=False)
        if column and canonical(cell) not in PLACEHOLDERS
    }
    # A spreadsheet may save the case 7 as 7.0.
    case = re.sub(r"^(\d+)[.,]0{1,2}$", r"\1", " ".join(composed(cells.get("case", "")).split()))
    if cells and not re.fullmatch(CASE_NAME, case):
        raise InputError(
            f"{path}, line {line.number}: the case {case!r} cannot name a file. Use up to 100 letters, digits, _ and -."
        )
    return Row(line.number, case, cells)


def read_case_table(path: Path) -> CaseTable:
    titles, lines = read_csv(path, _is_header, "case and image:CHANNEL")
    columns = [_column(title) for title in titles]
    known = [column for column in columns if column]
    if twice := [column for column in known if [plain(other) for other in known].count(plain(column)) > 1]:
        raise InputError(f"{path} has two columns named {twice[0]}; give each its own name.")
    below = (line for line in lines if [canonical(cell) for cell in line.cells] != list(map(canonical, titles)))
    rows = [row for line in below if (row := _row(path, line, columns)).cells]
    if not 0 < len(rows) <= MAX_CASES:
        raise InputError(f"{path} has {len(rows)} cases; a table takes 1 to {MAX_CASES}.")
    first_lines: dict[str, int] = {}
    for row in rows:
        if (first := first_lines.setdefault(canonical(row.case), row.line)) != row.line:
            raise InputError(f"{path} has the case {row.case} on lines {first} and {row.line}; keep one.")
    others = [title for title, column in zip(titles, columns, strict=True) if title and not column]
    return CaseTable(path, known, others, rows)
