"""Tables as spreadsheets save them, and as they can safely open them."""

import csv
import io
import re
import unicodedata
from collections.abc import Callable, Iterable
from math import isnan
from pathlib import Path
from typing import NamedTuple

from charset_normalizer import from_path

from .errors import InputError

MAX_TABLE_MB = 50
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
Cell = str | int | float | None


class Line(NamedTuple):
    number: int
    cells: list[str]


def canonical(text: str) -> str:
    """Spreadsheets and typists change letter case, padding, leading zeros and whole numbers' `.0`."""
    text = " ".join(unicodedata.normalize("NFC", text).split()).casefold()
    number = re.fullmatch(r"0*(\d+)([.,]0{1,2})?", text)
    return number[1] if number else text


def read_csv(path: Path, is_header: Callable[[list[str]], bool], wanted: str) -> tuple[list[str], list[Line]]:
    """The header, whatever stands above it, and the lines below, each at least as long. `wanted` names its columns."""
    if not path.is_file():
        raise InputError(f"{path}: no such file.")
    if path.stat().st_size > MAX_TABLE_MB * 2**20:
        raise InputError(f"{path} is past the limit of {MAX_TABLE_MB} MB for a table.")
    text = str(from_path(path, threshold=1, cp_isolation=["utf_8", "utf_16", "cp1252"]).best())
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
        try:
            lines = [Line(reader.line_num, [cell.strip() for cell in row]) for row in reader]
        except csv.Error:
            continue
        for position, (_, header) in enumerate(lines):
            if is_header([canonical(cell) for cell in header]):
                below = (line for line in lines[position + 1 :] if any(line.cells))
                return header, [Line(number, cells + [""] * (len(header) - len(cells))) for number, cells in below]
    raise InputError(f"{path} has no header row with the columns {wanted}; save it as CSV with those names.")


def is_blank(cell: Cell) -> bool:
    return cell is None or (isinstance(cell, float) and isnan(cell))


def as_csv(rows: Iterable[Iterable[Cell]]) -> bytes:
    """A spreadsheet would run a name that starts like a formula, so that gets an apostrophe in front."""
    text = io.StringIO()
    for row in rows:
        cells = (f"'{cell}" if isinstance(cell, str) and cell.startswith(FORMULA_STARTS) else cell for cell in row)
        csv.writer(text).writerow("" if is_blank(cell) else cell for cell in cells)
    return text.getvalue().encode()
