"""3DTU's U-Net decoder (section 3.2), and the linear one that stands in for it in the paper's ablation."""

from collections.abc import Sequence

from torch import Tensor, nn

from ..layers.block_stack import BlockStack
from ..layers.convolution import Linear, Upsample, channels_first
from ..layers.norm import ConvBlock, NormKind
from ..layers.strides import total_stride
from ..layers.upsampling_decoder import UpsamplingDecoder


class FeatureMapDecoder(UpsamplingDecoder):
    """FM blocks: two convolutions, then an upsampling that halves the channels. The last ends in the head."""

    def __init__(
        self,
        token_width: int,
        features_per_stage: Sequence[int],
        strides: Sequence[Sequence[int]],
        kernel_sizes: Sequence[Sequence[int]],
        norm: NormKind,
        recompute: bool,
        num_classes: int,
        deep_supervision: bool,
    ) -> None:
        *blocks, coarsest = (
            BlockStack([ConvBlock(width, width, kernel, norm) for _ in range(2)], recompute)
            for width, kernel in zip(features_per_stage, kernel_sizes, strict=True)
        )
        super().__init__(blocks, features_per_stage, strides, num_classes, deep_supervision)
        self.from_tokens = Linear(token_width, features_per_stage[-1])
        self.coarsest = coarsest

    def forward(self, x: Tensor, links: Sequence[Tensor]) -> Tensor | list[Tensor]:
        x = self.from_tokens(x)
        if len(links) > len(self.blocks):
            x = x + links[-1]
        return super().forward(self.coarsest(x), links)


class TokenDecoder(nn.Module):
    """Each token predicts the logits of its own block of voxels."""

    def __init__(
        self, token_width: int, strides: Sequence[Sequence[int]], num_classes: int, deep_supervision: bool
    ) -> None:
        super().__init__()
        self.deep_supervision = deep_supervision
        self.seg_layers = nn.ModuleList([Upsample(token_width, num_classes, total_stride(strides))])

    def forward(self, x: Tensor, links: Sequence[Tensor]) -> Tensor | list[Tensor]:
        logits = channels_first(self.seg_layers[0](x)).contiguous()
        return [logits] if self.deep_supervision else logits
