"""Scores files of predictions against files of reference labels."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
from nnunetv2.utilities.label_handling.label_handling import LabelManager

from ..core.errors import InputError, some
from ..core.threads import map_in_threads
from ..scans.cases import find_label_files
from ..scans.geometry import Geometry
from ..scans.meanings import structure_values
from ..scans.reading import distinct_values, read_scan, reader_for
from .defaults import MIN_LESION_MM3, NSD_TOLERANCE_MM
from .lesions import LesionScores, score_lesions
from .metrics import Scores, score_case

MAX_LABEL = 4095


@dataclass(frozen=True)
class AllScores(LesionScores, Scores):
    """Of one structure in one case."""


MEASURES = tuple(field.name for field in fields(AllScores))
# By case, then by structure.
CaseScores = Mapping[str, Mapping[str, AllScores]]
# A case's reference and its prediction.
Pair = tuple[Path, Path]


class Scorer:
    def __init__(
        self, dataset_json: Any, tolerance: float = NSD_TOLERANCE_MM, min_lesion: float = MIN_LESION_MM3
    ) -> None:
        if not 0 <= min_lesion < float("inf"):
            raise InputError(f"A least lesion size of {min_lesion} is not allowed; give mm³, from 0 up.")
        if not 0 <= tolerance < float("inf"):
            raise InputError(f"An NSD tolerance of {tolerance} is not allowed; give millimetres, from 0 up.")
        self.structures = structure_values(dataset_json)
        try:
            labels = LabelManager(dataset_json["labels"], dataset_json.get("regions_class_order"))
        except (AssertionError, RuntimeError, TypeError, ValueError) as error:
            raise InputError(f"nnU-Net rejects the labels in dataset.json: {error}") from error
        self.ending: str = dataset_json.get("file_ending")
        if not (isinstance(self.ending, str) and self.ending.startswith(".")):
            raise InputError('dataset.json needs a `file_ending`, such as ".nii.gz".')
        if not self.structures or not 0 <= min(labels.all_labels) <= max(labels.all_labels) <= MAX_LABEL:
            raise InputError(f"dataset.json needs a label besides the background, and values from 0 to {MAX_LABEL}.")
        self.dataset_json, self.tolerance, self.labels = dataset_json, tolerance, labels
        self.min_lesion = min_lesion

    def read_labels(self, path: Path, reader: type) -> tuple[np.ndarray, Geometry]:
        """(D, H, W)."""
        scan = read_scan([path], reader, is_label=True)
        voxels = scan.voxels
        if len(voxels) > 1:
            raise InputError(f"{path} has {len(voxels)} channels, so it is no label map")
        known = {*self.labels.all_labels, self.labels.ignore_label}
        if unknown := sorted(set(distinct_values(voxels).tolist()) - known):
            raise InputError(f"{path} has the value {unknown[0]:g}, which is not a label in dataset.json")
        kind = np.min_scalar_type(int(max(self.labels.all_labels)) + 1)
        return np.ascontiguousarray(voxels[0], kind), scan.geometry

    def _read_pair(self, pair: Pair, reader: type) -> tuple[np.ndarray, np.ndarray, Geometry]:
        (reference, grid), (prediction, other_grid) = (self.read_labels(path, reader) for path in pair)
        if difference := other_grid.difference(grid):
            raise InputError(f"the prediction is on another grid: {difference}")
        # nnU-Net's copy of a TIFF label lacks the file that has its spacing.
        return reference, prediction, grid if grid.has_spacing else other_grid

    def of_each[Result](
        self, pairs: Mapping[str, Pair], measure: Callable[[np.ndarray, np.ndarray, Geometry], Result]
    ) -> dict[str, Result]:
        """`measure` gets each case's reference and prediction. One error names all the cases that cannot be read."""
        reader, problems, results = reader_for(self.dataset_json, next(iter(pairs.values()))[0]), {}, {}

        def attempt(case: str) -> None:
            try:
                results[case] = measure(*self._read_pair(pairs[case], reader))
            except InputError as error:
                problems[case] = f"{case}: {error}"

        map_in_threads(attempt, pairs)
        if lines := [problems[case] for case in pairs if case in problems]:
            raise InputError("\n".join([f"{len(lines)} of {len(pairs)} cases cannot be scored.", *lines[:20]]))
        return {case: results[case] for case in pairs}

    def _score(self, reference: np.ndarray, prediction: np.ndarray, grid: Geometry) -> dict[str, AllScores]:
        # A single slice is a 2D image, whose top and bottom are no surfaces.
        spacing = [mm for mm, size in zip(grid.spacing.tolist(), reference.shape, strict=True) if size > 1]
        case = reference.squeeze(), prediction.squeeze(), spacing, self.structures, self.labels.ignore_label
        overlaps, lesions = score_case(*case, self.tolerance), score_lesions(*case, self.min_lesion)
        return {name: AllScores(**asdict(overlaps[name]), **asdict(lesions[name])) for name in self.structures}

    def score_files(self, pairs: Mapping[str, Pair]) -> CaseScores:
        return self.of_each(pairs, self._score)

    def pair_folders(self, references: Path, predictions: Path) -> dict[str, Pair]:
        """Every reference needs a prediction. Predictions without a reference are passed over."""
        (truths, unusable), (found, problems) = (find_label_files(f, self.ending) for f in (references, predictions))
        if not truths:
            raise InputError(f"{references} has no {self.ending} files.")
        if unusable := unusable | {case: problems[case] for case in truths if case in problems}:
            raise InputError(f"{some(unusable)} cannot be scored: {next(iter(unusable.values()))}.")
        if missing := [case for case in truths if case not in found]:
            raise InputError(f"{predictions} has no prediction of {some(missing)}.")
        return {case: (path, found[case]) for case, path in truths.items()}

    def score_folders(self, references: Path, predictions: Path) -> CaseScores:
        return self.score_files(self.pair_folders(references, predictions))


def as_array(scores: CaseScores, measure: str) -> np.ndarray:
    """(cases, structures)."""
    return np.array(
        [[getattr(of_structure, measure) for of_structure in case.values()] for case in scores.values()], float
    )
