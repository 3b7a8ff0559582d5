"""Reads nnU-Net's checkpoints without running code from them."""

import hashlib
import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..compat.checkpoint_names import SAFETENSORS_SUFFIX
from ..compat.safetensors_checkpoints import load_safetensors_checkpoint
from ..core.errors import InputError

_scalar, _array = np.float64(0).__reduce__()[0], np.zeros(0).__reduce__()[0]
# Trainers log NumPy's numbers and arrays. NumPy 2 renamed the module that rebuilds them.
NUMPY_GLOBALS: list[Any] = [
    *((_scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
    *((_array, f"numpy.{core}.multiarray._reconstruct") for core in ("core", "_core")),
    np.ndarray,
    np.dtype,
    *(type(np.dtype(kind)) for kind in np.typecodes["AllInteger"] + np.typecodes["AllFloat"] + "?SU"),
]


def _load(path: Path) -> Any:
    if path.suffix == SAFETENSORS_SUFFIX:
        return load_safetensors_checkpoint(path)
    with torch.serialization.safe_globals(NUMPY_GLOBALS):
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Read a checkpoint in either format. The optimiser's state is mapped from the file or left out, never read."""
    try:
        checkpoint = _load(path)
    except (FileNotFoundError, PermissionError) as error:
        raise InputError(f"{path}: {error.strerror or error}") from error
    except Exception as error:
        if isinstance(error, pickle.UnpicklingError) and (name := re.search(r"GLOBAL (\S+)", str(error))):
            raise InputError(f"{path} is refused: loading it would run {name[1]}.") from error
        raise InputError(f"{path} is damaged, or is not a checkpoint.") from error
    if not isinstance(checkpoint, dict) or not {"network_weights", "trainer_name", "init_args"} <= checkpoint.keys():
        raise InputError(f"{path} is not one of nnU-Net's checkpoints.")
    return checkpoint


def compute_weights_digest(checkpoint: Mapping[str, Any]) -> str:
    """Return a SHA-256 of the network's weights, which converting the file to the other format does not change."""
    digest = hashlib.sha256()
    for name, weight in checkpoint["network_weights"].items():
        digest.update(name.encode())
        digest.update(weight.contiguous().flatten().view(torch.uint8).numpy())
    return digest.hexdigest()
