"""What nnU-Net's readers pass over in a NIfTI file: missing data, NaN, units, and a header that says nothing."""

import gzip
from math import prod
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from nibabel.volumeutils import apply_read_scaling

ENDINGS = (".nii.gz", ".nii")
MAX_VOXELS = 2**32
BLOCK_BYTES = 2**22
# By the code of a header's unit of length. Every other code is taken for millimetres.
MM_PER_UNIT = {1: 1000.0, 3: 0.001}
# All that places the voxels. A header's other fields may hold text about the patient.
GRID_FIELDS = (
    *("pixdim", "xyzt_units", "qform_code", "sform_code", "srow_x", "srow_y", "srow_z"),
    *("quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
)


def is_nifti(path: Path) -> bool:
    return path.name.lower().endswith(ENDINGS)


def _open(path: Path) -> Any:
    """ITK goes by a file's content and not by its ending, so nnU-Net trains on misnamed files."""
    with path.open("rb") as file:
        is_compressed = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if is_compressed else path.open("rb")


def read_header(path: Path) -> Any:
    """NIfTI-1 or NIfTI-2, as it is in the file."""
    with _open(path) as file:
        start = file.read(nibabel.Nifti2Header.sizeof_hdr)
    kind: Any
    for kind in (nibabel.Nifti1Header, nibabel.Nifti2Header):
        if kind.may_contain_header(start):
            return kind(start[: kind.sizeof_hdr], check=False)
    raise ValueError("it has no NIfTI header")


def _spacing(header: Any) -> np.ndarray:
    return np.abs(np.where(header["pixdim"][1:4], header["pixdim"][1:4], 1))


def mm_per_unit(header: Any) -> float:
    return MM_PER_UNIT.get(int(header["xyzt_units"]) % 8, 1.0)


def states_orientation(header: Any) -> bool:
    """An affine with another scale than the voxels' was filled in by default, as ACDC's was."""
    if header["qform_code"] > 0:
        return True
    scales = np.linalg.norm(header.get_sform()[:3, :3], axis=0)
    return header["sform_code"] > 0 and bool(np.allclose(scales, _spacing(header), rtol=0.01, atol=0))


def properties_of(header: Any, reader_units: float) -> dict[str, Any]:
    """What `NibabelIO` would return, with lengths multiplied by `reader_units`."""
    fixed = header.copy()
    fixed["pixdim"][:4] = [-1 if header["pixdim"][0] < 0 else 1, *_spacing(header)]
    affine = np.diag([*[reader_units] * 3, 1]) @ fixed.get_best_affine()
    return {"nibabel_stuff": {"original_affine": affine}, "spacing": (reader_units * _spacing(header)[::-1]).tolist()}


def has_ambiguous_scaling(header: Any) -> bool:
    """ITK adds the intercept even if the slope is zero, which by the standard switches scaling off."""
    slope, intercept = np.nan_to_num([header["scl_slope"], header["scl_inter"]], posinf=0, neginf=0)
    return bool(slope == 0 and intercept != 0)


def _verify_checksum(file: Any) -> None:
    """gzip does so on reaching its end. What lies further behind the voxels is nobody's concern, and may be huge."""
    try:
        file.read(BLOCK_BYTES)
    except EOFError:
        pass
    except gzip.BadGzipFile as error:
        if "CRC" in str(error):
            raise


def read_voxels(path: Path, header: Any) -> np.ndarray:
    """With the file's axes reversed. Memory grows only as data arrives, whatever the header claims."""
    shape, dtype = header.get_data_shape(), header.get_data_dtype()
    if prod(shape) > MAX_VOXELS:
        raise ValueError(f"its shape {shape} is past the limit of {MAX_VOXELS} voxels")
    content, size = bytearray(), prod(shape) * dtype.itemsize
    with _open(path) as file:
        try:
            file.seek(max(header.get_data_offset(), header.single_vox_offset))
            while len(content) < size and (block := file.read(min(BLOCK_BYTES, size - len(content)))):
                content += block
        except EOFError:
            pass
        if len(content) < size:
            raise ValueError(f"it is cut short: its header promises {size:,} bytes of voxels")
        _verify_checksum(file)
    voxels = np.frombuffer(content, dtype).reshape(shape[::-1])
    slope, intercept = np.nan_to_num([header["scl_slope"], header["scl_inter"]], posinf=0, neginf=0).tolist()
    if slope == 0 or (slope, intercept) == (1, 0) or dtype.names:
        return voxels.astype(dtype.newbyteorder("="), copy=False)
    return apply_read_scaling(voxels, slope, intercept).astype(np.float32)


def write_like(voxels: np.ndarray, template: Path, path: Path) -> None:
    """`voxels` are in the file's axis order. nnU-Net's writers work the grid out anew, which rounds an oblique one."""
    header = read_header(template)
    kind = nibabel.Nifti2Image if isinstance(header, nibabel.Nifti2Header) else nibabel.Nifti1Image
    image: Any = kind(voxels.reshape(header.get_data_shape()), None)
    for field in GRID_FIELDS:
        image.header[field] = header[field]
    nibabel.save(image, path)
