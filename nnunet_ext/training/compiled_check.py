"""Compares the compiled step's gradients with the uncompiled ones, on this card and on a real batch."""

from contextlib import nullcontext

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from ..core.graph import on_capture_stream
from ..network_architectures.layers.dropout import without_dropout
from .step import Step

# The two round at different places. A weight's gradient may be off by the first share of its own length plus the
# second of all gradients' length, which covers those that are nothing but rounding.
OWN_TOLERANCE, SHARED_TOLERANCE = 0.3, 0.005
# One pass can overflow where the other just does not, so a single difference proves nothing.
DIFFERENCES_TO_GIVE_UP = 2


def _gradients(step: Step, data: Tensor, target: Tensor | list[Tensor], compiled: bool) -> dict[str, Tensor]:
    with torch.random.fork_rng([data.device] if data.is_cuda else []), without_dropout(step.network):
        step.find_gradients(data, target, compiled)
    gradients = {name: weight.grad for name, weight in step.network.named_parameters() if weight.grad is not None}
    step.optimizer.zero_grad()
    return gradients


def differing_weight(found: dict[str, Tensor], expected: dict[str, Tensor]) -> str | None:
    lengths = torch.stack([gradient.norm() for gradient in expected.values()])
    distances = torch.stack([torch.dist(found[name], gradient) for name, gradient in expected.items()])
    agrees = (distances <= OWN_TOLERANCE * lengths + SHARED_TOLERANCE * lengths.norm()).tolist()
    return None if all(agrees) else list(expected)[agrees.index(False)]


class CompiledCheck:
    """Runs before each step until it has a verdict. fp16's first steps overflow, and prove nothing."""

    def __init__(self) -> None:
        self._has_verdict, self._differences = False, 0

    def _compare(self, step: Step, data: Tensor, target: Tensor | list[Tensor]) -> None:
        expected = _gradients(step, data, target, compiled=False)
        if not torch.stack([gradient.norm() for gradient in expected.values()]).isfinite().all():
            return
        name = differing_weight(_gradients(step, data, target, compiled=True), expected)
        self._has_verdict = name is None
        self._differences += name is not None
        if self._differences >= DIFFERENCES_TO_GIVE_UP:
            step.compilation.give_up(ArithmeticError(f"the compiled step gave another gradient for {name}"))

    def before_step(self, step: Step, data: Tensor, target: Tensor | list[Tensor]) -> None:
        if self._has_verdict or step.compilation.has_failed or not step.compilation.joins_kernels:
            return
        may_be_captured = data.is_cuda and not isinstance(step.network, DistributedDataParallel)
        try:
            with on_capture_stream() if may_be_captured else nullcontext():
                self._compare(step, data, target)
        except torch.OutOfMemoryError:
            # The uncompiled step is the larger one, so it can neither check nor replace the compiled one.
            step.compilation.stop_joining_kernels()
