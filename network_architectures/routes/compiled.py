"""Forms of the operators that the compiler fuses into few passes. Uncompiled they would take more than torch's own."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from ..layers.norm import InstanceNorm, instance_norm, normalise_and_activate
from ..layers.pooling import max_pool
from ..layers.precision import full_precision
from ..routing import route_for

VOLUME = (2, 3, 4)


def _per_channel(values: Tensor) -> Tensor:
    return values.view(-1, 1, 1, 1)


class _Normalise(torch.autograd.Function):
    """Instance norm, given its statistics. Autograd would take a third sum, and an fp32 volume, to go through those."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, mean: Tensor, inverse_deviation: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x, mean, inverse_deviation, weight)
        return ((x - mean) * inverse_deviation * _per_channel(weight) + _per_channel(bias)).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
        x, mean, inverse_deviation, weight = ctx.saved_tensors
        outer, standardised = full_precision(outer), (x - mean) * inverse_deviation
        of_bias = outer.sum(VOLUME, keepdim=True)
        of_weight = (outer * standardised).sum(VOLUME, keepdim=True)
        through_statistics = (of_bias + standardised * of_weight) / prod(x.shape[2:])
        of_x = (outer - through_statistics) * inverse_deviation * _per_channel(weight)
        return of_x.to(x.dtype), None, None, of_weight.sum(0).flatten(), of_bias.sum(0).flatten()


def _statistics(x: Tensor, norm: nn.InstanceNorm3d) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(full_precision(x.detach()), VOLUME, correction=0, keepdim=True)
    return mean, (variance + norm.eps).rsqrt()


@route_for(instance_norm, "cuda")
def instance_norm_in_any_layout(x: Tensor, norm: nn.InstanceNorm3d) -> Tensor | None:
    """torch's own folds the batch into the channels, which costs a channels-last input two transposes."""
    if not torch.compiler.is_compiling():
        return None
    return _Normalise.apply(x, *_statistics(x, norm), norm.weight, norm.bias)


@route_for(normalise_and_activate, "cuda")
def activate_without_a_mask(x: Tensor, norm: nn.Module, activation: nn.Module) -> Tensor | None:
    """The backward pass reads `x` anyway, so it can find the signs again and need not store them."""
    if not (torch.compiler.is_compiling() and isinstance(norm, InstanceNorm) and type(activation) is nn.LeakyReLU):
        return None

    def apply(x: Tensor, mean: Tensor, inverse_deviation: Tensor) -> Tensor:
        normalised = _Normalise.apply(x, mean, inverse_deviation, norm.weight, norm.bias)
        return F.leaky_relu(normalised, activation.negative_slope)

    return checkpoint(apply, x, *_statistics(x, norm), use_reentrant=False)


class _MaxPool(torch.autograd.Function):
    """torch's own backward pass zeroes the volume and scatters into it. A comparison fuses with what follows."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, size: Sequence[int]) -> Tensor:
        i, j, k = ctx.size = size
        largest, place = rearrange(x, "b (d i) (h j) (w k) c -> b d h w c (i j k)", i=i, j=j, k=k).max(-1)
        ctx.save_for_backward(place.to(torch.int16))
        return largest

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor, None]:
        (place,), (i, j, k) = ctx.saved_tensors, ctx.size
        own_place = torch.arange(i * j * k, dtype=place.dtype, device=place.device).view(i, 1, j, 1, k, 1)
        place, outer = (rearrange(each, "b d h w c -> b d 1 h 1 w 1 c") for each in (place, outer))
        return rearrange(torch.where(place == own_place, outer, 0), "b d i h j w k c -> b (d i) (h j) (w k) c"), None


@route_for(max_pool, "cuda")
def max_pool_by_comparison(x: Tensor, size: Sequence[int]) -> Tensor | None:
    return _MaxPool.apply(x, size) if torch.compiler.is_compiling() else None
