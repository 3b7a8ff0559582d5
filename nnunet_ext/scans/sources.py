"""Scans and labels as they arrive: files of any format, or DICOM. `import` and `predict` both read them here."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from nnunetv2.imageio.simpleitk_reader_writer import SimpleITKIO

from ..core.errors import InputError
from .cases import VOLUME_ENDINGS, files_below
from .geometry import Geometry
from .reading import distinct_values, read_scan
from .structures import Structure
from .volume import Volume, image_onto, write_volume

if TYPE_CHECKING:
    from .dicom.series import Series

# Formats whose voxels lie in a second file of the same name.
DETACHED = (".mhd", ".nhdr", ".hdr")


@dataclass(frozen=True)
class Source:
    """A channel: a volume file, a folder with a DICOM series, or one file of a series."""

    channel: str
    path: Path
    # All its files, if they are known already.
    slices: tuple[Path, ...] = ()

    @property
    def is_dicom(self) -> bool:
        return is_dicom(self.path)

    def files(self) -> list[Path]:
        return list(self.slices) or files_behind(self.path)


def is_dicom(path: Path) -> bool:
    return path.is_dir() or not path.name.lower().endswith(VOLUME_ENDINGS)


def files_behind(path: Path, is_labels: bool = False) -> list[Path]:
    """All that can decide what is read from this path."""
    if path.is_dir():
        return files_below(path)
    if not path.exists() or (is_labels and is_dicom(path)) or not (is_dicom(path) or path.suffix.lower() in DETACHED):
        return [path]
    beside = (each for each in sorted(path.parent.iterdir()) if each.is_file() and not each.name.startswith("."))
    return [each for each in beside if is_dicom(path) or each.name.startswith(f"{path.stem}.")]


@contextmanager
def blaming(what: str, path: Path) -> Iterator[None]:
    """Says which input was at fault. A library's own message could quote the patient's details."""
    try:
        if not path.exists():
            raise InputError("there is no such file or folder")
        yield
    except InputError as error:
        raise InputError(f"{what} ({path.name}): {error}") from error
    except MemoryError:
        raise
    except Exception as error:
        cause = getattr(error, "strerror", None) or f"it is damaged or incomplete ({type(error).__name__})"
        raise InputError(f"{what} ({path.name}): {cause}") from error


def _read_file(path: Path) -> Volume:
    scan = read_scan([path], SimpleITKIO)
    if len(scan.voxels) > 1 or not scan.geometry.has_orientation:
        raise InputError("it is not a 3D volume of one channel")
    return Volume(scan.voxels[0], scan.geometry)


def _read_image(source: Source) -> "tuple[Volume, Series | None]":
    if not source.is_dicom:
        return _read_file(source.path), None
    from .dicom.catalogue import find_series
    from .dicom.series import Series

    series = Series.of(source.slices or find_series(source.path, source.channel).paths)
    return series.read(), series


@dataclass(frozen=True)
class Channels:
    """A case's channels on the grid of the first."""

    sources: Sequence[Source]
    first: Volume
    voxels: Sequence[np.ndarray]
    series: "Sequence[Series | None]"

    @staticmethod
    def read(sources: Sequence[Source]) -> "Channels":
        first: Volume | None = None
        voxels: list[np.ndarray] = []
        series: list[Series | None] = []
        for source in sources:
            with blaming(f"channel {source.channel}", source.path):
                volume, own = _read_image(source)
                if own and own.uid in [other.uid for other in series if other]:
                    raise InputError("it is the same series as another channel")
                first = first or volume
                voxels.append(image_onto(volume, first))
                series.append(own)
        assert first is not None
        return Channels(sources, first, voxels, series)

    @property
    def scanned_grids(self) -> dict[str, Geometry]:
        return {series.uid: series.scanned for series in self.series if series}

    def write_on_grid(self, voxels: np.ndarray, path: Path) -> None:
        write_volume(voxels, self.first.geometry, self.sources[0].path, path)

    def write(self, folder: Path, case: str, ending: str) -> list[Path]:
        paths = [folder / f"{case}_{channel:04d}{ending}" for channel in range(len(self.voxels))]
        for voxels, path in zip(self.voxels, paths, strict=True):
            self.write_on_grid(voxels, path)
        return paths


def read_label_map(path: Path) -> Volume:
    volume = _read_file(path)
    values = distinct_values(volume.voxels)
    if (values != values.round()).any() or not 0 <= values[0] <= values[-1] < 2**16:
        raise InputError("its values are not all whole numbers from 0 to 65535, so it is no mask")
    return Volume(volume.voxels.astype(np.min_scalar_type(int(values[-1]))), volume.geometry)


def read_structures(path: Path, channels: Channels) -> list[Structure]:
    if is_dicom(path):
        from .dicom import catalogue, read_labels

        return read_labels.read_structures(catalogue.find_labels(path).paths[0], channels.scanned_grids)
    labels = read_label_map(path)

    def draw(value: int) -> Volume:
        return Volume((labels.voxels == value).view(np.uint8), labels.geometry)

    return [Structure(str(value), partial(draw, value)) for value in distinct_values(labels.voxels) if value]
