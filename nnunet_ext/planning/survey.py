"""What a model's first fold finds out about its training data, and freezes in the plans."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..core.errors import InputError, some
from ..scans.orientation import BODY_AXIS, RAS, ModelOrder, Turn
from ..scans.reading import REORIENTING
from ..store.model_folder import REORIENTING_SUFFIX
from ..store.plans import is_from_our_planner
from ..store.preprocessed import Blob, CaseFacts, CaseTurner, PreprocessedData, in_plans_order
from ..store.settings import TrainingData
from .sides import sided_axes

# How far the spacing of a case that is turned after resampling may be from the planned one.
SPACING_TOLERANCE = 0.1
# nnU-Net's reorienting writer for SimpleITK keeps only one byte of each label.
MAX_REORIENTED_LABEL = 255
MAX_CASES_FOR_SIDES = 200
# In voxels, for the median case that has the class.
TINY_CLASS = 1000


def _turn(order: ModelOrder | None, facts: CaseFacts, data: PreprocessedData) -> Turn:
    return in_plans_order(order.turn(facts.stored), data.transpose) if order else Turn()


def _require_turnable(order: ModelOrder, data: PreprocessedData) -> None:
    """nnU-Net resamples each case along its stored axes, and no later turn restores the resolution that this lost."""
    planned = data.configuration["spacing"]
    spoilt = [
        case
        for case, facts in data.facts.items()
        if (turn := _turn(order, facts, data)).axes != Turn().axes
        and not np.allclose(turn.pick(facts.spacing)[-len(planned) :], planned, rtol=SPACING_TOLERANCE, atol=0)
    ]
    if spoilt and order.is_single:
        raise InputError(
            f"{some(spoilt)} of {data.dataset} are stored with their axes in another order than the rest, so "
            f"{data.plans['plans_name']} resampled them along the wrong axes. Make plans with `nnunet-ext plan`, which "
            "turns every case first."
        )


def _names_reorienting_reader(order: ModelOrder, data: PreprocessedData, labels: Mapping[str, Any]) -> bool:
    """Such a reader changes the order of `nnUNetv2_predict`'s probabilities, which then differs from a stock model's.

    So a model under nnU-Net's own plans gets one only if it makes no difference to its scans, or if they need it.
    """
    has_twin = data.plans["image_reader_writer"] in [reader.__name__ for reader in REORIENTING]
    if not (has_twin and order.is_single) or max(map(np.max, labels.values())) > MAX_REORIENTED_LABEL:
        return False
    is_mixed = CaseTurner(order).turns_any(data)
    return is_mixed or order.usual == RAS or is_from_our_planner(data.plans)


def _sided_axes(order: ModelOrder | None, data: PreprocessedData, labels: Mapping[str, Any]) -> tuple[int, ...]:
    """As axes of the patch."""
    by_midline_axis: dict[int | None, list[dict[Any, Blob]]] = {}
    cases = list(data.facts.values())
    for facts in cases[:: -(-len(cases) // MAX_CASES_FOR_SIDES)]:
        turn, stored, midline_axis = _turn(order, facts, data), facts.stored, None
        if stored.order and stored.is_trusted:
            midline_axis = [BODY_AXIS[letter] for letter in data.transpose.then(turn).pick(stored.order[::-1])].index(0)
        signs, axes = np.where(turn.flips, -1, 1), list(turn.axes)
        blobs = {label: Blob(blob.centre[axes] * signs, blob.spread[axes]) for label, blob in facts.blobs.items()}
        by_midline_axis.setdefault(midline_axis, []).append(blobs)
    found = {axis for midline, alike in by_midline_axis.items() for axis in sided_axes(labels, alike, midline)}
    missing = 3 - len(data.configuration["patch_size"])
    return tuple(sorted(axis - missing for axis in found if axis >= missing))


def _has_tiny_class(data: PreprocessedData) -> bool:
    by_class = data.cases_by_class(data.names).items()
    return any(np.median([data.facts[case].sizes[label] for case in cases]) < TINY_CLASS for label, cases in by_class)


def survey(data: PreprocessedData, labels: Mapping[str, Any], reorient: bool) -> TrainingData:
    order = ModelOrder.of(facts.stored for facts in data.facts.values()) if reorient else None
    of_files = ModelOrder.of(facts.stored._replace(order=facts.file_order) for facts in data.facts.values())
    reorienting_reader = False
    if order and data.plans["image_reader_writer"].endswith(REORIENTING_SUFFIX):
        # The reader has made every case RAS, whatever the plane of its slices, and will do so at prediction.
        order = ModelOrder(RAS, (RAS,))
    if order:
        _require_turnable(order, data)
        reorienting_reader = _names_reorienting_reader(order, data, labels)
        order = order.counting_as_ras() if reorienting_reader else order
    return TrainingData(
        digest=data.digest,
        order=order,
        usual_file_order=of_files.usual if of_files else None,
        reorienting_reader=reorienting_reader,
        sided_axes=_sided_axes(order, data, labels),
        has_tiny_class=_has_tiny_class(data),
    )
