"""Replays a step as a CUDA graph, once it has proved on this card to be the same step, and faster."""

import gc
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

Outputs = dict[str, Tensor]
Work = Callable[[Sequence[Tensor]], Outputs]
# All that the work changes, by kind: weights, a moment of the optimiser, and so on.
State = Mapping[str, Sequence[Tensor]]

# Some of CUDA's kernels sum in no fixed order.
OUTPUT_TOLERANCE, CHANGE_TOLERANCE = 0.01, 0.05
# A prime, so that the sample takes in every channel and tap.
SAMPLE_EVERY = 17
TIMINGS = 3
SYNCHRONIZATION_WARNING = "called a synchronizing CUDA operation"


class GraphRefused(Exception):
    """Says why, in words that can follow "as"."""


@cache
def _stream_of(device_index: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device_index)


@contextmanager
def on_capture_stream() -> Iterator[None]:
    """For the steps before a capture. Autograd can remember a step's stream, and the default one cannot be captured."""
    outer, inner = torch.cuda.current_stream(), _stream_of(torch.cuda.current_device())
    inner.wait_stream(outer)
    try:
        with torch.cuda.stream(inner):
            yield
    finally:
        outer.wait_stream(inner)


@contextmanager
def _reject_synchronization() -> Iterator[None]:
    """Raise `RuntimeError` afterwards if this thread synchronised with the GPU.

    A synchronisation during the capture itself would leave torch's generator and allocator unusable. torch's debug
    mode is process-wide, so it is only set to warn, and the warnings of a host application's threads are discarded.
    """
    thread_id = threading.get_ident()
    previous_mode = torch.cuda.get_sync_debug_mode()
    show_warning = warnings.showwarning
    synchronizations = []

    def record_warning(message: Warning | str, *details: Any) -> None:
        if SYNCHRONIZATION_WARNING not in str(message):
            show_warning(message, *details)
        elif threading.get_ident() == thread_id:
            synchronizations.append(message)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        warnings.filterwarnings("always", f".*{SYNCHRONIZATION_WARNING}")
        warnings.showwarning = record_warning  # type: ignore[assignment]
        torch.cuda.set_sync_debug_mode(previous_mode or "warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(previous_mode)
    if synchronizations:
        raise RuntimeError(SYNCHRONIZATION_WARNING)


@contextmanager
def _failure_refuses() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise GraphRefused("the card has too little memory for it") from None
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0]
        raise GraphRefused(f"it could not be captured: {cause}") from None


class Graph:
    """Captures `work` without running it. With a `sibling`, the two take turns in one pool of memory."""

    def __init__(self, work: Work, inputs: Sequence[Tensor], sibling: "Graph | None" = None) -> None:
        self._graph = torch.cuda.CUDAGraph()
        self._inputs = [tensor.clone() for tensor in inputs]
        pool = sibling._graph.pool() if sibling else None
        # Garbage that holds CUDA's objects must not be collected during the capture.
        gc.collect()
        stream = _stream_of(torch.cuda.current_device())
        # The loader's thread goes on pinning memory meanwhile.
        with torch.cuda.graph(self._graph, pool, stream, capture_error_mode="thread_local"):
            self._outputs = work(self._inputs)

    def __call__(self, inputs: Sequence[Tensor]) -> Outputs:
        for place, tensor in zip(self._inputs, inputs, strict=True):
            place.copy_(tensor)
        self._graph.replay()
        return {name: tensor.clone() for name, tensor in self._outputs.items()}


class _Snapshot:
    """The state and the random generators. The copies are on the host, since a plan may fill the card."""

    def __init__(self, state: State) -> None:
        self._state, self._generators = state, (torch.get_rng_state(), torch.cuda.get_rng_state())
        self._copies = [(tensor, tensor.detach().cpu()) for tensors in state.values() for tensor in tensors]
        self._sample_before = self._sample()

    def _sample(self) -> Outputs:
        return {
            kind: torch.cat([tensor.detach().flatten()[::SAMPLE_EVERY].float() for tensor in tensors]).cpu()
            for kind, tensors in self._state.items()
            if tensors
        }

    def changes(self) -> Outputs:
        return {kind: sample - self._sample_before[kind] for kind, sample in self._sample().items()}

    @torch.no_grad()
    def restore(self) -> None:
        torch.set_rng_state(self._generators[0])
        torch.cuda.set_rng_state(self._generators[1])
        for tensor, copy in self._copies:
            tensor.copy_(copy)


def _require_close(found: Outputs, expected: Outputs, tolerance: float) -> None:
    """By absolute differences. Squares would stress the few weights that Adam moves by a gradient of pure noise."""
    for name, values in expected.items():
        if not (found[name].double() - values.double()).abs().sum() <= tolerance * values.double().abs().sum():
            raise GraphRefused(f"a replay and an ordinary step differed in {name}")


def _seconds(work: Work, inputs: Sequence[Tensor]) -> float:
    timings = []
    for _ in range(TIMINGS):
        torch.cuda.synchronize()
        start = perf_counter()
        work(inputs)
        torch.cuda.synchronize()
        timings.append(perf_counter() - start)
    return min(timings)


def checked_graph(
    ordinary: Work, capturable: Work, inputs: Sequence[Tensor], state: State, sibling: Graph | None
) -> tuple[Graph, str] | None:
    """A graph of `capturable` that agrees with `ordinary`, and their times in words. The state is left as it was.

    Returns None if these inputs prove nothing, because the step was not finite. Raises `GraphRefused`.
    """
    snapshot = _Snapshot(state)
    try:
        with _failure_refuses(), _reject_synchronization():
            expected = ordinary(inputs)
        was_skipped = "was_taken" in expected and not expected["was_taken"]
        if was_skipped or not all(output.isfinite().all() for output in expected.values()):
            return None
        expected_changes, ordinary_seconds = snapshot.changes(), _seconds(ordinary, inputs)
        with _failure_refuses():
            # With other inputs than it is checked with, so that a graph which ignores its inputs fails.
            graph = Graph(capturable, [torch.zeros_like(tensor) for tensor in inputs], sibling)
        snapshot.restore()
        _require_close(graph(inputs), expected, OUTPUT_TOLERANCE)
        _require_close(snapshot.changes(), expected_changes, CHANGE_TOLERANCE)
        replay_seconds = _seconds(graph, inputs)
        times = f"{1000 * replay_seconds:.1f} ms against {1000 * ordinary_seconds:.1f}"
        if replay_seconds >= ordinary_seconds:
            raise GraphRefused(f"it was no faster: {times}")
        return graph, times
    finally:
        snapshot.restore()
