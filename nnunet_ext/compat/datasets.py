"""nnU-Net's dataset classes and patch sampling, behind one interface for both releases."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from copy import copy
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .preprocessed_files import LOCATIONS_KEY, require_readable
from .release import IS_NNUNET_2_8, make_changed_api_error


class PreprocessedCase(NamedTuple):
    """The arrays stay on disk until they are sliced."""

    image: Any
    labels: Any
    previous_stage: Any
    # Only nnU-Net 2.8 loads the properties with the arrays. Its patch sampling needs them.
    properties: Mapping[str, Any] | None = None


def open_dataset(directory: Path | str, cases: Sequence[str], previous_stage_directory: str | None = None) -> Any:
    from nnunetv2.training.dataloading.nnunet_dataset import infer_dataset_class

    require_readable(Path(directory))
    return infer_dataset_class(str(directory))(str(directory), list(cases), previous_stage_directory)


def load_case(dataset: Any, case: str) -> PreprocessedCase:
    values = dataset.load_case(case)
    if len(values) != (4 if IS_NNUNET_2_8 else 3):
        raise make_changed_api_error("what load_case returns")
    return PreprocessedCase(*values)


def should_sample_foreground(loader: Any, sample_index: int) -> bool:
    return bool(loader.get_do_oversample(sample_index))


def sample_patch_origin(
    loader: Any, name: str, case: PreprocessedCase, force_foreground: bool, label: Any, clamp: bool
) -> list[int]:
    """Return the first voxel of a patch, as nnU-Net's `loader` samples it from NumPy's global generator.

    Args:
        loader: An `nnUNetDataLoader` whose dataset holds the case.
        name: The case's identifier.
        case: Its arrays.
        force_foreground: Whether the patch is centred on a foreground voxel.
        label: The label or region of that voxel, or None for a random one.
        clamp: Whether such a patch is shifted so that it does not start before the padded image, as in nnU-Net 2.8.
            Both values work under both releases.
    """
    shape = case.image.shape[1:]
    lower_bound = -np.maximum(loader.need_to_pad, np.subtract(loader.patch_size, shape)) // 2
    if case.properties is None:
        origin = loader.get_bbox(name, shape, force_foreground, label)[0]
    else:
        locations = case.properties[LOCATIONS_KEY]
        if (force_foreground or loader.has_ignore) and any(map(len, locations.values())):
            # With this much padding, 2.8's own clamp has no effect.
            loader = copy(loader)
            loader.need_to_pad = 2 * np.array(loader.patch_size)
        origin = loader.get_bbox(shape, force_foreground, locations, label)[0]
    return (np.maximum(origin, lower_bound) if clamp else np.array(origin)).tolist()


class DatasetView(ABC):
    """A transformed view of one of nnU-Net's datasets, with the interface that nnU-Net's data loader expects."""

    def __init__(self, stored: Any) -> None:
        self.stored = stored
        self.identifiers = stored.identifiers

    @abstractmethod
    def transform_array(self, case: str, array: Any) -> Any:
        """Return the view of one of the case's arrays, ([C,] D, H, W)."""

    @abstractmethod
    def transform_voxels(self, case: str, voxels: np.ndarray) -> np.ndarray:
        """Map (..., 3) indices of the stored arrays to indices of their views."""

    @abstractmethod
    def get_properties(self, case: str) -> dict[str, Any]:
        """Return the case's properties as they apply to the view."""

    def _transform_rows(self, case: str, rows: Any) -> np.ndarray:
        """Map rows of (channel, z, y, x)."""
        rows = np.reshape(rows, (-1, 4)).astype(int, copy=False)
        return np.column_stack([rows[:, 0], self.transform_voxels(case, rows[:, 1:])])

    def load_case(self, case: str) -> tuple[Any, ...]:
        *stored_arrays, stored_properties = load_case(self.stored, case)
        arrays = [None if array is None else self.transform_array(case, array) for array in stored_arrays]
        if stored_properties is None:
            return tuple(arrays)
        if arrays[0] is stored_arrays[0]:
            return *arrays, stored_properties
        locations = {key: self._transform_rows(case, rows) for key, rows in stored_properties[LOCATIONS_KEY].items()}
        return *arrays, {**self.get_properties(case), LOCATIONS_KEY: locations}

    __getitem__ = load_case

    @property
    def foreground_locations(self) -> "_ForegroundLocationsView":
        return _ForegroundLocationsView(self)


class _ForegroundLocationsView:
    """nnU-Net 2.9's `ForegroundLocationsBase` for a `DatasetView`."""

    def __init__(self, dataset: DatasetView) -> None:
        self._dataset = dataset
        self._stored = dataset.stored.foreground_locations
        self.eligible_classes = self._stored.eligible_classes
        self.count = self._stored.count

    @property
    def class_keys(self) -> list[Any]:
        return self._stored.class_keys

    def sample(self, identifier: str, class_key: Any, rng: Any = None) -> np.ndarray:
        return self._dataset.transform_voxels(identifier, self._stored.sample(identifier, class_key, rng))
