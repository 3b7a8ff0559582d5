"""The 3×3×3 depthwise convolution of MDTA and GDFN."""

from torch import Tensor, nn
from torch.nn import functional as F

from ..routing import routed
from .convolution import channels_first, channels_last


@routed
def depthwise_conv(x: Tensor, weight: Tensor) -> Tensor:
    """Of (B, D, H, W, C) with (C, 1, 3, 3, 3), padded with zeros."""
    return channels_last(F.conv3d(channels_first(x), weight, padding=1, groups=len(weight)))


class DepthwiseConv(nn.Conv3d):
    def __init__(self, channels: int) -> None:
        super().__init__(channels, channels, 3, padding=1, groups=channels, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return depthwise_conv(x, self.weight)
