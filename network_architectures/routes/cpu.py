"""Ways around slow eager CPU kernels."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.grad import conv2d_weight

from ..layers.convolution import channels_first, channels_last, convolve, linear
from ..layers.depthwise import depthwise_conv
from ..layers.norm import normalise_and_activate
from ..layers.planar_attention import attend
from ..routing import route_for

# Below this many multiply-adds, oneDNN's set-up costs more than its faster kernel saves.
SMALL_PRODUCT = 2**24
# torch keeps a single sample from oneDNN up to this product of channels, depth and height.
SMALL_SAMPLE = 20_480
# Up to so many tokens, the weights of attention are small enough to keep.
SMALL_PLANE = 512


@route_for(linear, "cpu")
def linear_as_convolution(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor | None:
    """Convolutions run in oneDNN, which uses AVX-512 on every vendor's processors. MKL's product does not."""
    if x.numel() * len(weight) < SMALL_PRODUCT:
        return None
    image = x.reshape(1, -1, x.shape[-2], x.shape[-1]).permute(0, 3, 1, 2)
    projected = F.conv2d(image, weight[:, :, None, None], bias)
    return projected.permute(0, 2, 3, 1).reshape(*x.shape[:-1], len(weight))


@route_for(convolve, "cpu")
def convolve_in_halves(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    """As a batch of two overlapping halves, a lone small sample gets oneDNN's kernel."""
    batch, depth, height, _, channels = x.shape
    if batch > 1 or channels * depth * height > SMALL_SAMPLE:
        return None
    margins = [size // 2 for size in weight.shape[2:]]
    half = (depth + 1) // 2
    padded = F.pad(x[0], (0, 0, 0, 0, 0, 0, margins[0], margins[0] + depth % 2))
    halves = torch.stack([padded[: half + 2 * margins[0]], padded[half:]])
    convolved = F.conv3d(channels_first(halves), weight, bias, padding=[0, *margins[1:]])
    return channels_last(convolved).flatten(0, 1)[None, :depth]


@route_for(attend, "cpu")
def attend_by_products(q: Tensor, k: Tensor, v: Tensor) -> Tensor | None:
    """In bf16, torch's fused attention takes three to five times as long on small planes."""
    if q.dtype != torch.bfloat16 or q.shape[-2] > SMALL_PLANE:
        return None
    return ((q * q.shape[-1] ** -0.5) @ k.mT).softmax(-1) @ v


def _stack_of_slices(x: Tensor) -> Tensor:
    """(B, D, H, W, C) as a batch of 2D images, with one empty slice before and after each sample."""
    return F.pad(x, (0, 0, 0, 0, 0, 0, 1, 1)).flatten(0, 1).permute(0, 3, 1, 2)


class _SlicewiseBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return depthwise_conv(x, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        channels = x.shape[-1]
        inputs, grads = _stack_of_slices(x), _stack_of_slices(grad)[1:-1]
        taps = [
            conv2d_weight(inputs[tap : tap + len(grads)], (channels, 1, 3, 3), grads, 1, 1, 1, channels)
            for tap in range(3)
        ]
        return depthwise_conv(grad.contiguous(), weight.flip(2, 3, 4)), torch.stack(taps, dim=2)


@route_for(depthwise_conv, "cpu")
def depthwise_conv_by_slices(x: Tensor, weight: Tensor) -> Tensor | None:
    """oneDNN has a fast depthwise weight gradient in 2D only, so each depth tap is taken as a 2D problem."""
    return _SlicewiseBackward.apply(x, weight.to(x.dtype)) if torch.is_grad_enabled() else None


def _normalise_in_place(x: Tensor, norm: nn.InstanceNorm3d) -> Tensor:
    """For prediction. `x` is always a convolution's output, which nothing else reads."""
    mean, inverse_deviation = (x.new_empty(x.shape[1], dtype=norm.weight.dtype) for _ in range(2))
    for sample in channels_last(x).split(1):
        view = channels_first(sample)
        outputs = view, mean, inverse_deviation
        torch.native_batch_norm(view, norm.weight, norm.bias, None, None, True, 0, norm.eps, out=outputs)
    return x


@route_for(normalise_and_activate, "cpu")
def normalise_sample_by_sample(x: Tensor, norm: nn.Module, activation: nn.Module) -> Tensor | None:
    """Instance norm as each sample's batch norm, which does not transpose a channels-last input."""
    if not isinstance(norm, nn.InstanceNorm3d):
        return None
    if not (torch.is_grad_enabled() or torch.compiler.is_compiling()):
        return activation(_normalise_in_place(x, norm))
    samples = []
    # Splitting and joining are many times as fast on dense (B, D, H, W, C) as on its permuted view.
    for sample in channels_last(x).split(1):
        normalised = F.batch_norm(channels_first(sample), None, None, norm.weight, norm.bias, True, eps=norm.eps)
        samples.append(channels_last(activation(normalised)))
    return channels_first(samples[0] if len(samples) == 1 else torch.cat(samples))
