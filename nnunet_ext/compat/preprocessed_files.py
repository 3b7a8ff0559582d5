"""The files that describe preprocessed cases.

nnU-Net 2.8 stores a case's properties and its foreground samples in `CASE.pkl`. 2.9 stores the properties in
`CASE_properties.json`, and the samples of all cases in `fg_sampling/`. It also reads the files of 2.8.
"""

import pickle
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..core.errors import InputError, some
from .release import IS_NNUNET_2_8, NNUNET_VERSION, UPGRADE_COMMAND

JSON_PROPERTIES_SUFFIX = "_properties.json"
PROPERTIES_SUFFIXES = (JSON_PROPERTIES_SUFFIX, ".pkl")
# The suffix that the installed release writes, also beside predicted probabilities.
PROPERTIES_SUFFIX = ".pkl" if IS_NNUNET_2_8 else JSON_PROPERTIES_SUFFIX
LOCATIONS_KEY = "class_locations"
# The seed with which both releases sample a case's foreground.
SAMPLING_SEED = 1234

# By label or region, a sample of its voxels as rows of (z, y, x).
ClassLocations = dict[Any, np.ndarray]


def list_case_names(directory: Path) -> list[str]:
    """The properties are the last file that nnU-Net writes for a case, so these cases are complete."""
    names = {
        path.name.removesuffix(suffix) for suffix in PROPERTIES_SUFFIXES for path in directory.glob(f"[!.]*{suffix}")
    }
    return sorted(names)


def get_preprocessing_time(directory: Path, case: str) -> float:
    paths = (directory / (case + suffix) for suffix in PROPERTIES_SUFFIXES)
    return max(path.stat().st_mtime for path in paths if path.exists())


def is_readable(directory: Path) -> bool:
    return not (IS_NNUNET_2_8 and any(directory.glob(f"*{JSON_PROPERTIES_SUFFIX}")))


def require_readable(directory: Path) -> None:
    if not is_readable(directory):
        raise InputError(
            f"{directory} was preprocessed by nnU-Net 2.9, and nnU-Net {NNUNET_VERSION} cannot read that format. "
            f"Preprocess it again, or upgrade nnU-Net: {UPGRADE_COMMAND}"
        )


def read_case_properties(directory: Path, case: str) -> dict[str, Any]:
    if IS_NNUNET_2_8:
        path = directory / f"{case}.pkl"
        if not path.exists():
            require_readable(directory)
        return pickle.loads(path.read_bytes())
    from nnunetv2.utilities.serialization import load_properties

    return load_properties(str(directory / case))


def write_case_properties(directory: Path, case: str, properties: Mapping[str, Any]) -> None:
    if IS_NNUNET_2_8:
        (directory / f"{case}.pkl").write_bytes(pickle.dumps(properties))
        return
    from nnunetv2.utilities.serialization import save_properties

    save_properties(dict(properties), str(directory / case))


def has_foreground_samples(directory: Path) -> bool:
    """nnU-Net 2.9 writes the samples after the last case, so an interrupted preprocessing can lack them."""
    return any(directory.glob("[!.]*.pkl")) or (directory / "fg_sampling/meta.json").exists()


def _open_location_store(directory: Path) -> Any:
    from nnunetv2.training.dataloading.foreground_locations import ForegroundLocations

    if not has_foreground_samples(directory):
        raise InputError(
            f"{directory} has no foreground samples (fg_sampling/meta.json), because its preprocessing was "
            "interrupted. Preprocess it again."
        )
    store = ForegroundLocations(str(directory))
    if missing := sorted(set(list_case_names(directory)) - set(store.identifiers)):
        raise InputError(
            f"{directory} has no foreground samples of {some(missing)}. Run nnUNetv2_extract_sampling_locations."
        )
    return store


def _drop_channel_column(rows: Any) -> np.ndarray:
    return np.reshape(rows, (-1, 4)).astype(np.int64)[:, 1:]


def iterate_case_records(directory: Path, cases: Iterable[str]) -> Iterator[tuple[dict[str, Any], ClassLocations]]:
    """Yield each case's properties and foreground samples."""
    store = None
    for case in cases:
        properties = read_case_properties(directory, case)
        if LOCATIONS_KEY in properties:
            yield properties, {key: _drop_channel_column(rows) for key, rows in properties[LOCATIONS_KEY].items()}
        else:
            store = store or _open_location_store(directory)
            yield properties, {key: store.all_locations(case, key) for key in store.class_keys}


def iterate_unsorted_samples(directory: Path, cases: Iterable[str]) -> Iterator[Sequence[np.ndarray]]:
    """Yield each case's foreground samples as nnU-Net 2.8 stores them: unsorted rows of (channel, z, y, x).

    2.9 draws the same samples and stores them sorted, so for its data they are drawn again from the labels.
    """
    import blosc2
    from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor

    store = None
    for case in cases:
        locations = read_case_properties(directory, case).get(LOCATIONS_KEY)
        if locations is None:
            store = store or _open_location_store(directory)
            labels = blosc2.open(str(directory / f"{case}_seg.b2nd"), mode="r")[:]
            locations = DefaultPreprocessor._sample_foreground_locations(labels, store.class_keys, SAMPLING_SEED)
        yield list(locations.values())
