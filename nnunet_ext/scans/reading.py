"""Reads a scan to the voxels and the spacing that nnU-Net's reader gives, and keeps its geometry."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk
import tifffile
from nnunetv2.imageio.nibabel_reader_writer import NibabelIO, NibabelIOWithReorient
from nnunetv2.imageio.reader_writer_registry import determine_reader_writer_from_dataset_json
from nnunetv2.imageio.simpleitk_reader_writer import SimpleITKIO, SimpleITKIOWithReorient
from nnunetv2.imageio.tif_reader_writer import Tiff3DIO

from ..core.errors import InputError
from . import nifti
from .geometry import Geometry, get_reader_turn
from .reorientation import reorient_properties_to_ras

# Each reader that leaves the voxels in the order of the file, with its twin that turns them to RAS.
REORIENTING = {SimpleITKIO: SimpleITKIOWithReorient, NibabelIO: NibabelIOWithReorient}

# ITK warns about some harmless headers once per file, which would bury the findings.
sitk.ProcessObject.SetGlobalWarningDisplay(False)


@dataclass(frozen=True)
class Scan:
    # (C, D, H, W), though not always as floats.
    voxels: np.ndarray
    geometry: Geometry
    # As nnU-Net's reader returns them. Their spacing can be in another unit than millimetres.
    properties: Mapping[str, Any]


class NotOneVolume(ValueError):
    pass


class OtherGrid(InputError):
    pass


def reader_for(dataset_json: Mapping[str, Any], example: Path | None) -> type:
    """Return the reader that `dataset_json` names, or else nnU-Net's choice among those that keep the file's order.

    nnU-Net takes its next reader for the whole dataset if the first one rejects the file `example`.
    """
    try:
        reader = determine_reader_writer_from_dataset_json(dataset_json, verbose=False)
    except (AttributeError, KeyError, RuntimeError) as error:
        raise InputError(f"nnU-Net has no reader for file_ending {dataset_json.get('file_ending')!r}") from error
    if reader.__name__ == dataset_json.get("overwrite_image_reader_writer"):
        return reader
    if reader is SimpleITKIOWithReorient:
        reader = SimpleITKIO
    if not example:
        return reader
    if reader is SimpleITKIO and nifti.is_nifti(example) and _itk_header(example) is None:
        return NibabelIO
    return Tiff3DIO if _is_tiff_stack(example) else reader


def _is_tiff_stack(path: Path) -> bool:
    """Three or four values along the last axis are a picture's colours."""
    try:
        with tifffile.TiffFile(path) as file:
            shape = file.series[0].shape
    except (OSError, ValueError, IndexError):
        return False
    return len(shape) == 3 and shape[-1] not in (3, 4)


def _itk_header(path: Path) -> sitk.ImageFileReader | None:
    header = sitk.ImageFileReader()
    header.SetFileName(str(path))
    try:
        header.ReadImageInformation()
    except RuntimeError:
        return None
    return header


def _itk_properties(header: sitk.ImageFileReader) -> dict[str, Any]:
    # When it reads the voxels, ITK moves the sign of a negative spacing into the direction.
    spacing = np.abs(header.GetSpacing()).tolist()
    direction = np.reshape(header.GetDirection(), (len(spacing), -1)) * np.sign(header.GetSpacing())
    itk = {"spacing": tuple(spacing), "origin": header.GetOrigin(), "direction": tuple(direction.ravel().tolist())}
    return {"sitk_stuff": itk, "spacing": spacing[::-1]}


def read_geometry(path: Path) -> Geometry | None:
    """In the order of the file, from its header alone. None unless it is a volume that has an orientation."""
    itk = _itk_header(path)
    header = nifti.read_header(path) if nifti.is_nifti(path) else None
    if itk and itk.GetDimension() == 3 and (header is not None or not path.name.lower().endswith((".tif", ".tiff"))):
        geometry = Geometry.of_properties(_itk_properties(itk), itk.GetSize()[::-1])
    elif header is not None and len(shape := header.get_data_shape()) == 3:
        geometry = Geometry.of_properties(nifti.properties_of(header, nifti.mm_per_unit(header)), shape[::-1])
    else:
        return None
    return replace(geometry, is_trusted=header is None or nifti.states_orientation(header))


def spacing_file(path: Path, is_label: bool) -> Path | None:
    """A TIFF stack keeps its spacing in CASE.json, which its channels share."""
    if path.suffix.lower() not in (".tif", ".tiff"):
        return None
    return path.with_name(f"{path.stem if is_label else path.stem[: -len('_0000')]}.json")


