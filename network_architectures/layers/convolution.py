"""Dense convolutions and projections on channels-last feature maps."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..routing import routed


def channels_first(x: Tensor) -> Tensor:
    return x.permute(0, 4, 1, 2, 3)


def channels_last(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 4, 1)


def copy_channels_last(x: Tensor) -> Tensor:
    """(B, C, D, H, W) to a dense (B, D, H, W, C).

    With one channel, `contiguous()` would keep the old strides, and convolutions would pick the slow layout.
    """
    return channels_last(x).clone(memory_format=torch.contiguous_format)


def triple(sizes: Sequence[int]) -> tuple[int, int, int]:
    depth, height, width = sizes
    return depth, height, width


def store_channels_last(layer: nn.Conv3d | nn.ConvTranspose3d) -> None:
    """Keeps the weight in the feature maps' layout, which saves a copy of it and of its gradient per step."""
    layer.weight.data = channels_first(copy_channels_last(layer.weight.data))


@routed
def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.linear(x, weight, bias)


@routed
def convolve(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    padding = [size // 2 for size in weight.shape[2:]]
    return channels_last(F.conv3d(channels_first(x), weight, bias, padding=padding))


@routed
def embed_blocks(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return channels_last(F.conv3d(channels_first(x), weight, bias, stride=weight.shape[2:])).contiguous()


@routed
def expand_to_blocks(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return channels_last(F.conv_transpose3d(channels_first(x), weight, bias, stride=weight.shape[2:]))


class Linear(nn.Linear):
    """A projection of the channels, also known as a 1×1×1 convolution."""

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


class Conv(nn.Conv3d):
    """A convolution that keeps the grid's size."""

    def __init__(
        self, input_channels: int, output_channels: int, kernel_size: Sequence[int] = (3, 3, 3), bias: bool = True
    ) -> None:
        padding = triple([k // 2 for k in kernel_size])
        super().__init__(input_channels, output_channels, triple(kernel_size), padding=padding, bias=bias)
        store_channels_last(self)

    def forward(self, x: Tensor) -> Tensor:
        return convolve(x, self.weight, self.bias)


class PatchEmbedding(nn.Conv3d):
    """Projects each non-overlapping block of `stride` voxels to one token."""

    def __init__(self, input_channels: int, output_channels: int, stride: Sequence[int]) -> None:
        super().__init__(input_channels, output_channels, triple(stride), triple(stride))
        store_channels_last(self)

    def forward(self, x: Tensor) -> Tensor:
        return embed_blocks(x, self.weight, self.bias)


class Upsample(nn.ConvTranspose3d):
    """Projects each token to a non-overlapping block of `stride` voxels."""

    def __init__(self, input_channels: int, output_channels: int, stride: Sequence[int]) -> None:
        super().__init__(input_channels, output_channels, triple(stride), triple(stride))
        # torch takes the fan-in from the output side, which starts a large stride's path nearly silent.
        # All voxels of a block start with the same weights, so the output starts smooth and not as a chequerboard.
        self.weight.data[:] = torch.randn(input_channels, output_channels, 1, 1, 1) * input_channels**-0.5
        store_channels_last(self)

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        return expand_to_blocks(x, self.weight, self.bias)


class SegmentationHead(nn.Linear):
    """A 1×1×1 convolution from (B, D, H, W, C) features to (B, classes, D, H, W) logits."""

    def reset_parameters(self) -> None:
        nn.init.kaiming_normal_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        # With the weight on the left, each class comes out as one dense volume, which losses read fastest.
        logits = torch.addmm(self.bias[:, None], self.weight, x.flatten(0, 3).t())
        return logits.unflatten(1, x.shape[:4]).transpose(0, 1)
