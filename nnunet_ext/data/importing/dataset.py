"""The whole import: which cases are new, which structures the dataset has, and its description."""

import re
import shutil
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...core.csv_file import canonical
from ...core.errors import InputError, some
from ...core.files import read_json, write_json
from ...core.locks import exclusive
from ...core.threads import map_in_threads
from ...scans.case_table import ABSENT, CaseTable, Row
from ...scans.meanings import channel_names, comparable
from ...scans.structures import plain
from ...store import folders
from .annotation import Patterns
from .label_scheme import LabelScheme
from .people import record_people
from .publishing import Publication
from .staging import ENDING, HIDDEN, CaseRecord, Staging

# Called as each row ends, with its case and what went wrong, if anything.
Report = Callable[[str, str | None], None]


@dataclass
class Outcome:
    folder: Path
    cases: int = 0
    written: int = 0
    failures: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def parse_patterns(assignments: Sequence[str], table: CaseTable) -> Patterns:
    patterns = {}
    for assignment in assignments:
        name, _, pattern = (part.strip() for part in assignment.partition("="))
        column = next((mask for mask in table.masks if plain(mask) == plain(name)), None)
        if not (name and pattern) or (column or name) in patterns:
            raise InputError(f"--structure {assignment} is not allowed; give NAME=REGEX, once for each name.")
        if table.masks and not column:
            raise InputError(f"--structure {assignment} names none of the table's masks: {some(table.masks)}.")
        try:
            patterns[column or name] = re.compile(pattern, re.IGNORECASE)
        except re.error as error:
            raise InputError(f"--structure {assignment} has no regular expression: {error}.") from error
    return patterns


def dataset_folder(dataset_id: int, name: str | None) -> Path:
    """A new one, or the one that an earlier import wrote."""
    if name is not None and not re.fullmatch(r"[^\W_]+([_-][^\W_]+)*", name):
        raise InputError(f"--name {name!r} is not allowed; use letters and digits, with single _ or - between them.")
    existing = folders.datasets_matching(str(dataset_id))
    if not (name or existing):
        raise InputError(f"Dataset {dataset_id} is new, so give it a --name.")
    folder = folders.root(folders.RAW) / (f"Dataset{dataset_id:03d}_{name}" if name else existing[0])
    if existing and (existing != [folder.name] or not (folder / HIDDEN).is_dir()):
        raise InputError(
            f"The ID {dataset_id} is taken by {existing[0]}, which this command would not add to; give another."
        )
    return folder


