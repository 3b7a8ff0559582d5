"""The decoder of nnU-Net's U-Nets for prediction, without its largest tensor: the concatenated skip connection."""

from copy import deepcopy
from typing import Any

from torch import Tensor, nn


def _select_input_channels(convolution: nn.Conv3d, channels: slice, keep_bias: bool) -> nn.Conv3d:
    selected = deepcopy(convolution)
    selected.weight = nn.Parameter(convolution.weight[:, channels].clone(), requires_grad=False)
    selected.in_channels = selected.weight.shape[1]
    selected.bias = convolution.bias if keep_bias else None
    return selected


class _Stage(nn.Module):
    """A convolution of two concatenated feature maps is the sum of a convolution of each."""

    def __init__(self, upsample: nn.ConvTranspose3d, blocks: Any) -> None:
        super().__init__()
        first_block = blocks.convs[0]
        width = upsample.out_channels
        self.upsample = upsample
        self.convolve_upsampled = _select_input_channels(first_block.conv, slice(width), keep_bias=True)
        self.convolve_skip = _select_input_channels(first_block.conv, slice(width, None), keep_bias=False)
        first_block.conv = first_block.all_modules[0] = nn.Identity()
        self.blocks = blocks


class LowMemoryDecoder(nn.Module):
    """Takes over the layers of a `UNetDecoder` without deep supervision. It holds half as many feature maps."""

    def __init__(self, decoder: Any) -> None:
        super().__init__()
        self.stages: Any = nn.ModuleList(map(_Stage, decoder.transpconvs, decoder.stages))
        self.head = decoder.seg_layers[-1]

    def forward(self, skips: list[Tensor]) -> Tensor:
        """Empties `skips`, so that each feature map is freed after its last use."""
        x = skips.pop()
        for stage in self.stages:
            x = stage.upsample(x)
            x = stage.convolve_upsampled(x)
            x += stage.convolve_skip(skips.pop())
            x = stage.blocks(x)
        return self.head(x)
