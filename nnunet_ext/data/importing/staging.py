"""A dataset's hidden folder, where each case is made whole before it is published, and where its record stays."""

import hashlib
import shutil
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from ...core.errors import InputError
from ...core.files import read_json, sha256_of, write_json
from ...scans.case_table import ABSENT, CaseTable, Row
from ...scans.reading import count_values
from ...scans.sources import Channels, Source, files_behind
from .annotation import Patterns, annotate, label_columns
from .label_scheme import Counts

HIDDEN, ENDING = ".import", ".nii.gz"


@dataclass(frozen=True)
class CaseRecord:
    """It holds no path and nothing from a header but the names of structures."""

    # Of the files' sizes and times, and of the options.
    sources: str
    # Of each channel's file as it was written.
    images: list[str]
    counts: Counts
    annotated: list[str] | None


def _sources_digest(table: CaseTable, row: Row, patterns: Patterns, columns: Sequence[str]) -> str:
    facts: list[object] = [[(name, pattern.pattern) for name, pattern in patterns.items()]]
    for column in columns:
        if row.cells[column].casefold() == ABSENT:
            facts.append(column)
            continue
        path = table.file(row, column)
        files = [file for file in files_behind(path, not column.startswith("image:")) if file.exists()]
        facts.append((column, str(path.resolve()), [(f.name, f.stat().st_size, f.stat().st_mtime_ns) for f in files]))
    return hashlib.sha256(repr(facts).encode()).hexdigest()


@dataclass(frozen=True)
class Staging:
    dataset: Path

    @property
    def root(self) -> Path:
        return self.dataset / HIDDEN

    def pending(self, case: str) -> Path:
        """Has the images, `codes` and, last of all, the record of a case that is not published yet."""
        return self.root / "pending" / case

    def published(self, case: str) -> Path:
        return self.root / "published" / case

    def record(self, folder: Path) -> CaseRecord | None:
        return CaseRecord(**read_json(folder / "record.json")) if (folder / "record.json").exists() else None

    def published_cases(self) -> dict[str, CaseRecord]:
        folders = sorted((self.root / "published").glob("*"))
        return {folder.name: record for folder in folders if (record := self.record(folder))}

    def images(self, case: str, record: CaseRecord) -> list[Path]:
        return [self.dataset / "imagesTr" / f"{case}_{channel:04d}{ENDING}" for channel in range(len(record.images))]

    def label(self, case: str) -> Path:
        return self.dataset / "labelsTr" / f"{case}{ENDING}"

    def stage(self, table: CaseTable, row: Row, case: str, patterns: Patterns) -> CaseRecord | None:
        """None if the case is in the dataset, and its sources have not changed."""
        images = [f"image:{channel}" for channel in table.channels]
        sources = [Source(name, table.file(row, column)) for name, column in zip(table.channels, images, strict=True)]
        if empty := [column for column in label_columns(table) if column not in row.cells]:
            raise InputError(
                f"its cell under {empty[0]} is empty, so it would be learnt as background. If the case has no such "
                f"structure, write `{ABSENT}`"
            )
        digest, folder = _sources_digest(table, row, patterns, [*images, *label_columns(table)]), self.pending(case)
        if (record := self.record(folder)) and record.sources == digest:
            return record
        shutil.rmtree(folder, ignore_errors=True)
        before = self.record(self.published(case))
        if (
            before
            and before.sources == digest
            and all(path.exists() for path in (*self.images(case, before), self.label(case)))
        ):
            return None
        channels = Channels.read(sources)
        annotation = annotate(table, row, patterns, channels)
        folder.mkdir(parents=True)
        written = channels.write(folder, case, ENDING)
        channels.write_on_grid(
            annotation.codes.astype(np.min_scalar_type(len(annotation.combinations))), folder / f"codes{ENDING}"
        )
        voxels = count_values(annotation.codes, len(annotation.combinations)).tolist()
        counts = list(zip(annotation.combinations, voxels, strict=True))
        record = CaseRecord(digest, [sha256_of(path) for path in written], counts, annotation.annotated)
        write_json(folder / "record.json", asdict(record))
        return record
