"""One process at a time in a folder, also on the network file systems of clusters."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLease, Timeout

from .errors import InputError
from .files import UNSUPPORTED

# A killed trainer's data workers hold its lock until they notice, which torch has them do within five seconds.
LOCK_WAIT_SECONDS = 7
# A lease that has not been renewed for this long is taken over.
LEASE_SECONDS = 30


def _acquire(folder: Path, purpose: str, wait: float) -> BaseFileLock:
    """The operating system's lock, which ends with its process. Without one, a lease that a thread keeps renewing."""
    lock: BaseFileLock = FileLock(folder / f".{purpose}.lock", fallback_to_soft=False)
    try:
        lock.acquire(wait)
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise
        lock = SoftFileLease(folder / f".{purpose}.lease", lease_duration=LEASE_SECONDS)
        lock.acquire(LEASE_SECONDS + wait)
    return lock


@contextmanager
def exclusive(folder: Path, purpose: str, patience: float = 0) -> Iterator[None]:
    """`patience` is how many seconds another process may go on working there."""
    try:
        lock = _acquire(folder, purpose, LOCK_WAIT_SECONDS + patience)
    except Timeout as error:
        raise InputError(f"Another process is working on {folder}; wait for it, or stop it first.") from error
    try:
        yield
    finally:
        lock.release()
