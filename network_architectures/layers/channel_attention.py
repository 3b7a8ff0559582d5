"""Attention between channels, and the gated feed-forward networks: SCANeXt's equations 4 and 5."""

from collections.abc import Sequence
from math import gcd

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .convolution import Conv, Linear, linear
from .depthwise import DepthwiseConv, depthwise_conv
from .norm import LayerNorm
from .precision import full_precision

# A product over all voxels has so small a result that it would keep one of a GPU's cores busy. Parts keep many.
MAX_PARTS, MIN_PART_VOXELS = 64, 256


class LocalProjection(nn.Sequential):
    """W_c W_p: a 1×1×1 convolution, then a depthwise or a dense 3×3×3 one."""

    def __init__(self, channels: int, hidden: int, depthwise: bool = True) -> None:
        super().__init__(Linear(channels, hidden), DepthwiseConv(hidden) if depthwise else Conv(hidden, hidden))


def side_by_side(projections: Sequence[LocalProjection], x: Tensor) -> Tensor:
    """The concatenated results of depthwise `LocalProjection`s, from one product and one convolution."""
    pointwise, depthwise = zip(*projections, strict=True)
    weight = torch.cat([layer.weight for layer in pointwise])
    bias = torch.cat([layer.bias for layer in pointwise])
    kernels = torch.cat([layer.weight for layer in depthwise])
    return depthwise_conv(linear(x, weight, bias), kernels)


def voxels_in_parts(x: Tensor) -> Tensor:
    """(B, D, H, W, C) to (B, parts, voxels, C)."""
    voxels = x.shape[1:4].numel()
    parts = gcd(voxels, MAX_PARTS)
    while parts > 1 and voxels // parts < MIN_PART_VOXELS:
        parts //= 2
    return x.reshape(len(x), parts, -1, x.shape[-1])


def unit_length(x: Tensor) -> Tensor:
    """Over the voxels of (B, parts, voxels, C). Their squares are summed in fp32, since fp16 would overflow."""
    squared_length = full_precision(x).square().sum((1, 2), keepdim=True)
    return (x * (squared_length + 1e-12).rsqrt()).to(x.dtype)


class MDTA(nn.Module):
    """Equation 4 on (B, D, H, W, C): F + W_p · V softmax(Qᵀ K / α), with Q and K of unit length over voxels."""

    def __init__(self, channels: int, heads: int) -> None:
        super().__init__()
        self.head_size = channels // heads
        self.norm = LayerNorm(channels)
        self.query, self.key, self.value = (LocalProjection(channels, channels) for _ in range(3))
        self.inverse_alpha = nn.Parameter(torch.ones(heads))
        self.projection = Linear(channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        channels = x.shape[-1]
        qkv = voxels_in_parts(side_by_side([self.query, self.key, self.value], self.norm(x)))
        qk, v = qkv.split([2 * channels, channels], -1)
        q, k = unit_length(qk).chunk(2, -1)
        # (B, C, C). Masking the pairs of different heads costs less than moving the volumes head by head.
        cosines = full_precision(q.mT @ k).sum(1)
        head = torch.arange(channels, device=x.device) // self.head_size
        scores = cosines * self.inverse_alpha.repeat_interleave(self.head_size)[:, None]
        weights = scores.masked_fill(head[:, None] != head, -torch.inf).softmax(-1)
        attended = v @ weights.mT[:, None].to(v.dtype)
        return x + self.projection(attended.view(x.shape))


class GatedFeedForward(nn.Module):
    """Equation 5: F + W_p⁰ (GELU(W_c¹ W_p¹ LN(F)) ⊙ W_c² W_p² LN(F)). GDFN if `depthwise`, else GCFN."""

    def __init__(self, channels: int, ratio: int, depthwise: bool) -> None:
        super().__init__()
        self.depthwise = depthwise
        self.norm = LayerNorm(channels)
        self.gate = LocalProjection(channels, ratio * channels, depthwise)
        self.value = LocalProjection(channels, ratio * channels, depthwise)
        self.projection = Linear(ratio * channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm(x)
        if self.depthwise:
            gate, value = side_by_side([self.gate, self.value], normed).chunk(2, -1)
        else:
            gate, value = self.gate(normed), self.value(normed)
        return x + self.projection(F.gelu(gate) * value)
