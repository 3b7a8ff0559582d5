"""Casts a network's weights to half precision all at once, where autocast would launch two kernels for each."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

# The layers whose weights autocast would cast.
CAST_LAYERS = (nn.Linear, nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def _has_layout_of(gradient: Tensor, weight: Tensor) -> bool:
    strides = zip(gradient.stride(), weight.stride(), weight.shape, strict=True)
    return all(own == wanted for own, wanted, size in strides if size > 1)


class _CastTogether(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.weights = weights
        # A layer that took no part gets no gradient, as under autocast.
        ctx.set_materialize_grads(False)
        halves = [torch.empty_like(weight, dtype=dtype) for weight in weights]
        torch._foreach_copy_(halves, weights)
        return tuple(halves)

    @staticmethod
    def backward(ctx: Any, *halves: Tensor | None) -> tuple[Tensor | None, ...]:
        gradients: list[Tensor | None] = []
        targets, sources = [], []
        for half, weight in zip(halves, ctx.weights, strict=True):
            if half is None:
                gradients.append(None)
                continue
            gradient = torch.empty_like(weight)
            gradients.append(gradient)
            # One tensor of another layout would have the whole list copied one by one.
            if _has_layout_of(half, weight):
                targets.append(gradient)
                sources.append(half.as_strided(weight.shape, weight.stride()))
            else:
                gradient.copy_(half)
        if targets:
            torch._foreach_copy_(targets, sources)
        return None, *gradients


@contextmanager
def half_weights(network: nn.Module, dtype: torch.dtype) -> Iterator[None]:
    """The layers hold the cast weights meanwhile, and their gradients reach the real ones.

    The backward pass belongs inside too, since activation checkpointing runs the layers again.
    """
    places = [
        (layer._parameters, name, weight)
        for layer in network.modules()
        if isinstance(layer, CAST_LAYERS)
        for name, weight in layer._parameters.items()
        if weight is not None and weight.requires_grad
    ]
    halves = _CastTogether.apply(dtype, *(weight for _, _, weight in places)) if places else ()
    try:
        for (parameters, name, _), half in zip(places, halves, strict=True):
            parameters[name] = half
        yield
    finally:
        for parameters, name, weight in places:
            parameters[name] = weight
