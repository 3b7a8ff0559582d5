"""A configuration's preprocessed cases: what their records say, and their arrays in the order that a model wants."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ..compat import preprocessed_files
from ..compat.datasets import DatasetView, load_case
from ..compat.preprocessing import get_target_spacing
from ..scans import nifti
from ..scans.geometry import Geometry, get_file_order
from ..scans.orientation import ModelOrder, Stored, Turn
from . import folders
from .plans import resolve
from .settings import TrainingData

# nnU-Net's record of a case's crop, in the plans' axis order.
FULL_SHAPE, CROP = "shape_before_cropping", "bbox_used_for_cropping"
CROPPED_SHAPE = "shape_after_cropping_and_before_resampling"
TRUTHS = "gt_segmentations"
# Marks the digests that do not depend on the order of the foreground samples. Formats 1 to 3 have no prefix.
DIGEST_PREFIX = "sorted:"
# These turn a voxel's (z, y, x) into one integer.
VOXEL_KEY_STRIDES = (2**42, 2**21, 1)


@dataclass(frozen=True)
class Blob:
    """Where a class lies in one case: in millimetres from the middle of the case, along the plans' axes."""

    centre: np.ndarray
    # The standard deviation of its voxels' positions.
    spread: np.ndarray


@dataclass(frozen=True)
class CaseFacts:
    # The orientation of the array, and that of its file. A reorienting reader makes them differ.
    stored: Stored
    file_order: str | None
    # Of the preprocessed array.
    spacing: list[float]
    # By label or region, for those that the case has.
    blobs: dict[Any, Blob]
    # The same classes' voxels. nnU-Net lists only a sample of those above 10,000.
    sizes: dict[Any, int]
    labels_digest: bytes


class PreprocessedData:
    def __init__(self, plans: Mapping[str, Any], configuration: str) -> None:
        self.plans, self.name, self.configuration = plans, configuration, resolve(plans, configuration)
        self.dataset: str = plans["dataset_name"]
        self.folder = folders.root(folders.PREPROCESSED) / self.dataset / self.configuration["data_identifier"]
        self.transpose = Turn(tuple(plans["transpose_forward"]))

    @cached_property
    def names(self) -> list[str]:
        return preprocessed_files.list_case_names(self.folder)

    def properties(self, case: str) -> dict[str, Any]:
        return preprocessed_files.read_case_properties(self.folder, case)

    @cached_property
    def untrusted(self) -> frozenset[str]:
        """The cases whose headers say nothing about orientation, which only the copies of their labels still show."""
        copies = (path for path in self.folder.with_name(TRUTHS).glob("[!.]*") if nifti.is_nifti(path))
        silent = (path.name for path in copies if not nifti.states_orientation(nifti.read_header(path)))
        return frozenset(name[: name.lower().rindex(".nii")] for name in silent)

    def _compute_facts(
        self, case: str, properties: Mapping[str, Any], class_locations: preprocessed_files.ClassLocations
    ) -> CaseFacts:
        original = self.transpose.pick(properties["spacing"])
        spacing = get_target_spacing(self.configuration["spacing"], original)
        middle = np.multiply(properties[CROPPED_SHAPE], original) / 2
        digest = hashlib.sha256(case.encode())
        blobs = {}
        sizes = {}
        for label, voxels in class_locations.items():
            digest.update(np.sort(voxels @ VOXEL_KEY_STRIDES))
            # With an ignore label, one entry lists all annotated voxels.
            if len(voxels) and -1 not in np.ravel(label):
                positions = (voxels + 0.5) * spacing - middle
                blobs[label] = Blob(positions.mean(0), np.hypot(positions.std(0), np.divide(spacing, 12**0.5)))
                sizes[label] = len(voxels)
        stored = stored_as(properties, case not in self.untrusted)
        return CaseFacts(stored, get_file_order(properties), spacing, blobs, sizes, digest.digest())

    @cached_property
    def facts(self) -> dict[str, CaseFacts]:
        records = preprocessed_files.iterate_case_records(self.folder, self.names)
        return {case: self._compute_facts(case, *record) for case, record in zip(self.names, records, strict=True)}

    @property
    def digest(self) -> str:
        """Of the cases and their labels. Preprocessing the same files again, under either release, keeps it."""
        return DIGEST_PREFIX + hashlib.sha256(b"".join(case.labels_digest for case in self.facts.values())).hexdigest()

    @cached_property
    def _format_3_digest(self) -> str:
        digest = hashlib.sha256()
        samples = preprocessed_files.iterate_unsorted_samples(self.folder, self.names)
        for case, rows_by_class in zip(self.names, samples, strict=True):
            content = b"".join(np.asarray(rows, np.int64).tobytes() for rows in rows_by_class)
            digest.update(hashlib.sha256(case.encode() + content).digest())
        return digest.hexdigest()

    def has_digest(self, recorded_digest: str) -> bool:
        return recorded_digest == (self.digest if recorded_digest.startswith(DIGEST_PREFIX) else self._format_3_digest)

    def cases_by_class(self, cases: Iterable[str]) -> dict[Any, list[str]]:
        """For each label or region, those of `cases` that have it."""
        found: dict[Any, list[str]] = {}
        for case in sorted(cases):
            for label in self.facts[case].blobs:
                found.setdefault(label, []).append(case)
        return found

    def turner(self, recorded: TrainingData | None) -> "CaseTurner":
        if recorded is None:
            return CaseTurner()
        return CaseTurner(recorded.order, self.transpose, self.untrusted, recorded.reorienting_reader)


