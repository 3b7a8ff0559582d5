"""Checkpoint file names. nnU-Net 2.8 writes `.pth` files and 2.9 writes `.safetensors` files."""

from pathlib import Path

from ..core.errors import InputError
from .release import IS_NNUNET_2_8, NNUNET_VERSION, UPGRADE_COMMAND

PTH_SUFFIX = ".pth"
SAFETENSORS_SUFFIX = ".safetensors"
CHECKPOINT_SUFFIXES = (PTH_SUFFIX, SAFETENSORS_SUFFIX)
# The suffix that the installed release writes.
CHECKPOINT_SUFFIX = PTH_SUFFIX if IS_NNUNET_2_8 else SAFETENSORS_SUFFIX


def find_checkpoint_files(path: Path) -> list[Path]:
    """Return the existing files of the checkpoint `path` in either format, starting with the format that it names."""
    suffixes = CHECKPOINT_SUFFIXES if path.suffix in CHECKPOINT_SUFFIXES else ()
    candidates = dict.fromkeys([path, *map(path.with_suffix, suffixes)])
    return [candidate for candidate in candidates if candidate.is_file()]


def find_checkpoint(path: Path) -> Path | None:
    """Return `path` if it exists, or else the same checkpoint in the other format, or None."""
    return next(iter(find_checkpoint_files(path)), None)


def list_checkpoints(directory: Path) -> list[Path]:
    return sorted(path for path in directory.glob("checkpoint_*") if path.suffix in CHECKPOINT_SUFFIXES)


def require_loadable_by_trainer(path: Path) -> None:
    """Raise `InputError` if the installed release's trainer cannot load the checkpoint `path`."""
    if IS_NNUNET_2_8 and path.suffix == SAFETENSORS_SUFFIX:
        raise InputError(
            f"{path} was written by nnU-Net 2.9, and the trainers of nnU-Net {NNUNET_VERSION} cannot load it. "
            f"Upgrade nnU-Net: {UPGRADE_COMMAND}"
        )
