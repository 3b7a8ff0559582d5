"""What is said of one prediction: each structure's volume, agreement and warnings, and where to look."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import isnan

import numpy as np

from ...scans.geometry import Geometry
from ...scans.meanings import channel_names, structure_values
from ...scans.reading import count_values
from ...store.appearance import Appearance
from ..model import Model
from . import unusual
from .training_cases import TrainingCases


@dataclass(frozen=True)
class Evidence:
    """What was seen while a case was predicted."""

    # By structure. NaN where no fold found it.
    agreement: Mapping[str, float]
    # The voxel around which the folds differ most, in the scan's own order.
    dispute: list[int] | None
    appearance: Appearance
    # Those that `allow_unusual` has overruled.
    objections: Sequence[str]


@dataclass(frozen=True)
class StructureTrust:
    """One row of `cases.csv`.

    Attributes:
        label: The name of a label or region.
        volume_ml: None for a picture, which has no volume.
        agreement: The mean pairwise Dice between the folds. None if no fold found the structure.
        warnings: In words, what is unusual for the training set: in this structure, or in the whole scan.
    """

    label: str
    volume_ml: float | None
    agreement: float | None
    warnings: list[str]


@dataclass(frozen=True)
class Trust:
    """How far one prediction can be trusted.

    Attributes:
        structures: In the order of `dataset.json`.
        doubts: Why a person should look at it: each warning, and each low agreement. Empty for most cases.
        agreement: The structures' mean, in which one that is missing against all training cases counts as 0.
        dispute: The (z, y, x) index around which the folds differ most. None if they differ nowhere.
    """

    structures: list[StructureTrust]
    doubts: list[str]
    agreement: float | None
    dispute: list[int] | None

    @property
    def rank(self) -> tuple[bool, float]:
        """Sorts the case that most needs a person's eye first."""
        return not self.doubts, 1 if self.agreement is None else self.agreement


class Assessor:
    def __init__(self, model: Model) -> None:
        self._model, self._usual = model, TrainingCases.of(model)
        self._structures = structure_values(model.dataset_json)

    def __call__(self, labels: np.ndarray, geometry: Geometry, evidence: Evidence) -> Trust:
        description, usual = self._model.dataset_json, self._usual
        counts = count_values(labels, 1 + int(max(self._model.labels.all_labels)))
        of_scan = [
            *evidence.objections,
            *unusual.of_appearance(evidence.appearance, usual.appearances, channel_names(description)),
        ]
        structures, doubts, scores = [], list(of_scan), []
        for name, values in self._structures.items():
            voxels, known = int(counts[list(values)].sum()), usual.structures.get(name)
            volume = None if geometry.voxel_ml is None else round(voxels * geometry.voxel_ml, 6)
            warnings = (
                list(unusual.of_structure(name, voxels > 0, volume, known, len(usual.structures))) if known else []
            )
            agreement = None if isnan(evidence.agreement[name]) else round(evidence.agreement[name], 4)
            structures.append(StructureTrust(name, volume, agreement, [*warnings, *of_scan]))
            doubts += warnings
            if warnings and not voxels:
                scores.append(0.0)
            elif agreement is not None:
                scores.append(agreement)
                if agreement < unusual.doubtful_agreement(known):
                    doubts.append(f"{name} has an agreement of only {agreement:.2f}")
        return Trust(structures, doubts, round(float(np.mean(scores)), 4) if scores else None, evidence.dispute)