def _structures(records: Mapping[str, CaseRecord], known: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Those that most cases were annotated for, in their known order, and why other cases do not fit."""
    kinds = {case: frozenset(record.annotated or ()) for case, record in records.items()}
    has_labels = [case for case, record in records.items() if record.annotated or len(record.counts) > 1]
    usual = Counter(kinds[case] for case in has_labels).most_common(1)[0][0] if has_labels else frozenset()
    misfits = {
        case: f"it is annotated for {some(sorted(kinds[case]), 12) or 'numbered labels'}, and the dataset for "
        f"{some(sorted(usual), 12) or 'numbered labels'}. Choose the structures with --structure"
        for case in has_labels
        if kinds[case] != usual
    }
    fitting = [records[case] for case in has_labels if case not in misfits]
    if usual:
        names = fitting[0].annotated or []
        return [*(name for name in known if name in names), *(name for name in names if name not in known)], misfits
    numbered = {name for record in fitting for combination, _ in record.counts for name in combination}
    return sorted(numbered, key=lambda name: int(name.removeprefix("label_"))), misfits


class Importer:
    def __init__(self, table: CaseTable, folder: Path, patterns: Patterns) -> None:
        if bool(table.masks) == ("labels" in table.columns):
            raise InputError(
                f"{table.path} needs either a column labels, or a column mask:STRUCTURE for each structure."
            )
        self._table, self._patterns, self._staging = table, patterns, Staging(folder)
        self._outcome, self._state_path = Outcome(folder), folder / HIDDEN / "dataset.json"
        # What the last import made of the channels and labels. The user may since have renamed them.
        self._state: dict[str, Any] = read_json(self._state_path) if self._state_path.exists() else {}
        before = channel_names(self._state)
        if before and list(map(comparable, before)) != list(map(comparable, table.channels)):
            raise InputError(f"{folder.name} has the channels {some(before)}, and the table {some(table.channels)}.")

    def _stage(self, rows: Mapping[str, Row], report: Report) -> dict[str, CaseRecord]:
        def stage(case: str) -> CaseRecord | None:
            record = None
            try:
                if "patient" in self._table.columns and rows[case].cells.get("patient", ABSENT).casefold() == ABSENT:
                    raise InputError("its cell under patient is empty")
                record = self._staging.stage(self._table, rows[case], case, self._patterns)
            except InputError as error:
                self._outcome.failures[case] = str(error)
            report(case, self._outcome.failures.get(case))
            return record

        return {case: record for case, record in zip(rows, map_in_threads(stage, rows), strict=True) if record}

    def _scheme(
        self, published: Mapping[str, CaseRecord], pending: dict[str, CaseRecord], report: Report
    ) -> LabelScheme | None:
        """Takes the cases that do not fit it out of `pending`. None if no case is left."""
        while records := {**published, **pending}:
            names, misfits = _structures(records, self._state.get("structures", ()))
            if not misfits:
                scheme = LabelScheme.of(names, [record.counts for record in records.values()])
                misfits = {case: cause for case in records if (cause := scheme.objection(records[case].counts))}
                if not misfits:
                    return scheme
            if not (new := misfits.keys() & pending.keys()):
                case, cause = next(iter(misfits.items()))
                raise InputError(f"Nothing was changed, since {case} would no longer fit the dataset: {cause}.")
            for case in sorted(new):
                del pending[case]
                self._outcome.failures[case] = misfits[case]
                report(case, misfits[case])
        return None

    def _describe(self, scheme: LabelScheme, cases: int) -> None:
        path, labels = self._outcome.folder / "dataset.json", scheme.description()
        channels = {"channel_names": {str(number): name for number, name in enumerate(self._table.channels)}}
        before = read_json(path) if path.exists() else {}
        description = {**channels, **labels, "file_ending": ENDING, **before, "numTraining": cases}
        if before and labels != self._state.get("labels"):
            description.pop("regions_class_order", None)
            description |= labels
            self._outcome.notes.append("The labels in dataset.json have changed, so models must be trained anew.")
        if description != before:
            write_json(path, description)
        write_json(self._state_path, {**channels, "labels": labels, "structures": scheme.names})

    def _run(self, report: Report) -> None:
        published, outcome = self._staging.published_cases(), self._outcome
        # A spreadsheet may have made 7 of the case 007 since the last import.
        spelling = {canonical(case): case for case in published}
        rows = {spelling.get(canonical(row.case), row.case): row for row in self._table.rows}
        pending = self._stage(rows, report)
        if not (scheme := self._scheme(published, pending, report)):
            return
        records = dict(sorted({**published, **pending}.items()))
        publications = [Publication(self._staging, case, records[case], case in pending, scheme) for case in records]
        # All is made and checked first, so that the dataset changes within a moment.
        for publication, files in zip(publications, map_in_threads(Publication.prepare, publications), strict=True):
            publication.finish(files)
            outcome.written += bool(files)
        self._describe(scheme, len(records))
        shutil.rmtree(self._staging.root / "pending", ignore_errors=True)
        outcome.cases = len(records)
        outcome.notes += scheme.notes({case: record.counts for case, record in records.items()})
        outcome.notes += record_people(outcome.folder, records, rows)
        if kept := [case for case in published if case not in rows or case in outcome.failures]:
            outcome.notes.append(f"The dataset keeps {some(kept)} from an earlier import.")

    def _remove_if_empty(self) -> None:
        """A first import that gave no case must not keep the ID taken."""
        if list(self._outcome.folder.iterdir()) == [self._staging.root]:
            shutil.rmtree(self._outcome.folder)

    def run(self, report: Report) -> Outcome:
        self._staging.root.mkdir(parents=True, exist_ok=True)
        with exclusive(self._staging.root, "import"):
            try:
                self._run(report)
            except InputError:
                self._remove_if_empty()
                raise
            self._remove_if_empty()
        return self._outcome
