"""Predicts a folder of cases. A broken one is named, and stops no other."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..compat.checkpoint_names import PTH_SUFFIX, SAFETENSORS_SUFFIX
from ..core.errors import InputError, some
from ..scans.cases import VOLUME_ENDINGS
from ..scans.inputs import find_inputs
from ..scans.meanings import channel_names, structure_values
from ..scans.reading import read_scan, spacing_file
from .case_reader import Arrived, read_case
from .ensemble import Ensemble, ReadyCase
from .output_folder import OutputFolder, digests
from .outputs import DICOM_ENDINGS, CaseOutput
from .overlap import overlap
from .postprocessing import Postprocessing

# Called as each case ends, with its name, what went wrong if anything, and the number of cases to do.
Report = Callable[[str, str | None, int], None]


class ReadCase(NamedTuple):
    case: ReadyCase
    # Without its voxels, which the writer has no use for.
    arrived: Arrived
    # Of the files that it was read from.
    digests: list[str | None]


@dataclass
class FolderRun:
    ensemble: Ensemble
    source: Path
    target: Path
    previous_stage: Path | None
    save_probabilities: bool
    postprocess: Postprocessing | None
    formats: Sequence[str]

    def __post_init__(self) -> None:
        model = self.ensemble.models[0]
        self._model_ending, self._reader = model.dataset_json["file_ending"], model.plans.image_reader_writer_class
        self._ending = ".nii.gz" if self.formats else self._model_ending
        self._dicom_formats = [name for name in DICOM_ENDINGS if name in self.formats]
        self._structures = structure_values(model.dataset_json)
        if self.previous_stage is None:
            self.ensemble.load_first_stages()
        elif self.previous_stage.resolve() == self.target.resolve():
            raise InputError("The output would overwrite the first stage's predictions; give another folder.")
        inputs = find_inputs(self.source, channel_names(model.dataset_json), self._model_ending)
        self._cases, self._problems = inputs.cases, inputs.problems
        self._require_formats()
        self._folder = OutputFolder(self.target, self._settings())

    def _require_formats(self) -> None:
        if unknown := set(self.formats) - {"nifti", *DICOM_ENDINGS}:
            raise InputError(f"The format {unknown.pop()} is unknown; use nifti, {', '.join(DICOM_ENDINGS)}.")
        if self.formats and self._model_ending.lower() not in VOLUME_ENDINGS:
            raise InputError(f"This model is for {self._model_ending} files, and writes no other format.")
        if self._dicom_formats and self._cases and not any(sources[0].is_dicom for sources in self._cases.values()):
            raise InputError(f"No {self._dicom_formats[0]} can be written, since the scans are not DICOM.")

    def _settings(self) -> dict[str, Any]:
        ensemble = self.ensemble
        return {
            "models": [[model.folder.dataset, model.folder.name, *model.networks] for model in ensemble.models],
            "postprocessing": self.postprocess is not None,
            # One name for both formats, since the default follows the nnU-Net release. `weights` tells them apart.
            "checkpoint": ensemble.options.checkpoint.replace(SAFETENSORS_SUFFIX, PTH_SUFFIX),
            **{key: getattr(ensemble.options, key) for key in ("step_size", "mirroring")},
            **({} if ensemble.options.reorient else {"as_stored": True}),
            **({"fast": True} if ensemble.options.fast else {}),
            "weights": [ensemble.fingerprint, *([] if self.previous_stage else ensemble.first_stage_fingerprints())],
            "postprocessing_steps": self.postprocess.steps if self.postprocess else [],
        }

    def _previous_labels(self, case: str) -> Path | None:
        return self.previous_stage / (case + self._ending) if self.previous_stage else None

    def _sources(self, case: str) -> list[Path]:
        previous = self._previous_labels(case)
        sidecar = spacing_file(self._cases[case][0].path, is_label=False)
        return [*(file for source in self._cases[case] for file in source.files()), *filter(None, [previous, sidecar])]

    def outputs_to_make(self, part: int, parts: int, resume: bool) -> list[CaseOutput]:
        if not 0 <= part < parts:
            raise InputError(f"Part {part} of {parts} does not exist; parts count from 0.")
        names = sorted([*self._cases, *self._problems])
        outputs = [CaseOutput(self.target, name, self._ending, self._dicom_formats) for name in names[part::parts]]
        scan_files = {source.path.resolve() for sources in self._cases.values() for source in sources}
        if lost := [
            path.name for output in outputs for path in output.existing_files() if path.resolve() in scan_files
        ]:
            raise InputError(
                f"Predicting into {self.target} would replace the input {some(lost)}. Give another folder."
            )
        if resume:
            scans = {name: self._sources(name) for name in self._cases}
            outputs = self._folder.unfinished(outputs, scans, self.save_probabilities)
        self._folder.clear(outputs, set(names), self._ending)
        arguments = {"list_of_lists_or_source_folder": str(self.source), "save_probabilities": self.save_probabilities}
        self._folder.open(self.ensemble.models[0], arguments)
        return outputs

    def _read(self, output: CaseOutput) -> ReadCase:
        name = output.name
        if name in self._problems:
            raise InputError(self._problems[name])
        sources, previous = digests(self._sources(name)), None
        arrived = read_case(self._cases[name], self._reader, self._model_ending, output)
        scan = arrived.scan
        if self._dicom_formats and not arrived.series:
            raise InputError(f"its first channel is not DICOM, so no {self._dicom_formats[0]} can refer to it")
        if path := self._previous_labels(name):
            labels = read_scan([path], self._reader, is_label=True)
            if difference := labels.geometry.difference(scan.geometry):
                raise InputError(f"{path.name} is on another grid than {self._cases[name][0].path.name}: {difference}")
            previous = labels.voxels[0]
        emptied = arrived._replace(scan=replace(scan, voxels=np.empty(0)))
        return ReadCase(self.ensemble.prepare(scan, previous), emptied, sources)

    def _compute(self, output: CaseOutput, read: ReadCase) -> Callable[[], None]:
        reserve = output.reserve_probabilities if self.save_probabilities else None
        labels, crop, evidence = self.ensemble.segment(read.case, reserve, with_evidence=True)
        (scan, template, series), scans, assess = read.arrived, read.digests, self.ensemble.assess

        def write() -> None:
            assert evidence is not None
            finished = self.postprocess(labels) if self.postprocess else labels
            trust = assess(finished, scan.geometry, evidence)
            note = partial(self._folder.note, output.name, self.source, scans, trust)
            dicom = (self._structures, series) if series else None
            output.write(finished, {**crop, **scan.properties}, self._reader, template, note, dicom)

        return write

    def make(self, outputs: Sequence[CaseOutput], readers: int, writers: int, report: Report) -> dict[str, str]:
        failures = {}
        try:
            with closing(overlap(outputs, self._read, self._compute, readers, writers)) as finished:
                for done, (output, error) in enumerate(finished, start=1):
                    if error:
                        output.discard()
                        failures[output.name] = str(error) if isinstance(error, InputError) else repr(error)
                    report(output.name, failures.get(output.name), len(outputs))
                    for window in self.ensemble.windows:
                        window.folds.expect(window.folds.seconds / done * (len(outputs) - done))
        except KeyboardInterrupt:
            for output in outputs:
                output.discard()
            raise
        finally:
            self._folder.write_table()
        return failures
