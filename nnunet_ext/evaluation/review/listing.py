"""What `review` writes, of labels or of predictions."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from textwrap import shorten

from ..readable_tables import for_reading
from ..report.page import Page, Section, write_page
from ..report.pictures import CasePicture
from ..tables import Table

MAX_PRINTED, MAX_CHARACTERS = 20, 100


@dataclass(frozen=True)
class Review:
    title: str
    verdict: str
    # Every case, and first the one that most needs a look.
    ranking: Table
    # How many of them stand out.
    suspects: int
    notes: Sequence[str]
    # How to read the pictures.
    key: str
    pictures: Sequence[CasePicture]

    def _first(self, count: int) -> Table:
        rows = [
            [case, *(shorten(cell, MAX_CHARACTERS) if isinstance(cell, str) else cell for cell in cells)]
            for case, *cells in self.ranking.rows[:count]
        ]
        return for_reading(Table(self.ranking.columns, rows), self.ranking.columns)

    def print(self) -> None:
        if self.suspects:
            self._first(min(self.suspects, MAX_PRINTED)).print()

    def write(self, folder: Path) -> Path:
        count, notes = len(self.pictures), list(self.notes)
        if count < len(self.ranking.rows):
            notes.append(f"This page has the first {count} cases. review.csv has all, and --top shows more.")
        notes.append(f"{self.key} Press and hold a picture to hide the outlines.")
        sections = [Section(notes=notes, cases=self.pictures), Section("The list", [self._first(count)])]
        return write_page(
            Page(self.title, self.verdict, sections), folder / "review.html", {"review.csv": self.ranking}
        )
