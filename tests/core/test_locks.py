import errno
import fcntl
import os
import subprocess
import sys

import pytest

from nnunet_ext.core import locks
from nnunet_ext.core.errors import InputError
from nnunet_ext.core.files import write_atomically

UNSUPPORTED = [errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOSYS, errno.EINVAL]
LEASE_SECONDS = 0.6


def failing(number):
    def call(*_):
        raise OSError(number, os.strerror(number))

    return call


@pytest.fixture(params=UNSUPPORTED, ids=errno.errorcode.get)
def without_flock(request, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", failing(request.param))
    monkeypatch.setattr(locks, "LEASE_SECONDS", LEASE_SECONDS)
    monkeypatch.setattr(locks, "LOCK_WAIT_SECONDS", 0.5)


def test_without_flock_a_living_holder_is_respected_and_a_dead_one_is_not(without_flock, tmp_path):
    hold = "import filelock, sys; lease = filelock.SoftFileLease(sys.argv[1], lease_duration=float(sys.argv[2]))\n"
    command = [sys.executable, "-c", hold + "with lease: input('\\n')", tmp_path / ".work.lease", str(LEASE_SECONDS)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        with pytest.raises(InputError, match="Another process"), locks.exclusive(tmp_path, "work"):
            pass
        holder.kill()
        # Until it is reaped its number stays in use, so it looks like a process on another node.
        with locks.exclusive(tmp_path, "work"):
            assert (tmp_path / ".work.lease").exists()


@pytest.mark.parametrize("number", UNSUPPORTED)
def test_files_are_written_where_nothing_can_be_synced(tmp_path, monkeypatch, number):
    monkeypatch.setattr(os, "fsync", failing(number))
    write_atomically(tmp_path / "file", b"whole")
    assert (tmp_path / "file").read_bytes() == b"whole"


def test_a_sync_that_fails_for_another_reason_keeps_the_earlier_file(tmp_path, monkeypatch):
    write_atomically(tmp_path / "file", b"old")
    monkeypatch.setattr(os, "fsync", failing(errno.ENOSPC))
    with pytest.raises(OSError, match="No space"):
        write_atomically(tmp_path / "file", b"new")
    assert (tmp_path / "file").read_bytes() == b"old"
