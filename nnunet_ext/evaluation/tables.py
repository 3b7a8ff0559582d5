"""A table as CSV, as LaTeX and on the terminal. Names stay text in each."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from math import isnan
from pathlib import Path

from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from ..core.csv_file import Cell, as_csv, is_blank
from ..core.files import write_atomically

LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "*": "{*}", "\n": " ", "\r": " "}
    | {"`": r"\textasciigrave{}", "'": r"\textquotesingle{}"}
)


def shown(cell: Cell) -> str:
    if isinstance(cell, float) and not isnan(cell):
        return f"{cell:#.3g}" if abs(cell) < 99.95 else f"{cell:.0f}"
    return "" if is_blank(cell) else str(cell)


def _latex(cell: Cell) -> str:
    # TeX joins a run of hyphens into one dash.
    return re.sub("-(?=-)", "-{}", shown(cell).translate(LATEX_ESCAPES))


@dataclass(frozen=True)
class Table:
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]

    def write_csv(self, path: Path) -> None:
        write_atomically(path, as_csv([self.columns, *self.rows]))

    def may_replace(self, path: Path) -> bool:
        """Only an earlier table of this kind, which may lack the last columns. Not one that the user has extended."""
        if not path.exists():
            return True
        with path.open("rb") as file:
            header = file.readline().rstrip()
        return header.count(b",") > 1 and as_csv([self.columns]).startswith(header)

    def write_latex(self, path: Path) -> None:
        head, *body = (" & ".join(map(_latex, row)) + r" \\" for row in (self.columns, *self.rows))
        alignment = "".join("l" if isinstance(cell, str) else "r" for cell in self.rows[0])
        lines = [
            rf"\begin{{tabular}}{{{alignment}}}",
            r"\hline",
            head,
            r"\hline",
            *body,
            r"\hline",
            r"\end{tabular}",
            "",
        ]
        write_atomically(path, "\n".join(lines).encode())

    def print(self) -> None:
        table = RichTable(box=None)
        for column in self.columns:
            table.add_column(Text(column))
        for row in self.rows:
            table.add_row(*(Text(shown(cell)) for cell in row))
        # Wider than any table, since rich would cut figures short to fit the terminal.
        Console(width=1000).print(table)
