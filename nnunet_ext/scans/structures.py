"""The structures that a file of labels holds, and which of them a name means."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..core.errors import InputError, some
from .volume import Volume


@dataclass(frozen=True)
class Structure:
    # In a label map, its value as text.
    name: str
    # A structure set can have hundreds, so each is only drawn when it is wanted.
    draw: Callable[[], Volume | None]


def plain(name: str) -> str:
    """`Kidney_L` and `kidney l` are one name."""
    return re.sub(r"[\s_-]", "", name).casefold()


def matching(structures: Sequence[Structure], name: str, pattern: re.Pattern[str] | None) -> list[Structure]:
    """All that the pattern matches whole, or else the one that it is part of. Without one, those of that name."""
    if pattern is None:
        return [structure for structure in structures if plain(structure.name) == plain(name)]
    if whole := [structure for structure in structures if pattern.fullmatch(structure.name)]:
        return whole
    partly = [each for each in structures if pattern.search(each.name) and not each.name.isdecimal()]
    if len(partly) > 1:
        raise InputError(
            f"--structure {name}={pattern.pattern} is part of {some(each.name for each in partly)}; have it match "
            "whole names"
        )
    return partly
