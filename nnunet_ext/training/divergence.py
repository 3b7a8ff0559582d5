"""Keeps count of the steps that were skipped for not being finite, without waiting for the device at each."""

from collections import deque

import torch
from torch import Tensor, nn

# fp16's loss scale starts too high on purpose, and may need some twenty halvings.
MAX_SKIPPED_IN_A_ROW = 50
STEPS_PER_CHECK = 25


class Diverged(ArithmeticError):
    pass


def require_finite_weights(network: nn.Module) -> None:
    tensors = {name: tensor for name, tensor in network.state_dict().items() if tensor.is_floating_point()}
    finite = torch.stack([tensor.isfinite().all() for tensor in tensors.values()]).tolist()
    if not all(finite):
        raise Diverged(f"{list(tensors)[finite.index(False)]} is no longer finite")


class DivergenceGuard:
    def __init__(self, network: nn.Module, skipped: int = 0) -> None:
        self._skipped, self._in_a_row, self._steps = skipped, 0, 0
        self._unchecked: list[Tensor] = []
        # Earlier steps' flags on their way to the host, each with the event that marks their arrival on CUDA.
        self._in_transit: deque[tuple[Tensor, torch.cuda.Event | None]] = deque()
        # A forward pass changes these even if the step is then skipped.
        self._statistics = [(buffer, buffer.clone()) for name, buffer in network.named_buffers() if ".running_" in name]

    def note(self, loss: Tensor, was_taken: Tensor, data: Tensor) -> None:
        for statistic, last_good in self._statistics:
            last_good.copy_(statistic.where(statistic.isfinite(), last_good))
            statistic.copy_(last_good)
        self._unchecked.append(was_taken)
        self._steps += 1
        if self._steps % STEPS_PER_CHECK == 0:
            self._check(wait=False)
            if self._in_a_row >= MAX_SKIPPED_IN_A_ROW:
                stages = {"the preprocessed images were": data, "the loss was": loss}
                cause = next((name for name, x in stages.items() if not x.isfinite().all()), "the gradients were")
                raise Diverged(f"{cause} not finite, and {self._in_a_row} steps in a row had to be skipped")

    def _check(self, wait: bool) -> None:
        """Counts the steps whose flags have reached the host. Without `wait`, the newest are left for next time."""
        if self._unchecked:
            flags = torch.stack(self._unchecked)
            on_host = flags.to("cpu", non_blocking=flags.is_cuda)
            self._in_transit.append((on_host, torch.cuda.current_stream().record_event() if flags.is_cuda else None))
            self._unchecked.clear()
        while self._in_transit:
            on_host, arrival = self._in_transit[0]
            if arrival and not arrival.query():
                if not wait:
                    return
                arrival.synchronize()
            self._in_transit.popleft()
            for was_taken in on_host.tolist():
                self._skipped += not was_taken
                self._in_a_row = 0 if was_taken else self._in_a_row + 1

    @property
    def skipped(self) -> int:
        self._check(wait=True)
        return self._skipped
