"""The 3×3×3 depthwise convolution, in the feature maps' own layout."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

VOXELS, CHANNELS = 64, 32
# The weight gradient is summed in up to this many parts, which keeps every multiprocessor busy.
MAX_PARTS = 64


@triton.jit
def _is_inside(
    voxel: tl.tensor,
    count: tl.tensor,
    depth: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    dz: tl.tensor,
    dy: tl.tensor,
    dx: tl.tensor,
) -> tl.tensor:
    """Whether each voxel's neighbour at the offset (dz, dy, dx) lies in the same volume."""
    z = voxel // (height * width) % depth + dz
    y = voxel // width % height + dy
    x = voxel % width + dx
    return (voxel < count) & (z >= 0) & (z < depth) & (y >= 0) & (y < height) & (x >= 0) & (x < width)


@triton.jit(do_not_specialize=["count", "depth", "height", "width", "direction"])
def _correlate(
    source: tl.tensor,
    taps: tl.tensor,
    target: tl.tensor,
    count: tl.tensor,
    depth: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    channels: tl.tensor,
    direction: tl.tensor,
    VOXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    voxel = tl.program_id(0) * VOXELS + tl.arange(0, VOXELS)[:, None]
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    is_channel = channel < channels
    total = tl.zeros((VOXELS, CHANNELS), tl.float32)
    for tap in tl.static_range(27):
        dz, dy, dx = (tap // 9 - 1) * direction, (tap // 3 % 3 - 1) * direction, (tap % 3 - 1) * direction
        neighbour = voxel + (dz * height + dy) * width + dx
        is_inside = _is_inside(voxel, count, depth, height, width, dz, dy, dx)
        values = tl.load(source + neighbour * channels + channel, is_inside & is_channel, other=0.0)
        weights = tl.load(taps + tap * channels + channel, is_channel, other=0.0)
        total += values.to(tl.float32) * weights.to(tl.float32)
    tl.store(target + voxel * channels + channel, total, (voxel < count) & is_channel)


@triton.jit(do_not_specialize=["count", "depth", "height", "width"])
def _sum_tap_gradient(
    source: tl.tensor,
    gradient: tl.tensor,
    parts: tl.tensor,
    count: tl.tensor,
    depth: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    channels: tl.tensor,
    VOXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    tap, part = tl.program_id(0), tl.program_id(2)
    dz, dy, dx = tap // 9 - 1, tap // 3 % 3 - 1, tap % 3 - 1
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    total = tl.zeros((VOXELS, CHANNELS), tl.float32)
    for first in range(part * VOXELS, count, tl.num_programs(2) * VOXELS):
        voxel = first + tl.arange(0, VOXELS)[:, None]
        neighbour = voxel + (dz * height + dy) * width + dx
        counts = _is_inside(voxel, count, depth, height, width, dz, dy, dx) & (channel < channels)
        values = tl.load(source + neighbour * channels + channel, counts, other=0.0)
        gradients = tl.load(gradient + voxel * channels + channel, counts, other=0.0)
        total += values.to(tl.float32) * gradients.to(tl.float32)
    tl.store(parts + (part * channels + channel) * 27 + tap, tl.sum(total, 0, keep_dims=True), channel < channels)


@torch.library.custom_op("nnunet_ext::depthwise_conv", mutates_args=())
def _convolve(x: Tensor, taps: Tensor, direction: int) -> Tensor:
    """Dense (B, D, H, W, C) with dense (27, C) taps. A `direction` of -1 mirrors them."""
    result, channels = torch.empty_like(x), x.shape[-1]
    count = x.numel() // channels
    grid = triton.cdiv(count, VOXELS), triton.cdiv(channels, CHANNELS)
    with torch.cuda.device_of(x):
        _correlate[grid](x, taps, result, count, *x.shape[1:], direction, VOXELS, CHANNELS)
    return result


def _empty_parts(x: Tensor, gradient: Tensor) -> Tensor:
    channels = x.shape[-1]
    parts = min(MAX_PARTS, triton.cdiv(x.numel() // channels, 8 * VOXELS))
    return x.new_empty(parts, channels, 27, dtype=torch.float32)


@torch.library.custom_op("nnunet_ext::depthwise_conv_tap_gradient", mutates_args=())
def _tap_gradient_in_parts(x: Tensor, gradient: Tensor) -> Tensor:
    parts, channels = _empty_parts(x, gradient), x.shape[-1]
    grid = 27, triton.cdiv(channels, CHANNELS), len(parts)
    with torch.cuda.device_of(x):
        _sum_tap_gradient[grid](x, gradient, parts, x.numel() // channels, *x.shape[1:], 2 * VOXELS, CHANNELS)
    return parts


def _remember(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
    (x, taps), gradient = ctx.saved_tensors, gradient.contiguous()
    # Transposed, the taps' gradient reaches the weight in the weight's own layout.
    return _convolve(gradient, taps, -1), _tap_gradient_in_parts(x, gradient).sum(0).t(), None


_convolve.register_fake(lambda x, taps, direction: torch.empty_like(x))
_convolve.register_autograd(_backward, setup_context=_remember)
_tap_gradient_in_parts.register_fake(_empty_parts)


def depthwise_conv(x: Tensor, weight: Tensor) -> Tensor:
    return _convolve(x.contiguous(), weight.flatten(1).t().contiguous(), 1)
