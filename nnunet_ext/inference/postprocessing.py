"""Keeps only the largest connected component of some structures. Its file is `nnUNetv2_find_best_configuration`'s."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from scipy.ndimage import find_objects

from ..core.errors import InputError
from ..core.files import read_json, write_json

KEEP_LARGEST = "remove_all_but_largest_component_from_segmentation"


def keep_largest(labels: np.ndarray, labels_or_regions: Any, background_label: int = 0) -> np.ndarray:
    """nnU-Net's step, on no more than the structure's bounding box. It takes a label, a region, or a list of either."""
    # scikit-image takes long to import, and few runs need it.
    from acvl_utils.morphology.morphology_helper import remove_all_but_largest_component

    listed = labels_or_regions if isinstance(labels_or_regions, Sequence) else [labels_or_regions]
    mask, kept = np.isin(labels, np.hstack(listed)), labels.copy()
    for box in find_objects(mask.view(np.uint8)):
        kept[box][mask[box] & ~remove_all_but_largest_component(mask[box])] = background_label
    return kept


@dataclass(frozen=True)
class Postprocessing:
    # The arguments of each time that the largest component is kept.
    steps: list[dict[str, Any]]

    @staticmethod
    def of(structures: Iterable[Sequence[int]]) -> "Postprocessing":
        return Postprocessing([{"labels_or_regions": list(map(int, values))} for values in structures])

    def __call__(self, labels: np.ndarray) -> np.ndarray:
        for arguments in self.steps:
            labels = keep_largest(labels, **arguments)
        return labels

    def as_stored(self) -> dict[str, Any]:
        return {"postprocessing_fns": [KEEP_LARGEST] * len(self.steps), "postprocessing_kwargs": self.steps}

    def write_into(self, folder: Path) -> Path:
        """Named by its content, so that a later choice changes nothing for a command that names this one."""
        path = folder / f"postprocessing_{hashlib.sha256(json.dumps(self.steps).encode()).hexdigest()[:8]}.json"
        write_json(path, self.as_stored())
        return path


def read_postprocessing(path: Path) -> Postprocessing:
    """Takes the JSON file, its folder, or the pickle beside it, which is never opened because it could run code."""
    path = path / "postprocessing.json" if path.is_dir() else path.with_suffix(".json")
    content = read_json(path)
    if not isinstance(content, dict) or not {"postprocessing_fns", "postprocessing_kwargs"} <= content.keys():
        raise InputError(f"{path} is not a postprocessing.json from crossval or nnUNetv2_find_best_configuration.")
    if unknown := set(content["postprocessing_fns"]) - {KEEP_LARGEST}:
        raise InputError(f"{path} names the step {unknown.pop()}; only {KEEP_LARGEST} is known.")
    return Postprocessing(content["postprocessing_kwargs"])