def stored_as(properties: Mapping[str, Any], is_trusted: bool) -> Stored:
    return Geometry.of_properties(properties, ()).stored._replace(is_trusted=is_trusted)


def in_plans_order(turn: Turn, transpose: Turn) -> Turn:
    """The same turn, for arrays that the plans have transposed."""
    return transpose.inverse.then(turn).then(transpose)


class TurnedArray:
    """Reads boxes of an array on disk as if it had been turned."""

    def __init__(self, array: Any, turn: Turn) -> None:
        self._array, self._turn, self._first = array, turn, len(array.shape) - 3
        self.shape = (*array.shape[: self._first], *turn.pick(array.shape[self._first :]))
        self.dtype = array.dtype

    def __getitem__(self, box: slice | Sequence[slice]) -> np.ndarray:
        sides = [box] if isinstance(box, slice) else list(box)
        sides += [slice(None)] * (len(self.shape) - len(sides))
        source = []
        for side, size, is_flipped in zip(sides[-3:], self.shape[-3:], self._turn.flips, strict=True):
            start, stop, _ = side.indices(size)
            source.append(slice(size - stop, size - start) if is_flipped else slice(start, stop))
        return self._turn.apply(self._array[(*sides[: self._first], *self._turn.inverse.pick(source))]).copy()


@dataclass(frozen=True)
class CaseTurner:
    """Turns preprocessed cases, which nnU-Net leaves in the order of their files, into a model's order."""

    order: ModelOrder | None = None
    transpose: Turn = field(default_factory=Turn)
    untrusted: frozenset[str] = frozenset()
    is_for_reorienting_reader: bool = False

    def turns_any(self, data: PreprocessedData) -> bool:
        return self.order is not None and any(self.order.turn(facts.stored) != Turn() for facts in data.facts.values())

    def turn(self, case: str, properties: Mapping[str, Any]) -> Turn:
        """In the reader's order."""
        return self.order.turn(stored_as(properties, case not in self.untrusted)) if self.order else Turn()


class TurnedDataset(DatasetView):
    """One of nnU-Net's datasets, whose cases come in a model's order."""

    def __init__(self, stored: Any, turner: CaseTurner) -> None:
        super().__init__(stored)
        self.turner = turner
        # By case. The turns are in the plans' axis order.
        self._turns: dict[str, Turn] = {}
        self._shapes: dict[str, tuple[int, ...]] = {}

    def read_stored_properties(self, case: str) -> dict[str, Any]:
        return preprocessed_files.read_case_properties(Path(self.stored.source_folder), case)

    def _get_turn(self, case: str) -> Turn:
        if case not in self._turns:
            turn = self.turner.turn(case, self.read_stored_properties(case))
            self._turns[case] = in_plans_order(turn, self.turner.transpose)
        return self._turns[case]

    def get_shape(self, case: str) -> tuple[int, ...]:
        if case not in self._shapes:
            self._shapes[case] = tuple(self._get_turn(case).pick(load_case(self.stored, case).image.shape[1:]))
        return self._shapes[case]

    def transform_array(self, case: str, array: Any) -> Any:
        turn = self._get_turn(case)
        return array if turn == Turn() else TurnedArray(array, turn)

    def transform_voxels(self, case: str, voxels: np.ndarray) -> np.ndarray:
        turn = self._get_turn(case)
        permuted = voxels[..., turn.axes]
        return np.where(turn.flips, np.subtract(self.get_shape(case), 1) - permuted, permuted)

    def get_properties(self, case: str) -> dict[str, Any]:
        properties = self.read_stored_properties(case)
        turn = self._get_turn(case)
        full_shape = turn.pick(properties[FULL_SHAPE])
        crop = [
            [size - stop, size - start] if is_flipped else [start, stop]
            for (start, stop), size, is_flipped in zip(turn.pick(properties[CROP]), full_shape, turn.flips, strict=True)
        ]
        return {
            **properties,
            FULL_SHAPE: full_shape,
            CROP: crop,
            CROPPED_SHAPE: turn.pick(properties[CROPPED_SHAPE]),
            "spacing": self.turner.turn(case, properties).pick(properties["spacing"]),
        }


class TurnedDatasetClass:
    """Stands in for a trainer's `dataset_class`, so that a subclass's own loaders get turned cases too."""

    def __init__(self, stored: Any, turner: CaseTurner) -> None:
        self.stored, self.turner = stored, turner
        self.get_identifiers, self.unpack_dataset = stored.get_identifiers, stored.unpack_dataset

    def __call__(self, *arguments: Any, **options: Any) -> TurnedDataset:
        return TurnedDataset(self.stored(*arguments, **options), self.turner)
