"""The files in a fold's results folder. Nothing here needs torch."""

from datetime import datetime
from pathlib import Path
from typing import Any

from ..compat.checkpoint_names import CHECKPOINT_SUFFIX, find_checkpoint, find_checkpoint_files, list_checkpoints
from ..core.errors import InputError
from ..core.files import read_json
from .checksums import is_valid_checkpoint

# The names that the installed nnU-Net writes. `find_checkpoint` also finds them in the other release's format.
FINAL = f"checkpoint_final{CHECKPOINT_SUFFIX}"
LATEST = f"checkpoint_latest{CHECKPOINT_SUFFIX}"
PREVIOUS = f"checkpoint_previous{CHECKPOINT_SUFFIX}"
BEST = f"checkpoint_best{CHECKPOINT_SUFFIX}"
SUMMARY = "validation/summary.json"
# What `crossval` last started the fold with.
INPUTS = "crossval_inputs.json"
EARLIER_RUNS = "earlier_runs"


def list_resumable_checkpoints(fold_directory: Path) -> list[Path]:
    return [path for name in (FINAL, LATEST, PREVIOUS, BEST) for path in find_checkpoint_files(fold_directory / name)]


def set_damaged_aside(fold_folder: Path) -> list[str]:
    """Renames each damaged checkpoint, so that nothing resumes from it. Returns a line about each."""
    damaged = [path for path in list_resumable_checkpoints(fold_folder) if not is_valid_checkpoint(path)]
    return [f"{path} is damaged. It is now {path.replace(f'{path}.damaged').name}." for path in damaged]


def has_stale_final(fold_folder: Path) -> bool:
    """Stock trainers leave the last run's final checkpoint in place when they are started again."""
    final = find_checkpoint(fold_folder / FINAL)
    latest = find_checkpoint(fold_folder / LATEST)
    return bool(final and latest and latest.stat().st_mtime > final.stat().st_mtime)


def finished_validation(fold_folder: Path) -> dict[str, Any] | None:
    """nnU-Net's summary, if training and validation have ended. A stock trainer's can be cut short."""
    if not find_checkpoint(fold_folder / FINAL) or has_stale_final(fold_folder):
        return None
    try:
        return read_json(fold_folder / SUMMARY)
    except InputError:
        return None


def validated_files(summary: dict[str, Any]) -> list[str]:
    return [Path(case["prediction_file"]).name for case in summary["metric_per_case"]]


def set_earlier_run_aside(fold_folder: Path, keep: Path) -> Path | None:
    """Moves a fold's results into a dated subfolder, so that a start without `--c` destroys nothing."""
    if not (checkpoints := list_checkpoints(fold_folder)):
        return None
    archive = fold_folder / EARLIER_RUNS / datetime.now().strftime("%Y-%m-%d_%H-%M-%S_%f")
    archive.mkdir(parents=True)
    patterns = "progress.png", "debug.json", "training_log_*.txt", INPUTS
    records = [path for pattern in patterns for path in fold_folder.glob(pattern) if path != keep]
    for path in (*fold_folder.glob("validation"), *checkpoints, *records):
        path.rename(archive / path.name)
    return archive
