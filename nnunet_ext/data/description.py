"""Checks `dataset.json` by itself."""

from collections.abc import Iterator, Mapping
from typing import Any

from nnunetv2.utilities.label_handling.label_handling import LabelManager

from ..core.errors import InputError, some
from ..scans.meanings import label_values
from ..scans.reading import reader_for
from .problems import Problem


def declared_labels(dataset_json: Mapping[str, Any]) -> set[int] | None:
    """Every value that a label file may hold, or None if `labels` is malformed."""
    try:
        return {value for values in label_values(dataset_json).values() for value in values}
    except InputError:
        return None


def _label_problems(dataset_json: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    values = declared_labels(dataset_json)
    if not values or len(values) < 2:
        yield "labels does not map two or more names to whole numbers", 'Write it as {"background": 0, "organ": 1}.'
        return
    if values != set(range(len(values))):
        yield f"labels are not consecutive from 0 ({some(sorted(values), 12)})", "Renumber them, here and in the files."
    try:
        manager = LabelManager(dataset_json["labels"], dataset_json.get("regions_class_order"))
    except (AssertionError, RuntimeError, TypeError) as error:
        yield f"nnU-Net rejects the labels ({error})", "Correct labels or regions_class_order."
        return
    if not manager.has_regions and len(values) < len(dataset_json["labels"]):
        yield "two names in labels share a value", "Give each its own."


def _listing_problems(dataset_json: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    try:
        reader_for(dataset_json, None)
    except InputError as error:
        yield str(error), 'Use one such as ".nii.gz".'
    listed = dataset_json.get("dataset", {})
    if not isinstance(listed, dict) or not all(
        isinstance(e, dict) and e.keys() >= {"images", "label"} for e in listed.values()
    ):
        yield "dataset does not map each case to its images and label", "Correct it, or remove that key."


def check_description(dataset_json: Any) -> tuple[list[Problem], bool]:
    """The problems, and whether the file says enough to find the cases."""
    if not isinstance(dataset_json, dict):
        return [
            Problem("dataset.json", "it is not a JSON object", "Write it with nnU-Net's generate_dataset_json.")
        ], False
    fatal = list(_listing_problems(dataset_json))
    found = [*fatal, *_label_problems(dataset_json)]
    channels = dataset_json.get("channel_names", dataset_json.get("modality"))
    if not (isinstance(channels, dict) and channels and all(isinstance(name, str) for name in channels.values())):
        found.append(("channel_names does not map numbers to names", 'Write it as {"0": "CT"}.'))
    elif [int(key) if key.isdecimal() else key for key in channels] != list(range(len(channels))):
        found.append((f"channel_names is numbered {some(channels)}", "Number the channels in order, from 0."))
    if "numTraining" not in dataset_json:
        found.append(("numTraining is missing", "Add the number of cases."))
    return [Problem("dataset.json", cause, fix) for cause, fix in found], not fatal
