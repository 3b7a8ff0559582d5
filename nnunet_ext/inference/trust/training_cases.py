"""What a model's training cases were like: their volumes, their held-out Dice and their appearance."""

import logging
import os
import re
from dataclasses import dataclass
from math import isfinite
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from ...core.files import read_json
from ...scans.meanings import structure_values
from ...store import folders
from ...store.appearance import Appearance, evenly_spaced, sample_appearances
from ...store.fold_folder import finished_validation
from ...store.model_folder import APPEARANCES, VALIDATED_STRUCTURES
from ...store.preprocessed import PreprocessedData
from ..model import Model
from ..training_scans import geometry_if_readable

MAX_HEADERS = 100
# Fewer say nothing about what is usual.
MIN_CASES = 3
LOGGER = logging.getLogger("nnunet_ext")


@dataclass(frozen=True)
class ValidatedStructure:
    """The lists are sorted, so they tell nothing of any one case."""

    cases: int
    cases_with_it: int
    volumes_ml: list[float]
    held_out_dice: list[float]


def _voxel_ml(path: Path) -> float | None:
    geometry = geometry_if_readable(path)
    return geometry.voxel_ml if geometry else None


def _validated_cases(model: Model) -> dict[Path, dict[tuple[int, ...], Any]]:
    """By each case's validation file, nnU-Net's metrics of each label or region."""
    cases: dict[str, tuple[Path, dict[tuple[int, ...], Any]]] = {}
    # `fold_all` comes last, and stands in only for cases that no other fold has.
    for fold in sorted(model.folder.path.glob("fold_*")):
        for case in (finished_validation(fold) or {}).get("metric_per_case", ()):
            name = Path(case["prediction_file"]).name
            by_values = {
                tuple(sorted(map(int, re.findall(r"\b\d+", key)))): own for key, own in case["metrics"].items()
            }
            cases.setdefault(name, (fold / "validation" / name, by_values))
    return dict(cases.values())


def validated_structures(model: Model) -> dict[str, ValidatedStructure]:
    """From a bundle's record, or from the summaries of the folds' validations. Empty if there is neither."""
    if (bundled := model.folder.path / VALIDATED_STRUCTURES).exists():
        return TypeAdapter(dict[str, ValidatedStructure]).validate_python(read_json(bundled))
    cases = _validated_cases(model)
    # Partly annotated cases do not show a structure's whole volume.
    sampled = [] if model.labels.has_ignore_label else evenly_spaced(list(cases), MAX_HEADERS)
    voxel_ml, structures = {path: ml for path in sampled if (ml := _voxel_ml(path))}, {}
    for name, values in structure_values(model.dataset_json).items():
        own = {path: metrics[values] for path, metrics in cases.items() if values in metrics}
        volumes = [metrics["n_ref"] * voxel_ml[path] for path, metrics in own.items() if path in voxel_ml]
        held_out = [metrics["Dice"] for path, metrics in own.items() if path.parents[1].name != "fold_all"]
        if own:
            present = sum(metrics["n_ref"] > 0 for metrics in own.values())
            structures[name] = ValidatedStructure(
                len(own), present, sorted(filter(None, volumes)), sorted(filter(isfinite, held_out))
            )
    return structures


def training_appearances(model: Model) -> list[Appearance]:
    """From the record that our trainers and bundles keep, or else from the preprocessed data, if that is here."""
    if (recorded := model.folder.path / APPEARANCES).exists():
        return read_json(recorded)
    if not os.environ.get(folders.PREPROCESSED):
        return []
    try:
        found = sample_appearances(PreprocessedData(model.plans.plans, model.folder.configuration))
    except (OSError, RuntimeError, ValueError):
        # Data that is being preprocessed again must not stop a prediction.
        return []
    return [each for each in found if len(each) == model.image_channels]


@dataclass(frozen=True)
class TrainingCases:
    structures: dict[str, ValidatedStructure]
    appearances: list[Appearance]

    @staticmethod
    def of(model: Model) -> "TrainingCases":
        """Says once what cannot be checked."""
        structures = {name: own for name, own in validated_structures(model).items() if own.cases >= MIN_CASES}
        appearances = found if len(found := training_appearances(model)) >= MIN_CASES else []
        has_volumes = any(len(own.volumes_ml) >= MIN_CASES for own in structures.values())
        known = {"volumes": has_volumes, "missing structures": structures, "intensities": appearances}
        if unknown := [subject for subject, evidence in known.items() if not evidence]:
            LOGGER.warning(
                f"{model.folder.name} shows too little of its training cases to warn of {' or '.join(unknown)}."
            )
        return TrainingCases(structures, appearances)
