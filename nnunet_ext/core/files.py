"""Files that appear whole or not at all."""

import errno
import hashlib
import json
import os
import uuid
from pathlib import Path
from typing import Any

from .errors import InputError

# How network file systems refuse a lock or a sync that they do not have.
UNSUPPORTED = (errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP, errno.ENOSYS, errno.EINVAL)


def _sync(path: Path, mode: int) -> None:
    descriptor = os.open(path, mode)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise
    finally:
        os.close(descriptor)


def publish(partial: Path, path: Path, keep_as: Path | None = None) -> None:
    """Gives a finished file its name, once its content is on the disk. The file it replaces can be kept."""
    _sync(partial, os.O_RDWR)
    if keep_as and path.exists():
        path.replace(keep_as)
    partial.replace(path)
    # The new name lasts through a power cut only once its folder is synced, which Windows has no call for.
    if os.name == "posix":
        _sync(path.parent, os.O_RDONLY)


def write_atomically(path: Path, content: bytes) -> None:
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        partial.write_bytes(content)
        publish(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def sha256_of(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()


def write_json(path: Path, content: Any) -> None:
    write_atomically(path, json.dumps(content, indent=4).encode())


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from error
