"""Finds the scan that a case's labels belong to, so that it can be shown."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ..core.errors import InputError
from ..inference.case_reader import read_case
from ..inference.output_folder import Predicted, digests
from ..inference.outputs import CaseOutput
from ..scans.cases import composed, list_cases
from ..scans.inputs import find_inputs
from ..scans.meanings import channel_names
from ..scans.reading import Scan, read_scan
from ..scans.sources import Source
from ..store import folders

# From a case's name and a reader. It raises an `InputError` that says why there is no scan to show.
ScanOf = Callable[[str, type], Scan]


def raw_scans(dataset: str, dataset_json: Mapping[str, Any]) -> ScanOf:
    cases = list_cases(folders.root(folders.RAW) / dataset, dataset_json) if os.environ.get(folders.RAW) else {}

    def scan_of(case: str, reader: type) -> Scan:
        if case not in cases or not cases[case].images:
            raise InputError("the raw images are not on this machine")
        return read_scan(cases[case].channels, reader)

    return scan_of


def _cases_in(source: Path, dataset_json: Mapping[str, Any]) -> dict[str, list[Source]]:
    if not source.exists():
        raise InputError(f"{source} does not exist")
    found = find_inputs(source, channel_names(dataset_json), dataset_json["file_ending"])
    return {composed(case): sources for case, sources in found.cases.items()}


def _sources(cases: Mapping[str, list[Source]], case: str) -> list[Source]:
    if composed(case) not in cases:
        raise InputError("it is not among the images")
    return cases[composed(case)]


def _read(sources: Sequence[Source], reader: type, ending: str) -> Scan:
    """As `predict` reads it."""
    with TemporaryDirectory() as scratch:
        return read_case(sources, reader, ending, CaseOutput(Path(scratch), sources[0].path.name, ending)).scan


def scans_in(source: Path, dataset_json: Mapping[str, Any]) -> ScanOf:
    """`source` is anything that `predict -i` takes."""
    cases = _cases_in(source, dataset_json)
    return lambda case, reader: _read(_sources(cases, case), reader, dataset_json["file_ending"])


def predicted_scans(
    predictions: Sequence[Predicted], dataset_json: Mapping[str, Any], moved_to: Path | None = None
) -> ScanOf:
    """The very scans that these predictions were made from."""
    records = {composed(each.case): each for each in predictions}
    cases_in = cache(lambda source: _cases_in(source, dataset_json))
    if moved_to:
        cases_in(moved_to)

    def scan_of(case: str, reader: type) -> Scan:
        record = records.get(composed(case))
        if record is None or not (moved_to or record.source).exists():
            raise InputError("the images were not found; name them with --images")
        sources = _sources(cases_in(moved_to or record.source), case)
        found = digests([file for source in sources for file in source.files()])
        if found != record.scans[: len(found)]:
            raise InputError("it has changed since it was predicted")
        return _read(sources, reader, dataset_json["file_ending"])

    return scan_of
