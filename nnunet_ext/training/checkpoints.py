"""How checkpoints reach the disk, and which one a run goes on from."""

import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from time import monotonic
from typing import Any

from ..compat.checkpoint_names import SAFETENSORS_SUFFIX, find_checkpoint_files
from ..compat.safetensors_checkpoints import copy_with_checksum
from ..core.files import publish
from ..store.checkpoint_file import read_checkpoint
from ..store.fold_folder import LATEST, PREVIOUS, list_resumable_checkpoints
from ..store.provenance import record_in

# A minute under ten, which leaves time for the step in progress and for the writing.
INTERVAL_SECONDS = 540
PROBE_BYTES = 2**22


def _commit(staged: Path, path: Path) -> None:
    """Move the checkpoint `staged` to `path`, and remove its staging directory and any copy in the other format."""
    try:
        if staged.suffix == SAFETENSORS_SUFFIX:
            unchecked = staged.replace(staged.with_name("without_checksum"))
            copy_with_checksum(unchecked, staged)
        replaced = find_checkpoint_files(path)
        is_latest = path.name == LATEST
        publish(staged, path, keep_as=path.with_name(PREVIOUS) if is_latest else None)
        for other_format in set(replaced) - {path}:
            if is_latest:
                other_format.replace(other_format.with_stem(Path(PREVIOUS).stem))
            else:
                other_format.unlink()
    except OSError as error:
        raise _make_write_error(path, error.strerror) from error
    finally:
        shutil.rmtree(staged.parent, ignore_errors=True)


def _make_write_error(path: Path, cause: object) -> OSError:
    return OSError(f"{path} could not be written ({cause}). Earlier checkpoints are intact.")


def _disk_error(staged: Path) -> str | None:
    """torch reports any failed write as a wrong position in the file. One more write brings out the real cause."""
    try:
        with staged.open("ab") as file:
            file.write(os.urandom(PROBE_BYTES))
    except OSError as error:
        return error.strerror
    return None


def remove_staged_checkpoints(fold_directory: Path) -> None:
    """Remove the staging directories of killed processes, and the staged files of formats 1 to 3."""
    for staged_path in fold_directory.glob("checkpoint_*.partial"):
        if staged_path.is_dir():
            shutil.rmtree(staged_path)
        else:
            staged_path.unlink()


class CheckpointWriter:
    """Writes one checkpoint at a time, whole or not at all, while training goes on."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(max_workers=1)
        self._pending: Future[None] | None = None
        self._latest_written, self._is_in_background = monotonic(), False

    @contextmanager
    def in_background(self) -> Iterator[None]:
        """Meanwhile `write` does not wait for the disk. Any other caller expects the file on return."""
        self._is_in_background = True
        try:
            yield
        finally:
            self._is_in_background = False

    @property
    def is_due(self) -> bool:
        return monotonic() - self._latest_written > INTERVAL_SECONDS

    def write(self, path: Path, save: Callable[[str], None], expects_file: bool = True) -> None:
        """Have `save` write into a staging directory, under the name of `path`, and then commit that file.

        nnU-Net chooses the format and the content by the file's name, and may change its suffix.

        Args:
            path: The checkpoint.
            save: nnU-Net's `save_checkpoint`.
            expects_file: False where `save` writes nothing, as on all ranks but the first.
        """
        self.wait()
        if path.stem == Path(LATEST).stem:
            self._latest_written = monotonic()
        if not expects_file:
            save(str(path))
            return
        staging_directory = path.with_name(f"{path.name}.{os.getpid()}.partial")
        try:
            staging_directory.mkdir(exist_ok=True)
            save(str(staging_directory / path.name))
            staged = list(staging_directory.iterdir())
            if len(staged) != 1:
                raise RuntimeError(f"nnU-Net wrote {len(staged)} files instead of 1")
        except BaseException as error:
            cause = None
            if isinstance(error, OSError | RuntimeError):
                cause = getattr(error, "strerror", None) or _disk_error(staging_directory / path.name) or error
            shutil.rmtree(staging_directory, ignore_errors=True)
            if cause:
                raise _make_write_error(path, cause) from error
            raise
        self._pending = self._thread.submit(_commit, staged[0], path.with_name(staged[0].name))
        if not self._is_in_background:
            self.wait()

    def wait(self) -> None:
        """Returns once the last checkpoint is on disk, or raises what kept it from getting there."""
        pending, self._pending = self._pending, None
        if pending:
            pending.result()


def _progress(checkpoint: Mapping[str, Any]) -> tuple[int, int]:
    return checkpoint["current_epoch"], len(record_in(checkpoint).get("epoch_losses", ()))


def furthest_checkpoint(fold_folder: Path) -> Path | None:
    """nnU-Net goes by the names alone, although the best may be further on than the latest."""
    paths = list_resumable_checkpoints(fold_folder)
    return max(paths, key=lambda path: _progress(read_checkpoint(path)), default=None)
