"""The checksums of checkpoint files in either format. Nothing here needs torch."""

import hashlib
import zipfile
from pathlib import Path

from ..compat.checkpoint_names import SAFETENSORS_SUFFIX
from ..compat.safetensors_checkpoints import get_checksum, is_valid_safetensors


def is_valid_zip(path: Path) -> bool:
    with path.open("rb") as file:
        try:
            return zipfile.ZipFile(file).testzip() is None
        except (zipfile.BadZipFile, EOFError, ValueError, NotImplementedError):
            return False


def is_valid_checkpoint(path: Path) -> bool:
    """A `.pth` file is a zip archive with a checksum for each tensor, which torch does not verify when loading."""
    return is_valid_safetensors(path) if path.suffix == SAFETENSORS_SUFFIX else is_valid_zip(path)


def compute_checkpoint_fingerprint(path: Path) -> str:
    """Identify the file's content by its stored checksums, without reading the tensors."""
    if path.suffix == SAFETENSORS_SUFFIX:
        return get_checksum(path)
    with zipfile.ZipFile(path) as archive:
        checksums = [member.CRC for member in archive.infolist()]
    return hashlib.sha256(repr(checksums).encode()).hexdigest()
