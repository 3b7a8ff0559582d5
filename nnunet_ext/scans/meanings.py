"""What a dataset.json means by its label values and channel numbers, and whether two mean the same."""

import json
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError

from ..core.errors import InputError


def label_values(dataset_json: Any) -> dict[str, tuple[int, ...]]:
    """Each name's one value, or a region's several. nnU-Net would take 1.5 for 1."""
    labels = dataset_json.get("labels") if isinstance(dataset_json, dict) else None
    try:
        parsed = TypeAdapter(dict[str, int | Annotated[list[int], Field(min_length=1)]]).validate_python(labels)
    except ValidationError as error:
        place = error.errors()[0]["loc"]
        found = f"{place[0]} is {json.dumps(labels[place[0]])}" if labels and place else "it is missing or no object"
        raise InputError(f"In dataset.json, `labels` must map names to whole numbers, and {found}.") from error
    return {name: tuple(sorted({*value})) if isinstance(value, list) else (value,) for name, value in parsed.items()}


def structure_values(dataset_json: Any) -> dict[str, tuple[int, ...]]:
    """Without the background and the ignore label."""
    return {name: values for name, values in label_values(dataset_json).items() if name != "ignore" and values != (0,)}


def channel_names(dataset_json: Mapping[str, Any]) -> list[str]:
    """In the order of their numbers."""
    channels = dataset_json.get("channel_names") or dataset_json.get("modality", {})
    return [channels[number] for number in sorted(channels, key=int)]


def comparable(name: str) -> str:
    return name.strip().casefold()


def input_names(dataset_json: Mapping[str, Any], inputs: int) -> list[str]:
    """Of a network's input channels, which in a cascade go on with the first stage's labels."""
    names = [comparable(name) for name in channel_names(dataset_json)]
    return names + [f"first stage {place}" for place in range(inputs - len(names))]


def _places(dataset_json: Mapping[str, Any]) -> dict[str, list[Any]]:
    """Where each name stands. Several channels may share one, such as MR."""
    places: dict[str, list[Any]] = {}
    for name, value in dataset_json["labels"].items():
        places.setdefault(f"label {comparable(name)}", []).append(value)
    for number, name in enumerate(channel_names(dataset_json)):
        places.setdefault(f"channel {comparable(name)}", []).append(number)
    return places


def moved_name(before: Mapping[str, Any], after: Mapping[str, Any]) -> str | None:
    """In words, a label or channel that both have but in other places. One that was only renamed has not moved."""
    old, new = _places(before), _places(after)
    for name in (name for name in old if name in new):
        lost = [place for place in old[name] if place not in new[name]]
        gained = [place for place in new[name] if place not in old[name]]
        if lost and gained:
            return f"{name} {lost[0]} -> {gained[0]}"
    return None
