"""Whether a dataset has structures so thin that a network needs more width at full resolution."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from ..core.errors import InputError
from ..core.threads import map_in_threads
from ..scans.reading import read_scan
from ..store import folders
from ..store.preprocessed import TRUTHS
from ..store.staleness import raw_cases

# In voxels. A line crosses a vessel of 1 to 2 voxels in under 2, and ACDC's heart muscle in about 7.
THIN_CHORD = 3
SAMPLED_CASES = 8
COARSE_RATIO = 2


def mean_chords(labels: np.ndarray, spacing: Sequence[float]) -> dict[int, float]:
    """For each value of (D, H, W) labels, the millimetres that a line along a fine axis stays inside it."""
    voxels = np.bincount(labels.ravel())
    axes = [axis for axis in range(3) if spacing[axis] < COARSE_RATIO * min(spacing) and labels.shape[axis] > 1]
    lengths, entries = np.zeros(len(voxels)), np.zeros(len(voxels))
    for axis in axes:
        lines = np.moveaxis(labels, axis, 0)
        entered = np.concatenate([lines[0].ravel(), lines[1:][lines[1:] != lines[:-1]]])
        entries += np.bincount(entered, minlength=len(voxels))
        lengths += voxels * spacing[axis]
    return {int(value): lengths[value] / entries[value] for value in np.flatnonzero(entries)}


def _label_files(dataset: str, ending: str) -> list[Path]:
    copies = sorted((folders.root(folders.PREPROCESSED) / dataset / TRUTHS).glob(f"[!.]*{ending}"))
    files = [case.label for _, case in sorted(raw_cases(dataset).items())] or copies
    return files[:: -(-len(files) // SAMPLED_CASES) or 1]


def thinnest_chord(plans: Mapping[str, Any], dataset_json: Mapping[str, Any]) -> float:
    """In millimetres: of the class whose median over some cases is least."""
    manager = PlansManager(dict(plans))
    classes = [int(value) for value in manager.get_label_manager(dataset_json).all_labels if value]

    def of_case(path: Path) -> dict[int, float]:
        try:
            scan = read_scan([path], manager.image_reader_writer_class, is_label=True)
        except InputError:
            # Preprocessing will name the file.
            return {}
        labels = np.nan_to_num(scan.voxels[0]).clip(0, max(classes) + 1).astype(np.uint16)
        return mean_chords(labels, scan.geometry.spacing.tolist())

    cases = map_in_threads(of_case, _label_files(plans["dataset_name"], dataset_json["file_ending"]))
    by_class = ([case[value] for case in cases if value in case] for value in classes)
    return min((float(np.median(chords)) for chords in by_class if chords), default=float("inf"))


def is_thin(chord: float, spacing: Sequence[float]) -> bool:
    return chord < THIN_CHORD * min(spacing)
