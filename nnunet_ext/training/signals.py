"""Turns signals into requests that the training loop serves between steps, when the weights are whole."""

import multiprocessing
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

STOP = (signal.SIGINT, signal.SIGTERM)
SAVE = (signal.SIGUSR1,) if hasattr(signal, "SIGUSR1") else ()
# Ranks must act at the same step, and agreeing on that makes them wait for their devices.
STEPS_PER_AGREEMENT = 10


def ignore_in_worker(_: int) -> None:
    """Terminals and schedulers signal every process, and a worker's death would end the trainer before it saves."""
    for number in (*STOP, *SAVE):
        signal.signal(number, signal.SIG_IGN)


@contextmanager
def forward_sigterm_to_ranks() -> Iterator[None]:
    """For the process that spawns a fold's ranks: on SIGTERM it exits only after they have saved and exited.

    By default it would exit at once, and a scheduler would requeue the job while the checkpoint is being written.
    """
    is_terminated = False

    def forward(*_: object) -> None:
        nonlocal is_terminated
        is_terminated = True
        if not (ranks := multiprocessing.active_children()):
            raise SystemExit(128 + signal.SIGTERM)
        for rank in ranks:
            rank.terminate()

    previous_handler = signal.signal(signal.SIGTERM, forward)
    try:
        yield
    except torch.multiprocessing.ProcessExitedException:
        if not is_terminated:
            raise
        raise SystemExit(128 + signal.SIGTERM) from None
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


class SignalRequests:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._received = 0
        self._earlier: dict[signal.Signals, Any] = {}

    def __enter__(self) -> "SignalRequests":
        if threading.current_thread() is threading.main_thread():
            self._earlier = {number: signal.signal(number, self._note) for number in (*STOP, *SAVE)}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._earlier.items():
            signal.signal(number, handler)

    def _note(self, number: int, _: object) -> None:
        # A rank also gets SIGINT when the process that spawned it dies of the first.
        if number == self._received == signal.SIGINT and not dist.is_initialized():
            raise KeyboardInterrupt
        if self._received not in STOP:
            self._received = number

    def take(self, step: int | None = None) -> int:
        """The signal to serve now, or 0. All ranks must call this at the same steps."""
        # Triton's compiler installs a native handler that discards SIGUSR1, and `signal.getsignal` does not show it.
        for handled in self._earlier:
            signal.signal(handled, self._note)
        if not dist.is_initialized():
            number = self._received
        elif step is not None and step % STEPS_PER_AGREEMENT:
            return 0
        else:
            numbers = torch.tensor([self._received * (self._received in STOP), self._received], device=self.device)
            dist.all_reduce(numbers, dist.ReduceOp.MAX)
            number = int(numbers[0]) or int(numbers[1])
        if number in SAVE and self._received in SAVE:
            self._received = 0
        return number
