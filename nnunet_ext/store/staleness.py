"""Whether preprocessed data still is what the raw dataset would give. nnU-Net keeps no record of that."""

import filecmp
import logging
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from ..compat.datasets import load_case, open_dataset
from ..compat.preprocessed_files import get_preprocessing_time
from ..core.errors import InputError, some
from ..core.files import read_json, write_atomically, write_json
from ..scans.cases import RawCase, list_cases
from ..scans.geometry import Geometry
from . import folders
from .plans import is_from_our_planner
from .preprocessed import TRUTHS, PreprocessedData

# In a subfolder, since nnU-Net tells the format of the data from the endings of all files beside it.
RECORD = "made_from/raw_files.json"
MEANINGFUL_KEYS = ("labels", "regions_class_order", "channel_names", "file_ending")
# Copying a dataset makes every file look new. An edited one is among the newest, so the search ends after this many.
UNCHANGED_TO_STOP = 3
TOLERANCE = 1e-3
LOGGER = logging.getLogger("nnunet_ext")


def raw_cases(dataset: str) -> dict[str, RawCase]:
    """Empty on a machine that lacks the raw data."""
    folder = folders.root(folders.RAW) / dataset if os.environ.get(folders.RAW) else None
    if not folder or not (folder / "dataset.json").exists():
        return {}
    cases = list_cases(folder, read_json(folder / "dataset.json"))
    return {name: case for name, case in cases.items() if case.images}


def stamps(case: RawCase) -> list[list[float]]:
    """Each file's size and time of change. The second time also shows an older file that was moved into place."""
    stats = [path.stat() for path in (case.label, *case.channels) if path.exists()]
    return [[stat.st_size, max(stat.st_mtime, stat.st_ctime)] for stat in stats]


def changed_description(dataset: str) -> list[str]:
    """The keys that were edited in the raw dataset.json after nnU-Net copied it."""
    raw, copy = (folders.root(root) / dataset / "dataset.json" for root in (folders.RAW, folders.PREPROCESSED))
    if not copy.exists() or raw.stat().st_mtime <= copy.stat().st_mtime:
        return []
    new, old = read_json(raw), read_json(copy)
    return [key for key in MEANINGFUL_KEYS if new.get(key) != old.get(key)]


def _truth(data: PreprocessedData, name: str, dataset_json: Any) -> Path:
    return data.folder.with_name(TRUTHS) / (name + dataset_json["file_ending"])


def _differs_from_its_copy(label: Path, copy: Path) -> bool:
    return not label.exists() or (copy.exists() and not filecmp.cmp(label, copy, shallow=False))


def _preprocesses_differently(data: PreprocessedData, name: str, case: RawCase, dataset_json: Any) -> bool:
    plans = PlansManager(dict(data.plans))
    configuration = plans.get_configuration(data.name)
    files = [str(path) for path in case.channels], str(case.label)
    try:
        *new, found = configuration.preprocessor_class(verbose=False).run_case(
            *files, plans, configuration, dataset_json
        )
    except Exception:
        # It once could be preprocessed, so it has changed.
        return True
    old = load_case(open_dataset(data.folder, [name]), name)[:2]
    if Geometry.of_properties(found, ()).difference(Geometry.of_properties(data.properties(name), ())):
        return True
    return not all(
        one.shape == other.shape and np.allclose(one[:], other, atol=TOLERANCE)
        for one, other in zip(old, new, strict=True)
    )


def _edited_case(data: PreprocessedData, cases: Mapping[str, RawCase]) -> str | None:
    """Only a case that looks edited is preprocessed again, to be sure."""
    dataset_json, newer = read_json(data.folder.with_name("dataset.json")), {}
    for name, case in cases.items():
        changed_at = max((time for _, time in stamps(case)), default=0)
        if _differs_from_its_copy(case.label, _truth(data, name, dataset_json)):
            if _preprocesses_differently(data, name, case, dataset_json):
                return name
            # nnU-Net renews the copy only from a file with a later time.
            write_atomically(_truth(data, name, dataset_json), case.label.read_bytes())
        elif changed_at > get_preprocessing_time(data.folder, name):
            newer[name] = changed_at
    for name in sorted(newer, key=newer.__getitem__, reverse=True)[:UNCHANGED_TO_STOP]:
        if _preprocesses_differently(data, name, cases[name], dataset_json):
            return name
    if len(newer) > UNCHANGED_TO_STOP:
        LOGGER.warning(
            f"{len(newer)} raw cases of {data.dataset} are newer than their preprocessed data, as after a copy. Their "
            f"labels are unchanged, and so are the images of the newest {UNCHANGED_TO_STOP}; no other was compared."
        )
    return None


def why_stale(data: PreprocessedData) -> str | None:
    """In words, how the raw dataset has changed since. None if it has not, or is not on this machine."""
    if not (cases := raw_cases(data.dataset)):
        return None
    if added := sorted(cases.keys() - set(data.names)):
        return f"it has gained {some(added)}"
    if removed := sorted(set(data.names) - cases.keys()):
        return f"it has lost {some(removed)}"
    if keys := changed_description(data.dataset):
        return f"{keys[0]} in its dataset.json changed"
    path, description = data.folder / RECORD, read_json(folders.root(folders.RAW) / data.dataset / "dataset.json")
    now: dict[str, Any] = {
        "label_values": list(description["labels"].values()),
        "files": {n: stamps(c) for n, c in cases.items()},
    }
    record = read_json(path) if path.exists() else {**now, "files": {}}
    if record["label_values"] != now["label_values"]:
        return "labels in its dataset.json changed"
    unknown = {name: case for name, case in cases.items() if record["files"].get(name) != now["files"][name]}
    if edited := _edited_case(data, unknown):
        return f"the labels or images of {edited} changed"
    if unknown:
        # The folder may be read-only, and the record only spares this work.
        with suppress(OSError):
            path.parent.mkdir(exist_ok=True)
            write_json(path, now)
    return None


def require_fresh(data: PreprocessedData) -> None:
    if cause := why_stale(data):
        number = folders.dataset_id(data.dataset)
        stock = f"`nnUNetv2_plan_and_preprocess -d {number} --clean`, with the options that you gave it before"
        raise InputError(
            f"The raw dataset {data.dataset} is no longer what was preprocessed: {cause}. Run "
            f"{'your `nnunet-ext plan` command again' if is_from_our_planner(data.plans) else stock}."
        )
