"""Moves staged cases into the dataset, with labels that all follow one scheme."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ...core.errors import InputError
from ...core.files import publish, read_json, sha256_of, write_json
from ...scans import nifti
from .label_scheme import LabelScheme
from .staging import ENDING, CaseRecord, Staging


@dataclass(frozen=True)
class Publication:
    """Of one case. Its `files.json` has, by name, the digest of each version of a file that was published."""

    staging: Staging
    case: str
    record: CaseRecord
    is_pending: bool
    scheme: LabelScheme

    @property
    def _home(self) -> Path:
        return self.staging.published(self.case)

    @property
    def _values(self) -> list[int]:
        return [self.scheme.value_of(names) for names, _ in self.record.counts]

    def _ledger(self) -> dict[str, Any]:
        path = self._home / "files.json"
        return read_json(path) if path.exists() else {"digests": {}, "values": []}

    def prepare(self) -> dict[Path, Path]:
        """The finished files, by the name that each is to get. Empty for a case that stays as it is."""
        if not self.is_pending and self._ledger()["values"] == self._values:
            return {}
        folder = self.staging.pending(self.case)
        codes, label = (folder if self.is_pending else self._home) / f"codes{ENDING}", folder / f"label{ENDING}"
        folder.mkdir(parents=True, exist_ok=True)
        if self._values == list(range(len(self._values))):
            shutil.copyfile(codes, label)
        else:
            voxels = nifti.read_voxels(codes, nifti.read_header(codes))
            nifti.write_like(np.array(self._values, np.uint8)[voxels].T, codes, label)
        images = self.staging.images(self.case, self.record) if self.is_pending else []
        # An image that is gone from there was published by a run that was then stopped.
        files = {path: folder / path.name for path in images if (folder / path.name).exists()}
        return self._without_unchanged({**files, self.staging.label(self.case): label})

    def _without_unchanged(self, files: dict[Path, Path]) -> dict[Path, Path]:
        """A new time on the same content would have preprocessed data compared again, and undo a correction."""
        versions, changed = self._ledger()["digests"], {}
        for target, file in files.items():
            ours = versions.get(target.name, [])
            if not target.exists():
                changed[target] = file
            elif (present := sha256_of(target)) == (made := sha256_of(file)):
                continue
            elif present in ours:
                changed[target] = file
            elif [made] != ours[-1:]:
                raise InputError(
                    f"{target} was edited, or comes from elsewhere, and this import would replace it. Move it away, "
                    "and name it in the table if it is the right one."
                )
        return changed

    def finish(self, files: dict[Path, Path]) -> None:
        ledger, folder = self._ledger(), self.staging.pending(self.case)
        if not self.is_pending and ledger["values"] == self._values:
            return
        self._home.mkdir(parents=True, exist_ok=True)
        for target, file in files.items():
            ledger["digests"].setdefault(target.name, []).append(sha256_of(file))
        write_json(self._home / "files.json", ledger)
        for target, file in files.items():
            target.parent.mkdir(exist_ok=True)
            publish(file, target)
        if self.is_pending:
            shutil.copyfile(folder / f"codes{ENDING}", self._home / f"codes{ENDING}")
            (folder / "record.json").replace(self._home / "record.json")
        write_json(self._home / "files.json", {**ledger, "values": self._values})
        shutil.rmtree(folder)
