"""nnU-Net's own plans for a dataset, which decide spacing, normalisation and resampling for ours too."""

import io
from collections.abc import Collection, Mapping, Sequence
from contextlib import redirect_stdout
from typing import Any

import torch
from nnunetv2.configuration import default_n_proc_DA
from nnunetv2.experiment_planning.experiment_planners.default_experiment_planner import ExperimentPlanner
from nnunetv2.experiment_planning.plan_and_preprocess_api import extract_fingerprint_dataset
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans
from nnunetv2.utilities.json_export import recursive_fix_for_json_export

from ..compat.preprocessing import get_fingerprint_reader_name
from ..core.errors import InputError
from ..core.files import read_json
from ..core.threads import map_in_threads
from ..scans.cases import RawCase
from ..scans.orientation import RAS, ModelOrder, Stored, Turn
from ..scans.reading import REORIENTING, read_geometry, reader_for
from ..store import folders
from ..store.model_folder import REORIENTING_SUFFIX
from ..store.staleness import changed_description, raw_cases
from .shared_data import require_readable_by_nnunet


class UnsavedPlanner(ExperimentPlanner):
    """Plans as nnU-Net does, but writes no plans file, and allocates no weights for the U-Nets that it weighs."""

    @staticmethod
    def static_estimate_VRAM_usage(patch_size: Any, input_channels: int, output_channels: int, *network: Any) -> int:
        with torch.device("meta"):
            unet = get_network_from_plans(*network, input_channels, output_channels, allow_init=False)
        return unet.compute_conv_feature_map_size(patch_size)

    def save_plans(self, plans: dict[str, Any]) -> None:
        recursive_fix_for_json_export(plans)


class ReaderPlanner(UnsavedPlanner):
    """Plans for the cases as `reader` gives them, whichever reader the fingerprint was extracted with."""

    def __init__(self, dataset: str, reader: type, file_orders: Sequence[str]) -> None:
        super().__init__(dataset)
        self._reader = reader
        is_ras = (get_fingerprint_reader_name(self.dataset_fingerprint) or "").endswith(REORIENTING_SUFFIX)
        reorients = reader in REORIENTING.values()
        turns = [Turn.between(RAS if is_ras else order, RAS if reorients else order) for order in file_orders]
        for key in ("spacings", "shapes_after_crop"):
            stored = self.dataset_fingerprint[key]
            self.dataset_fingerprint[key] = [turn.pick(sizes) for turn, sizes in zip(turns, stored, strict=True)]

    def determine_reader_writer(self) -> type:
        return self._reader


def _read_orientations(cases: Mapping[str, RawCase]) -> dict[str, Stored]:
    """Return the orientation of each case's file, or nothing unless all cases have one."""
    try:
        geometries = map_in_threads(lambda case: read_geometry(case.channels[0]), cases.values())
    except (OSError, ValueError, EOFError):
        # Preprocessing will name the file.
        return {}
    scans = [geometry.stored for geometry in geometries if geometry and geometry.stored.order]
    return dict(zip(cases, scans, strict=True)) if len(scans) == len(cases) else {}


def _get_required_reader(file_order_reader: type, scans: Collection[Stored], reorient: bool) -> type | None:
    """Return the reader that the scans need, or None if it and its reorienting counterpart both suit them.

    Scans with different axis orders must be reoriented before they are resampled. Flips can be left to training.
    RAS does not suit headers without a valid orientation, or thick slices in several planes.
    """
    if not (order := ModelOrder.of(scans)):
        return None
    if not (reorient and order.is_single):
        return file_order_reader
    return REORIENTING[file_order_reader] if len({order.turn(scan).axes for scan in scans}) > 1 else None


def _require_fingerprint(dataset: str, cases: Mapping[str, RawCase]) -> None:
    if not cases:
        raise InputError(f"{dataset} has neither nnUNetPlans.json nor raw cases; see `nnunet-ext check -d {dataset}`.")
    path = folders.root(folders.PREPROCESSED) / dataset / "dataset_fingerprint.json"
    changed_at = max(file.stat().st_mtime for c in cases.values() for file in (c.label, *c.channels) if file.exists())
    if not path.exists() or path.stat().st_mtime < changed_at or len(read_json(path)["spacings"]) != len(cases):
        require_readable_by_nnunet(dataset)
        processes = max(1, default_n_proc_DA)
        extract_fingerprint_dataset(folders.dataset_id(dataset), num_processes=processes, verbose=False)


def stock_plans(dataset: str, reorient: bool) -> dict[str, Any]:
    """`nnUNetPlans`, with any edits of the user's, if it suits the raw data, or else what nnU-Net would plan."""
    path, cases = folders.root(folders.PREPROCESSED) / dataset / "nnUNetPlans.json", raw_cases(dataset)
    description = read_json(folders.root(folders.RAW) / dataset / "dataset.json") if cases else {}
    file_order_reader = reader_for(description, next(iter(cases.values())).channels[0]) if cases else None
    scans = _read_orientations(cases) if file_order_reader in REORIENTING else {}
    reader = _get_required_reader(file_order_reader, scans.values(), reorient) if file_order_reader else None
    if path.exists() and cases and (keys := changed_description(dataset)):
        raise InputError(
            f"{keys[0]} in the dataset.json of {dataset} changed after nnUNetPlans was made from it. Run "
            f"`nnUNetv2_plan_and_preprocess -d {folders.dataset_id(dataset)} --clean` first."
        )
    if path.exists():
        plans = read_json(path)
        if reader is None or plans["image_reader_writer"] == reader.__name__:
            return plans
    _require_fingerprint(dataset, cases)
    with redirect_stdout(io.StringIO()):
        if reader is None:
            return UnsavedPlanner(dataset).plan_experiment()
        # nnU-Net takes the cases in the order in which dataset.json lists them, if it does.
        file_orders = [str(scans[name].order) for name in description.get("dataset", scans)]
        return ReaderPlanner(dataset, reader, file_orders).plan_experiment()
