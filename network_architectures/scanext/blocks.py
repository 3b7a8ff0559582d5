"""SCANeXt's DADC block: dual attention (section 3.2), then the depthwise convolution module (section 3.3)."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor, nn
from torch.nn import functional as F

from ..layers.channel_attention import MDTA, GatedFeedForward
from ..layers.convolution import Conv, channels_first, channels_last
from ..layers.dropout import Dropout
from ..layers.feed_forward import FeedForward
from ..layers.large_kernel import PlanarKernels
from ..layers.norm import LayerNorm, NormKind, channel_norm
from ..layers.window_attention import WindowAttention


@dataclass(frozen=True)
class Proportions:
    """The channels of an attention head, and each hidden width over the block's own."""

    window_head_size: int
    channel_head_size: int
    mlp_ratio: int
    gdfn_ratio: int
    gcfn_ratio: int


def head_count(channels: int, head_size: int) -> int:
    """The most heads of at least `head_size` channels that divide the channels evenly."""
    return max(heads for heads in range(1, max(1, channels // head_size) + 1) if channels % heads == 0)


class SwinBlock(nn.Module):
    """One half of equation 1: ẑ = z + (S)W-MSA(LN(z)), then ẑ + MLP(LN(ẑ))."""

    def __init__(self, channels: int, window: Sequence[int], shifted: bool, sizes: Proportions) -> None:
        super().__init__()
        self.attention_norm = LayerNorm(channels)
        self.attention = WindowAttention(channels, head_count(channels, sizes.window_head_size), window, shifted)
        self.mlp_norm = LayerNorm(channels)
        self.mlp = FeedForward(channels, sizes.mlp_ratio)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x))
        return x + self.mlp(self.mlp_norm(x))


class DualAttention(nn.Module):
    """Equation 6: LN(dropout(spatial attention) + dropout(channel attention))."""

    def __init__(self, channels: int, window: Sequence[int], dropout: float, sizes: Proportions) -> None:
        super().__init__()
        self.spatial = nn.Sequential(*(SwinBlock(channels, window, shifted, sizes) for shifted in (False, True)))
        self.channel = nn.Sequential(
            MDTA(channels, head_count(channels, sizes.channel_head_size)),
            GatedFeedForward(channels, sizes.gdfn_ratio, depthwise=True),
            GatedFeedForward(channels, sizes.gcfn_ratio, depthwise=False),
        )
        self.dropout = Dropout(dropout)
        self.norm = LayerNorm(channels)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.dropout(self.spatial(x)) + self.dropout(self.channel(x)))


class DepthwiseModule(nn.Module):
    """x + bottleneck(branches(conv(x))). A branch is a 1×k×k, then a k×k×1 kernel, each with norm and ReLU."""

    def __init__(self, channels: int, kernel_sizes: Sequence[int], norm: NormKind, bottleneck_ratio: int) -> None:
        super().__init__()
        self.conv = Conv(channels, channels)
        self.in_plane, self.in_plane_norm = PlanarKernels(channels, kernel_sizes), channel_norm(norm, channels)
        self.across, self.across_norm = PlanarKernels(channels, kernel_sizes), channel_norm(norm, channels)
        self.bottleneck = FeedForward(channels, bottleneck_ratio)

    def forward(self, x: Tensor) -> Tensor:
        y = channels_first(self.conv(x))
        y = F.relu(self.in_plane_norm(self.in_plane(y)))
        # The k×k×1 kernels span depth and height, so those become the last two axes.
        y = F.relu(self.across_norm(self.across(y.movedim(4, 2)))).movedim(2, 4)
        return x + self.bottleneck(channels_last(y).contiguous())