def _read_with(reader: type, path: Path, is_label: bool) -> tuple[np.ndarray, dict[str, Any]]:
    voxels, properties = reader().read_seg(str(path)) if is_label else reader().read_images([str(path)])
    # A colour picture is one 2D file of several channels. Any other stack is a 4D file.
    if len(voxels) > 1 and voxels.shape[1] > 1:
        raise NotOneVolume(f"it is 4D, with shape {voxels.shape[::-1]}")
    return voxels, properties


def _read_nifti(path: Path, reader: type, is_label: bool) -> Scan:
    header = nifti.read_header(path)
    shape = header.get_data_shape()
    if max(shape[3:], default=1) > 1 or header.get_data_dtype().names:
        raise NotOneVolume(f"it is 4D or has vector voxels, with shape {shape}")
    voxels = nifti.read_voxels(path, header).reshape(1, *(*shape, 1, 1)[2::-1])
    # ITK turns lengths into millimetres, and nibabel leaves them as they are.
    uses_itk, unit = issubclass(reader, SimpleITKIO), nifti.mm_per_unit(header)
    itk = _itk_header(path) if uses_itk else None
    has_fast_path = reader in (SimpleITKIO, SimpleITKIOWithReorient) and not nifti.has_ambiguous_scaling(header)
    if reader is NibabelIO or (uses_itk and itk is None):
        # ITK refuses NIfTI-2 and sheared grids, which can be predicted all the same.
        properties = nifti.properties_of(header, unit if uses_itk else 1)
    elif has_fast_path and itk and itk.GetDimension() == 3:
        # The usual case, in which the file need not be unpacked a second time.
        properties = _itk_properties(itk)
        if reader is SimpleITKIOWithReorient:
            properties = reorient_properties_to_ras(properties, voxels.shape[1:])
            voxels = get_reader_turn(properties).apply(voxels)
    else:
        bad_voxels = voxels[~np.isfinite(voxels)]
        voxels, properties = _read_with(reader, path, is_label)
        # ITK has made them zero, and they must not pass unnoticed.
        voxels.flat[: len(bad_voxels)] = bad_voxels
    geometry = Geometry.of_properties(properties, voxels.shape[1:], 1 if uses_itk else unit)
    return Scan(voxels, replace(geometry, is_trusted=nifti.states_orientation(header)), properties)


def read_file(path: Path, reader: type, is_label: bool = False) -> Scan:
    """Keeps NaN, which ITK reads as zero. Raises whatever the libraries raise on a damaged file."""
    if path.is_symlink() and not path.exists():
        raise ValueError(f"it is a link to {path.readlink()}, which does not exist")
    if nifti.is_nifti(path):
        return _read_nifti(path, reader, is_label)
    voxels, properties = _read_with(reader, path, is_label)
    sidecar = spacing_file(path, is_label) if reader is Tiff3DIO else None
    geometry = Geometry.of_properties(properties, voxels.shape[1:])
    return Scan(voxels, replace(geometry, has_spacing=sidecar is None or sidecar.exists()), properties)


def reason_for(error: Exception) -> str:
    return str(error).strip().rpartition("\n")[2] or type(error).__name__


def read_scan(files: Sequence[Path], reader: type, is_label: bool = False) -> Scan:
    """The channels of one case, or its labels. Raises an `InputError` that names the file which cannot be used."""
    scans = []
    for path in files:
        try:
            scans.append(read_file(path, reader, is_label))
        except Exception as error:
            raise InputError(f"{path.name} cannot be used: {reason_for(error)}") from error
        if scans[-1].voxels.dtype.kind == "f" and not np.isfinite(scans[-1].voxels).all():
            raise InputError(f"{path.name} cannot be used: it has voxels that are NaN or infinite")
        if difference := scans[-1].geometry.difference(scans[0].geometry):
            raise OtherGrid(f"{path.name} is on another grid than {files[0].name}: {difference}")
    return replace(scans[0], voxels=np.concatenate([scan.voxels for scan in scans])) if scans[1:] else scans[0]


def count_values(labels: np.ndarray, length: int) -> np.ndarray:
    """Slice by slice, since counting takes eight bytes a voxel."""
    return sum((np.bincount(plane.ravel(), minlength=length) for plane in labels), np.zeros(length, int))


def distinct_values(labels: np.ndarray) -> np.ndarray:
    """Sorts only the voxels where the value changes, which in a label map are few."""
    flat = labels.ravel()
    return np.unique(np.append(flat[1:][flat[1:] != flat[:-1]], flat[0]))
