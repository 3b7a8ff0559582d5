"""Normalisation of channels-last feature maps."""

from collections.abc import Sequence
from typing import Literal

from torch import Tensor, nn
from torch.nn import functional as F

from ..routing import routed
from .convolution import Conv, channels_first, channels_last
from .precision import full_precision

NormKind = Literal["instance", "batch"]


class LayerNorm(nn.LayerNorm):
    """Runs in fp32 under autocast on every device, as CUDA's own rule has it."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(full_precision(x))


@routed
def instance_norm(x: Tensor, norm: nn.InstanceNorm3d) -> Tensor:
    """Of (B, C, D, H, W), in any layout."""
    return F.instance_norm(x, weight=norm.weight, bias=norm.bias, eps=norm.eps)


class InstanceNorm(nn.InstanceNorm3d):
    def forward(self, x: Tensor) -> Tensor:
        return instance_norm(x, self)


def channel_norm(kind: NormKind, channels: int) -> nn.Module:
    """A norm of (B, C, D, H, W). Batch norm is torch's own class, so that DDP can synchronise it."""
    return nn.BatchNorm3d(channels) if kind == "batch" else InstanceNorm(channels, affine=True)


class VolumeNorm(nn.Module):
    """`channel_norm` for (B, D, H, W, C)."""

    def __init__(self, kind: NormKind, channels: int) -> None:
        super().__init__()
        self.norm = channel_norm(kind, channels)

    def forward(self, x: Tensor) -> Tensor:
        return channels_last(self.norm(channels_first(x)))


@routed
def normalise_and_activate(x: Tensor, norm: nn.Module, activation: nn.Module) -> Tensor:
    """Of (B, C, D, H, W). Without gradients, `x` may be overwritten.

    An activation in place on a permuted view would cost the backward pass four copies.
    """
    return activation(norm(x))


class ConvBlock(nn.Sequential):
    """Convolution, norm and leaky ReLU."""

    def __init__(self, input_channels: int, output_channels: int, kernel_size: Sequence[int], norm: NormKind) -> None:
        super().__init__(
            Conv(input_channels, output_channels, kernel_size, bias=False),
            VolumeNorm(norm, output_channels),
            nn.LeakyReLU(inplace=True),
        )

    def forward(self, x: Tensor) -> Tensor:
        conv, volume_norm, activation = self
        return channels_last(normalise_and_activate(channels_first(conv(x)), volume_norm.norm, activation))
