"""Preprocessed data is shared between plans exactly when they would preprocess it the same way."""

import hashlib
import io
import json
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from nnunetv2.configuration import default_n_proc_DA
from nnunetv2.experiment_planning.plan_and_preprocess_api import preprocess_dataset

from ..compat.preprocessed_files import has_foreground_samples, is_readable, require_readable
from ..core.errors import InputError
from ..core.files import read_json, write_json
from ..store import folders
from ..store.plans import resolve
from ..store.preprocessed import TRUTHS, PreprocessedData
from ..store.staleness import raw_cases, why_stale

PLANS_KEYS = ("image_reader_writer", "transpose_forward", "foreground_intensity_properties_per_channel")
CONFIGURATION_KEYS = (
    "preprocessor_name",
    "spacing",
    "normalization_schemes",
    "use_mask_for_norm",
    "resampling_fn_data",
    "resampling_fn_data_kwargs",
    "resampling_fn_seg",
    "resampling_fn_seg_kwargs",
)
# nnU-Net's own number for full-resolution volumes, which is bound by memory.
MAX_PROCESSES = 4


def preprocessing_of(plans: Mapping[str, Any], configuration: Mapping[str, Any]) -> dict[str, Any]:
    return {key: plans.get(key) for key in PLANS_KEYS} | {key: configuration[key] for key in CONFIGURATION_KEYS}


def _dataset_folder(plans: Mapping[str, Any]) -> Path:
    return folders.root(folders.PREPROCESSED) / plans["dataset_name"]


def _owned_data(dataset_folder: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each data folder that is named after a plans file, with the preprocessing that this file gives it."""
    names = [path.name for path in dataset_folder.glob("*") if path.is_dir()]
    for path in sorted(dataset_folder.glob("*.json")):
        if any(name.startswith(f"{path.stem}_") for name in names):
            plans = read_json(path)
            for name in plans["configurations"] if isinstance(plans, dict) and "configurations" in plans else ():
                configuration = resolve(plans, name)
                if configuration["data_identifier"] == f"{path.stem}_{name}":
                    yield configuration["data_identifier"], preprocessing_of(plans, configuration)


def require_matching_data(plans: Mapping[str, Any], configuration: Mapping[str, Any]) -> None:
    """Refuses data that is missing, or that its owner has since preprocessed in another way."""
    identifier, dataset = configuration["data_identifier"], plans["dataset_name"]
    if not (_dataset_folder(plans) / identifier).is_dir():
        raise InputError(
            f"{dataset} has no preprocessed data {identifier}: run `nnUNetv2_preprocess` for this configuration, "
            "or `nnunet-ext plan` again if it made these plans."
        )
    require_readable(_dataset_folder(plans) / identifier)
    if identifier.startswith(f"{plans['plans_name']}_"):
        return
    wanted = preprocessing_of(plans, configuration)
    actual = dict(_owned_data(_dataset_folder(plans))).get(identifier, wanted)
    if changed := [key for key in wanted if wanted[key] != actual[key]]:
        raise InputError(
            f"The plans {plans['plans_name']} use the data {identifier}, whose own plans now differ in "
            f"{', '.join(changed)}: plan again."
        )


def _is_usable(plans: Mapping[str, Any], configuration: Mapping[str, Any], identifier: str, cases: int) -> bool:
    data = PreprocessedData({**plans, "configurations": {"": {**configuration, "data_identifier": identifier}}}, "")
    is_complete = len(data.names) == cases and has_foreground_samples(data.folder)
    return is_complete and is_readable(data.folder) and data.folder.with_name(TRUTHS).is_dir() and not why_stale(data)


def _identifier(*made_from: Any) -> str:
    return f"nnUNetExtData_{hashlib.sha256(json.dumps(made_from, sort_keys=True).encode()).hexdigest()[:12]}"


def find_data(plans: Mapping[str, Any], configuration: Mapping[str, Any], cases: int) -> str:
    """The identifier of complete and current data that suits a configuration, or else of the folder to make it in."""
    wanted, dataset_folder = preprocessing_of(plans, configuration), _dataset_folder(plans)
    for identifier, preprocessing in _owned_data(dataset_folder):
        if preprocessing == wanted and _is_usable(plans, configuration, identifier, cases):
            return identifier
    if not (raw := raw_cases(plans["dataset_name"])):
        raise InputError(
            f"{plans['dataset_name']} has no preprocessed data for these plans, and no raw data to make it."
        )
    # A corrected image or label gives new data, and leaves alone what earlier plans use.
    paths = [path for case in raw.values() for path in (case.label, *case.channels) if path.exists()]
    identifier = _identifier(wanted, [(path.name, path.stat().st_size, path.stat().st_mtime) for path in paths])
    while (dataset_folder / identifier).is_dir() and not _is_usable(plans, configuration, identifier, cases):
        identifier = _identifier(identifier)
    return identifier


def require_readable_by_nnunet(dataset: str) -> None:
    if hidden := sorted((folders.root(folders.RAW) / dataset).glob("imagesTr/._*")):
        raise InputError(f"nnU-Net would take {hidden[0]} for a case; see `nnunet-ext check -d {dataset}`.")


def preprocess(plans: Mapping[str, Any], name: str, configuration: Mapping[str, Any]) -> None:
    """Preprocesses into a scratch folder and renames it, because nnU-Net first deletes the folder it writes to."""
    dataset_folder, scratch = _dataset_folder(plans), f"partial_{uuid.uuid4().hex}"
    target = dataset_folder / configuration["data_identifier"]
    scratch_plans = dataset_folder / f"{scratch}.json"
    require_readable_by_nnunet(plans["dataset_name"])
    write_json(scratch_plans, {**plans, "configurations": {name: {**configuration, "data_identifier": scratch}}})
    try:
        processes = max(1, min(MAX_PROCESSES, default_n_proc_DA))
        print(f"Preprocessing {name} into {target}", flush=True)
        # nnU-Net prints the whole configuration. Its progress bar goes to the other stream.
        with redirect_stdout(io.StringIO()):
            preprocess_dataset(folders.dataset_id(plans["dataset_name"]), scratch, [name], [processes])
        # This also renews outdated copies of the labels, and records what the data was made from.
        if cause := why_stale(PreprocessedData(read_json(scratch_plans), name)):
            raise InputError(f"{plans['dataset_name']} was edited while it was preprocessed: {cause}. Plan again.")
        if not target.exists():
            (dataset_folder / scratch).rename(target)
    finally:
        scratch_plans.unlink()
        shutil.rmtree(dataset_folder / scratch, ignore_errors=True)
