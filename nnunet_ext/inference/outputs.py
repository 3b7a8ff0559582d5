"""A case's output files, which appear whole or not at all."""

import shutil
import zipfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ..compat.preprocessed_files import PROPERTIES_SUFFIX, PROPERTIES_SUFFIXES, write_case_properties
from ..core.files import publish
from ..scans import nifti
from ..scans.reading import spacing_file
from ..scans.sources import blaming
from ..scans.writing import write_labels_file

if TYPE_CHECKING:
    from ..scans.dicom.series import Series


# By the name that `--format` gives each.
DICOM_ENDINGS = {"rtstruct": ".rtstruct.dcm", "seg": ".seg.dcm"}


class CaseOutput:
    """Files are made in a hidden folder beside their target. The labels get their name last."""

    def __init__(self, folder: Path, name: str, ending: str, dicom_formats: Sequence[str] = ()) -> None:
        self.folder, self.name, self.ending, self.dicom_formats = folder, name, ending, dicom_formats
        self._staging = folder / f".{name}.partial"
        self.probabilities: np.ndarray | None = None

    def _endings(self, with_probabilities: bool, dicom_formats: Iterable[str]) -> list[str]:
        probability_endings = (".npz", PROPERTIES_SUFFIX) if with_probabilities else ()
        return [self.ending, *probability_endings, *(DICOM_ENDINGS[name] for name in dicom_formats)]

    def paths(self, with_probabilities: bool) -> list[Path]:
        return [self.folder / (self.name + end) for end in self._endings(with_probabilities, self.dicom_formats)]

    def existing_files(self) -> list[Path]:
        """Some readers keep the spacing in a JSON file beside the labels."""
        sidecar = spacing_file(self.folder / (self.name + self.ending), is_label=True)
        endings = dict.fromkeys([*self._endings(True, DICOM_ENDINGS), *PROPERTIES_SUFFIXES])
        paths = [self.folder / (self.name + ending) for ending in endings]
        return [path for path in (*paths, sidecar) if path and path.exists()]

    def _stage(self, ending: str) -> Path:
        self._staging.mkdir(parents=True, exist_ok=True)
        return self._staging / (self.name + ending)

    def scratch(self) -> Path:
        """A folder that lasts until the case is written or discarded."""
        (folder := self._stage(".scratch")).mkdir(exist_ok=True)
        return folder

    def _write_dicom(self, structures: Mapping[str, Sequence[int]], series: "Series") -> None:
        """From the finished labels, which are on the series' grid whatever order the model's reader has."""
        from ..scans.dicom.write_labels import WRITERS

        written = self._stage(self.ending)
        labels = series.as_scanned(nifti.read_voxels(written, nifti.read_header(written)))
        for name in self.dicom_formats:
            with blaming(f"its {name} cannot be made from the series", series.paths[0]):
                WRITERS[name](labels, structures, series, self._stage(DICOM_ENDINGS[name]))

    def reserve_probabilities(self, shape: Sequence[int]) -> np.ndarray:
        """Zeros on the disk, since all classes at full resolution may not fit in memory."""
        path = self._stage(".raw")
        # Real blocks: a full disk is then an error here, not a crash at the first write to a hole.
        with path.open("wb") as file:
            for _ in range(shape[0] * shape[1]):
                file.write(bytes(4 * shape[2] * shape[3]))
        self.probabilities = np.memmap(path, np.float32, "r+", shape=tuple(shape))
        return self.probabilities

    def write(
        self,
        labels: np.ndarray,
        properties: Mapping[str, Any],
        reader: type,
        template: Path,
        note: Callable[[list[Path]], None] = lambda files: None,
        dicom: "tuple[Mapping[str, Sequence[int]], Series] | None" = None,
    ) -> None:
        """`template` is a file on the grid that the labels must have. `note` sees the finished files first.

        `dicom` has the structures' values, and the series that DICOM objects are to refer to.
        """
        try:
            if self.probabilities is not None:
                archive = zipfile.ZipFile(self._stage(".npz"), "w", zipfile.ZIP_DEFLATED, compresslevel=1)
                with archive, archive.open("probabilities.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, self.probabilities)
                write_case_properties(self._staging, self.name, properties)
            write_labels_file(labels, properties, reader, template, self._stage(self.ending))
            if dicom and self.dicom_formats:
                self._write_dicom(*dicom)
            others = self._endings(self.probabilities is not None, self.dicom_formats)[1:]
            others += [".json"] * self._stage(".json").exists()
            finished = [self._stage(ending) for ending in (*others, self.ending)]
            note(finished)
            for path in finished:
                publish(path, self.folder / path.name)
        finally:
            self.discard()

    def discard(self) -> None:
        self.probabilities = None
        shutil.rmtree(self._staging, ignore_errors=True)
