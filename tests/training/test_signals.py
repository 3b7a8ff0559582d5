"""Signals reach the training loop, also past native handlers and a launcher process."""

import signal
import subprocess
import sys
import time

import pytest
import torch

from nnunet_ext.training.signals import SignalRequests

LAUNCHER = """
import signal, sys, time
from pathlib import Path

import torch.multiprocessing

from nnunet_ext.training.signals import forward_sigterm_to_ranks


def run_rank(rank, directory):
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    Path(directory, f"started_{rank}").touch()
    signal.sigwait([signal.SIGTERM])
    time.sleep(0.5)
    Path(directory, f"saved_{rank}").touch()
    sys.exit(128 + signal.SIGTERM)


with forward_sigterm_to_ranks():
    torch.multiprocessing.start_processes(run_rank, [sys.argv[1]], 2, start_method="fork")
"""


def test_sigusr1_is_received_after_a_native_library_replaced_its_handler():
    libc = pytest.importorskip("ctypes").CDLL(None)
    with SignalRequests(torch.device("cpu")) as requests:
        # As the LLVM in Triton's compiler does, without Python's knowledge.
        libc.signal(signal.SIGUSR1, int(signal.SIG_IGN))
        assert requests.take() == 0
        signal.raise_signal(signal.SIGUSR1)
        assert requests.take() == signal.SIGUSR1


def test_a_terminated_launcher_exits_only_after_its_ranks_have_saved(tmp_path):
    with subprocess.Popen([sys.executable, "-c", LAUNCHER, tmp_path]) as launcher:
        while launcher.poll() is None and len(list(tmp_path.glob("started_*"))) < 2:
            time.sleep(0.05)
        launcher.terminate()
        assert launcher.wait(timeout=60) == 128 + signal.SIGTERM
        assert sorted(path.name for path in tmp_path.glob("saved_*")) == ["saved_0", "saved_1"]
