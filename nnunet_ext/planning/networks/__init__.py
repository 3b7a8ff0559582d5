"""One sizing rule per network: from a patch and its spacing to every argument of the constructor."""

from collections.abc import Mapping
from typing import Any

from .family import Family
from .scanext import SCANEXT
from .three_dtu import THREE_DTU
from .unet import RESENC, UNET

FAMILIES = {family.key: family for family in (SCANEXT, THREE_DTU, UNET, RESENC)}


def family_of(configuration: Mapping[str, Any]) -> Family | None:
    name = configuration.get("architecture", {}).get("network_class_name")
    return next((family for family in FAMILIES.values() if family.class_name == name), None)
