"""Which label each structure gets, and which are regions, from how they lie in all cases."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import permutations
from typing import Any

from ...core.errors import InputError, some

# The share of a structure that may be an inexact contour: outside one that it is nested in, or inside a neighbour.
SLIP = 0.1
MAX_STRUCTURES = 255
RESERVED = ("background", "ignore")
# A case's combinations of structures, each with its number of voxels.
Counts = Sequence[tuple[Sequence[str], int]]


def _tally(counts: Counts) -> tuple[Counter[str], Counter[tuple[str, ...]]]:
    """The voxels of each structure, and those that each pair shares."""
    sizes, shared = Counter[str](), Counter[tuple[str, ...]]()
    for names, voxels in counts:
        sizes.update(dict.fromkeys(names, voxels))
        shared.update(dict.fromkeys(permutations(names, 2), voxels))
    return sizes, shared


@dataclass(frozen=True)
class LabelScheme:
    # In the order of their values, from 1.
    names: list[str]
    sizes: Mapping[str, int]
    # For each structure, those that it lies within.
    outers: Mapping[str, set[str]]

    @staticmethod
    def of(names: list[str], cases: Sequence[Counts]) -> "LabelScheme":
        if not 0 < len(names) <= MAX_STRUCTURES:
            raise InputError(f"The labels have {len(names)} structures; a dataset takes 1 to {MAX_STRUCTURES}.")
        if reserved := [name for name in names if name.casefold() in RESERVED]:
            raise InputError(
                f"nnU-Net keeps the name {reserved[0]} for itself. Choose the structures with --structure."
            )
        sizes, shared = _tally([combination for counts in cases for combination in counts])
        outers = {name: set[str]() for name in names}
        for (inner, outer), voxels in shared.items():
            if voxels and voxels == sizes[inner] == sizes[outer]:
                raise InputError(f"{inner} and {outer} are the same voxels in every case; keep one of them.")
            if sizes[inner] < sizes[outer] and voxels >= (1 - SLIP) * sizes[inner] > 0:
                outers[inner].add(outer)
        for name in sorted(names, key=sizes.__getitem__, reverse=True):
            outers[name] = outers[name].union(*(outers[outer] for outer in outers[name]))
        return LabelScheme(names, sizes, outers)

    @cached_property
    def _values(self) -> dict[str, int]:
        return {name: value for value, name in enumerate(self.names, start=1)}

    def value_of(self, combination: Sequence[str]) -> int:
        """Where structures meet, the smallest wins."""
        return self._values[min(sorted(combination), key=self.sizes.__getitem__)] if combination else 0

    def description(self) -> dict[str, Any]:
        """For dataset.json. nnU-Net paints regions in their order, so outer ones come first."""
        if not any(self.outers.values()):
            return {"labels": {"background": 0, **self._values}}
        ordered = sorted(self.names, key=lambda name: len(self.outers[name]))
        regions = {
            name: [self._values[each] for each in self.names if each == name or name in self.outers[each]]
            for name in ordered
        }
        return {"labels": {"background": 0, **regions}, "regions_class_order": [self._values[name] for name in ordered]}

    def _overlaps(self, counts: Counts) -> Iterator[tuple[str, str, float]]:
        """Of structures that are not nested: the smaller, the larger, and the share of either that both cover."""
        sizes, shared = _tally(counts)
        for (one, other), voxels in shared.items():
            if voxels and self.value_of([one, other]) == self._values[one] and other not in self.outers[one]:
                yield one, other, voxels / min(sizes[one], sizes[other])

    def objection(self, counts: Counts) -> str | None:
        """Why a case cannot be given these labels without losing much of a structure."""
        for smaller, larger, share in self._overlaps(counts):
            if share > SLIP:
                return (
                    f"{smaller} and {larger} overlap by {share:.0%}, and over all cases neither lies within the other. "
                    "Join them with --structure, or keep one"
                )
        return None

    def notes(self, cases: Mapping[str, Counts]) -> Iterator[str]:
        """All that the labels show differently from how it was drawn."""
        findings: dict[str, list[str]] = {}
        for case, counts in cases.items():
            for smaller, larger, _ in self._overlaps(counts):
                findings.setdefault(f"{smaller} overlaps {larger} slightly, and gets those voxels", []).append(case)
            sizes, shared = _tally(counts)
            for inner, outer in permutations(sizes, 2):
                if outer in self.outers[inner] and shared[inner, outer] < (1 - SLIP) * sizes[inner]:
                    findings.setdefault(f"{inner} reaches well out of {outer}, which now includes it", []).append(case)
        for inner in self.names:
            if self.outers[inner]:
                yield f"{inner} lies within {' and '.join(sorted(self.outers[inner]))}, so they are regions."
            if not self.sizes[inner]:
                yield f"No case has a voxel of {inner}."
        yield from (f"{finding}: {some(names)}." for finding, names in findings.items())
