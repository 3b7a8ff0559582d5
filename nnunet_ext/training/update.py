"""From gradients to new weights: unscale, clip, and skip the step if it is not finite."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from ..objectives.muon import Muon


def can_skip_on_device(optimizer: Optimizer) -> bool:
    """torch's fused CUDA optimisers take a divisor for the gradients, and a flag that makes them do nothing."""
    is_torchs = type(optimizer) in (Muon, torch.optim.AdamW, torch.optim.Adam, torch.optim.SGD)
    return is_torchs and all(group["fused"] and group["params"][0].is_cuda for group in optimizer.param_groups)


def scaler_state(scaler: GradScaler | None) -> list[Tensor]:
    """The loss scale, and the steps since it last changed. GradScaler makes them at its first use."""
    tensors = (scaler._scale, scaler._growth_tracker) if scaler else ()
    return [tensor for tensor in tensors if tensor is not None]


@contextmanager
def _attributes(optimizer: Optimizer, **values: Tensor) -> Iterator[None]:
    vars(optimizer).update(values)
    try:
        yield
    finally:
        for name in values:
            delattr(optimizer, name)


def update_weights(optimizer: Optimizer, scaler: GradScaler | None, max_norm: float) -> Tensor:
    """Returns whether the gradients were finite. If they were not, the weights stay as they are.

    The loss scale and the clipping make one divisor, which spares the four passes over the gradients that
    GradScaler and `clip_grad_norm_` would take.
    """
    gradients = [w.grad for group in optimizer.param_groups for w in group["params"] if w.grad is not None]
    scale, steps_at_scale = scaler_state(scaler) or (1.0, None)
    norm = nn.utils.get_total_norm(gradients, foreach=True) / scale
    divisor, is_finite = scale * (norm / max_norm).clamp_min(1), norm.isfinite()
    must_skip = (~is_finite).float()
    if can_skip_on_device(optimizer):
        with _attributes(optimizer, grad_scale=divisor, found_inf=must_skip):
            optimizer.step()
    elif is_finite:
        torch._foreach_div_(gradients, divisor)
        optimizer.step()
    if scaler and isinstance(scale, Tensor) and steps_at_scale is not None:
        rule = scaler.get_growth_factor(), scaler.get_backoff_factor(), scaler.get_growth_interval()
        torch._amp_update_scale_(scale, steps_at_scale, must_skip, *rule)
    optimizer.zero_grad()
    return is_finite
