"""nnU-Net 2.9's checkpoint format, and the checksum that this package adds to it.

A safetensors file is an 8-byte header length, a JSON header, and the tensor data. The checksum is an entry of the
header's metadata. nnU-Net ignores that entry, and drops it when it rewrites a checkpoint, so it never becomes stale.
"""

import json
import shutil
import zlib
from pathlib import Path
from typing import Any, BinaryIO

from .release import IS_NNUNET_2_8

CHECKSUM_KEY = "nnunet_ext_crc32"
METADATA_KEY = "__metadata__"
LENGTH_BYTES = 8
# The limit of the safetensors format.
MAX_HEADER_BYTES = 10**8
BLOCK_BYTES = 2**22
# Every entry of a checkpoint except the optimiser's and the gradient scaler's state.
MODEL_KEYS = (
    "network_weights",
    "trainer_name",
    "init_args",
    "inference_allowed_mirroring_axes",
    "current_epoch",
    "logging",
)


def _read_header(file: BinaryIO) -> dict[str, Any]:
    header_length = int.from_bytes(file.read(LENGTH_BYTES), "little")
    if header_length > MAX_HEADER_BYTES:
        raise ValueError(f"header length {header_length} exceeds {MAX_HEADER_BYTES}")
    return json.loads(file.read(header_length))


def compute_checksum(path: Path) -> str:
    """Return the CRC-32 of the tensors' names, types, shapes and data."""
    with path.open("rb") as file:
        header = _read_header(file)
        header.pop(METADATA_KEY, None)
        checksum = zlib.crc32(json.dumps(header, sort_keys=True).encode())
        while block := file.read(BLOCK_BYTES):
            checksum = zlib.crc32(block, checksum)
    return f"crc32:{checksum:08x}"


def copy_with_checksum(source: Path, target: Path) -> None:
    with source.open("rb") as source_file, target.open("wb") as target_file:
        header = _read_header(source_file)
        header[METADATA_KEY][CHECKSUM_KEY] = compute_checksum(source)
        encoded = json.dumps(header, separators=(",", ":")).encode()
        # The padding keeps the tensors aligned.
        encoded += b" " * (-len(encoded) % LENGTH_BYTES)
        target_file.write(len(encoded).to_bytes(LENGTH_BYTES, "little") + encoded)
        shutil.copyfileobj(source_file, target_file, BLOCK_BYTES)


def _read_stored_checksum(path: Path) -> str | None:
    """Raise `SafetensorError` if the header is invalid or does not match the file's size."""
    from safetensors import safe_open

    with safe_open(path, framework="numpy") as file:
        return (file.metadata() or {}).get(CHECKSUM_KEY)


def get_checksum(path: Path) -> str:
    return _read_stored_checksum(path) or compute_checksum(path)


def is_valid_safetensors(path: Path) -> bool:
    """A file without a checksum, as nnU-Net's own trainers write it, is checked only for its header and size."""
    from safetensors import SafetensorError

    try:
        stored_checksum = _read_stored_checksum(path)
    except SafetensorError:
        return False
    return stored_checksum is None or stored_checksum == compute_checksum(path)


def _load_without_nnunet(path: Path) -> dict[str, Any]:
    """Decode the entries of `MODEL_KEYS` under nnU-Net 2.8. NumPy's scalars become Python numbers."""
    from safetensors.torch import load_file

    tensors = load_file(path)

    def decode_object(encoded: dict[str, Any]) -> Any:
        match encoded.get("$type"):
            case None:
                return encoded
            case "tensor":
                return tensors[encoded["name"]]
            case "ndarray":
                return encoded["tensor"].numpy()
            case "tuple":
                return tuple(encoded["items"])
            case "dict" | "OrderedDict":
                return dict(encoded["items"])
            case "numpy_list":
                return encoded["values"]
        return encoded["value"]

    checkpoint = json.loads(tensors["__nnunet_checkpoint_state__"].numpy().tobytes(), object_hook=decode_object)
    return {key: checkpoint[key] for key in MODEL_KEYS if key in checkpoint}


def load_safetensors_checkpoint(path: Path) -> dict[str, Any]:
    """Return the entries of `MODEL_KEYS`."""
    if IS_NNUNET_2_8:
        return _load_without_nnunet(path)
    from nnunetv2.utilities.checkpoints import load_checkpoint_file

    return load_checkpoint_file(str(path), keys=MODEL_KEYS)
