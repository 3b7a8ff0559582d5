"""What was drawn on one case, on its first channel's grid, before it is known which label each structure gets."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...core.errors import InputError, some
from ...scans.case_table import ABSENT, CaseTable, Row
from ...scans.reading import distinct_values
from ...scans.sources import Channels, blaming, is_dicom, read_label_map, read_structures
from ...scans.structures import Structure, matching
from ...scans.volume import labels_onto

Patterns = Mapping[str, re.Pattern[str]]
MAX_COMBINATIONS = 2**16


@dataclass
class Annotation:
    # Each voxel's place in `combinations`.
    codes: np.ndarray
    # The structures that a voxel lies in. The first has none.
    combinations: list[list[str]]
    # Those that somebody has looked for. None for a label map, in which a value that is missing is absent.
    annotated: list[str] | None

    def add(self, name: str, mask: np.ndarray) -> None:
        covered = self.codes[mask]
        renumbered = np.zeros(len(self.combinations), np.uint16)
        for code in np.flatnonzero(np.bincount(covered)):
            if len(self.combinations) == MAX_COMBINATIONS:
                raise InputError(f"its structures overlap in more than {MAX_COMBINATIONS} ways")
            renumbered[code] = len(self.combinations)
            self.combinations.append([*self.combinations[code], name])
        self.codes[mask] = renumbered[covered]


def label_columns(table: CaseTable) -> list[str]:
    return [f"mask:{name}" for name in table.masks] or ["labels"]


def _of_label_map(path: Path, channels: Channels) -> Annotation:
    voxels = labels_onto(read_label_map(path), channels.first)
    values = np.union1d(0, distinct_values(voxels))
    codes = np.zeros(int(values[-1]) + 1, np.uint16)
    codes[values] = np.arange(len(values))
    return Annotation(codes[voxels], [[], *([f"label_{value}"] for value in values[1:])], None)


def _chosen(structures: list[Structure], name: str, patterns: Patterns, path: Path, is_alone: bool) -> list[Structure]:
    """`is_alone` says that no other structure is to be taken from this file."""
    found = matching(structures, name, patterns.get(name))
    if not found and is_alone and name not in patterns and len(structures) == 1:
        return structures
    # A value that a label map lacks is absent. A structure that a DICOM object lacks may only not have been drawn.
    if found or (not is_dicom(path) and (name in patterns or not structures)):
        return found
    raise InputError(
        f"{name} is not among its structures ({some((each.name for each in structures), 12)}). Say which it is with "
        f"--structure '{name}=REGEX'"
    )


def _wanted(
    table: CaseTable, row: Row, patterns: Patterns, channels: Channels
) -> Iterator[tuple[str, Path, list[Structure]]]:
    """Each name with its file and what it means there."""
    columns_by_file: dict[Path, list[str]] = {}
    for column in label_columns(table):
        if row.cells[column].casefold() != ABSENT:
            columns_by_file.setdefault(table.file(row, column), []).append(column)
    for path, columns in columns_by_file.items():
        with blaming(columns[0], path):
            structures = read_structures(path, channels)
            names = [column.removeprefix("mask:") for column in columns] if table.masks else list(patterns)
            names = names or list(dict.fromkeys(structure.name for structure in structures))
            chosen = {name: _chosen(structures, name, patterns, path, len(names) == 1) for name in names}
        yield from ((name, path, parts) for name, parts in chosen.items())


def annotate(table: CaseTable, row: Row, patterns: Patterns, channels: Channels) -> Annotation:
    if (
        not table.masks
        and not patterns
        and row.cells["labels"].casefold() != ABSENT
        and not is_dicom(path := table.file(row, "labels"))
    ):
        with blaming("labels", path):
            return _of_label_map(path, channels)
    shape, names = channels.first.geometry.shape, []
    annotation = Annotation(np.zeros(shape, np.uint16), [[]], None)
    for name, path, parts in _wanted(table, row, patterns, channels):
        mask = np.zeros(shape, bool)
        with blaming(name, path):
            for volume in filter(None, (part.draw() for part in parts)):
                mask |= labels_onto(volume, channels.first).view(bool)
            annotation.add(name, mask)
        names.append(name)
    annotation.annotated = table.masks or list(patterns) or names or None
    return annotation
