"""A folder of predictions: what each was made from, which can be kept, and which files are ours to replace."""

import hashlib
import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from ..core.csv_file import as_csv
from ..core.errors import InputError, some
from ..core.files import read_json, sha256_of, write_atomically, write_json
from ..store.plans import differences
from ..store.settings import SETTINGS_KEY
from .model import Model
from .outputs import CaseOutput
from .trust.assessment import Trust

ARGUMENTS = "predict_from_raw_data_args.json"
# nnU-Net's tools expect these beside predictions.
MODEL_FILES = ("dataset.json", "plans.json")
# It has a file for each case, since several commands can share the folder.
RECORDS = ".prediction_records"
CASES = "cases.csv"
LOGGER = logging.getLogger("nnunet_ext")


def digests(scan_files: Sequence[Path]) -> list[str | None]:
    return [sha256_of(path) if path.is_file() else None for path in scan_files]


def _labels_file(record: Mapping[str, Any]) -> str:
    """The labels are the last of a case's files."""
    return list(record["files"])[-1]


def _records(folder: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Of the cases whose labels are in the folder."""
    for path in sorted((folder / RECORDS).glob("[!.]*.json"), key=lambda path: path.stem):
        record = read_json(path)
        if (folder / _labels_file(record)).exists():
            yield path.stem, record


@dataclass(frozen=True)
class Predicted:
    case: str
    labels: Path
    trust: Trust
    # What `-i` was, and the digests of the case's files in it.
    source: Path
    scans: list[str | None]


def read_predictions(folder: Path) -> list[Predicted]:
    """Those that have a record of their trust, with the one that most needs a person's eye first."""
    as_trust = TypeAdapter(Trust).validate_python
    found = [
        Predicted(case, folder / _labels_file(own), as_trust(own["trust"]), Path(own["source"]), own["scans"])
        for case, own in _records(folder)
        if "trust" in own
    ]
    return sorted(found, key=lambda predicted: predicted.trust.rank)


class OutputFolder:
    """`settings` are all that decides a prediction besides its scan."""

    def __init__(self, folder: Path, settings: Mapping[str, Any]) -> None:
        self.folder, self.settings = folder, dict(settings)
        # In this order, because a command that starts beside this one writes the arguments first.
        model_files = [name for name in MODEL_FILES if (folder / name).exists()]
        holds_predictions = (folder / ARGUMENTS).exists()
        if model_files and not holds_predictions:
            self._refuse_to_replace(model_files)
        if not self._can_replace_table():
            self._refuse_to_replace([CASES])
        last_run = read_json(folder / ARGUMENTS).get(SETTINGS_KEY) if holds_predictions else {}
        # nnU-Net's own predictor records nothing. Format 1 recorded no case, only since when its settings held.
        self._past: dict[str, Any] = {"begun_by_nnunet": True} if last_run is None else last_run

    def _refuse_to_replace(self, names: Sequence[str]) -> None:
        raise InputError(
            f"Predicting into {self.folder} would replace {some(names)}, which this command did not write or which "
            "changed since. Give another output folder."
        )

    def _table_mark(self, content: bytes) -> Path:
        """Each table that was ever written leaves one, since several commands can share the folder."""
        return self.folder / RECORDS / f"{hashlib.sha256(content).hexdigest()}.table"

    def _can_replace_table(self) -> bool:
        try:
            return self._table_mark((self.folder / CASES).read_bytes()).exists()
        except FileNotFoundError:
            return True

    def _record_path(self, case: str) -> Path:
        return self.folder / RECORDS / f"{case}.json"

    def _record(self, case: str) -> dict[str, Any] | None:
        path = self._record_path(case)
        return read_json(path) if path.exists() else None

    def _is_from_format_1(self, path: Path) -> bool:
        return "since" in self._past and path.stat().st_mtime >= self._past["since"]

    def _is_ours(self, path: Path, case: str) -> bool:
        record = self._record(case)
        if record:
            return record["files"].get(path.name) == sha256_of(path)
        # Nothing shows whether someone has corrected the labels of format 1. Nobody edits probabilities.
        return path.suffix in (".npz", ".pkl") and self._is_from_format_1(path)

    def _changed_settings(self) -> list[str]:
        before = self._past.get("settings", {})
        return differences(before, {key: self.settings.get(key) for key in (*before, "as_stored")}) if before else []

    def unfinished(
        self, outputs: Sequence[CaseOutput], scans: Mapping[str, Sequence[Path]], with_probabilities: bool
    ) -> list[CaseOutput]:
        """Those that a continued run must still make. `scans` has the files that each case would be made from."""
        if changed := self._changed_settings():
            raise InputError(
                f"The predictions in {self.folder} were made with other settings ({changed[0]}), so they cannot be "
                "continued."
            )
        missing, unchecked = [], []
        for output in outputs:
            paths, record = output.paths(with_probabilities), self._record(output.name)
            if output.name not in scans or not all(path.exists() for path in paths):
                missing.append(output)
            elif record:
                if (record["settings"], record["scans"]) != (self.settings, digests(scans[output.name])):
                    missing.append(output)
            elif self._past.get("begun_by_nnunet") or self._is_from_format_1(paths[0]):
                unchecked.append(output.name)
            else:
                missing.append(output)
        if unchecked:
            LOGGER.warning(f"Keeping {some(unchecked)}, with no record of the scans and weights that they came from.")
        return missing

    def _require_no_other_models_work(self, cases: Collection[str], ending: str) -> None:
        """It would pass for this model's, since no case of this run replaces it."""
        others = []
        for path in sorted(self.folder.glob(f"*{ending}")):
            case = path.name.removesuffix(ending)
            if case in cases:
                continue
            if record := self._record(case):
                is_of_others = record["settings"] != self.settings
            else:
                is_of_others = self._is_from_format_1(path) and bool(self._changed_settings())
            if is_of_others:
                others.append(case)
        if others:
            raise InputError(
                f"{self.folder} holds predictions of {some(others)} from other models or settings. Give another "
                "output folder, or remove them."
            )

    def clear(self, outputs: Sequence[CaseOutput], all_cases: Collection[str], ending: str) -> None:
        """Removes what earlier runs made of these cases, so that none outlasts a failure. Checks everything first."""
        self._require_no_other_models_work(all_cases, ending)
        earlier = [(path, output.name) for output in outputs for path in output.existing_files()]
        if foreign := [path.name for path, case in earlier if not self._is_ours(path, case)]:
            self._refuse_to_replace(foreign)
        for path, _ in earlier:
            path.unlink()
        (self.folder / CASES).unlink(missing_ok=True)

    def open(self, model: Model, arguments: Mapping[str, Any]) -> None:
        # Under new settings, what has no record of its own can no longer be taken for finished.
        past = {} if self._changed_settings() else self._past
        (self.folder / RECORDS).mkdir(parents=True, exist_ok=True)
        write_json(self.folder / ARGUMENTS, {**arguments, SETTINGS_KEY: {**past, "settings": self.settings}})
        for name, content in zip(MODEL_FILES, (model.dataset_json, model.plans.plans), strict=True):
            write_json(self.folder / name, content)

    def note(self, case: str, source: Path, scans: Sequence[str | None], trust: Trust, files: Sequence[Path]) -> None:
        """Before the files get their names, so that a kill leaves none without a record."""
        made = {path.name: sha256_of(path) for path in files}
        origin = {"source": str(source.absolute()), "scans": list(scans)}
        record = {"settings": self.settings, **origin, "files": made, "trust": asdict(trust)}
        write_json(self._record_path(case), record)

    def write_table(self) -> None:
        """Of all the predictions in the folder that have a record, whichever command made them."""
        rows = []
        for case, record in _records(self.folder):
            # An earlier record has volumes alone, as `rows`.
            for row in record["trust"]["structures"] if "trust" in record else record.get("rows", ()):
                warnings = "; ".join(row.get("warnings", ()))
                rows.append([case, row["label"], row["volume_ml"], row.get("agreement"), warnings])
        content = as_csv([["case", "label", "volume_ml", "agreement", "warnings"], *rows])
        if rows and self._can_replace_table():
            self._table_mark(content).touch()
            write_atomically(self.folder / CASES, content)
