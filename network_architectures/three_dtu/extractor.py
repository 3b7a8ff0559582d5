"""3DTU's convolutional feature extractor (section 3.1)."""

from collections.abc import Sequence

from torch import Tensor, nn

from ..layers.convolution import PatchEmbedding
from ..layers.norm import ConvBlock, NormKind
from ..layers.pooling import max_pool
from ..layers.strides import total_stride


class Extractor(nn.Module):
    """An image (B, D, H, W, C) to a grid of tokens, and each convolution's output as a link for the decoder.

    The first `conv_stages` stages are a max-pool and a convolution. The strides of the others are taken at
    once, by cutting the features into tokens. With `input_depth`, the paper's fully connected layer along z
    first stretches the features until a token is as deep as it is high; this ties the weights to that depth.
    """

    def __init__(
        self,
        input_channels: int,
        features_per_stage: Sequence[int],
        strides: Sequence[Sequence[int]],
        kernel_sizes: Sequence[Sequence[int]],
        conv_stages: int,
        input_depth: int | None,
        token_width: int,
        norm: NormKind,
    ) -> None:
        super().__init__()
        widths = [input_channels, *features_per_stage[:conv_stages]]
        # What follows each convolution.
        self.pools = [*map(list, strides[1:conv_stages]), [1, 1, 1]]
        self.convs = nn.ModuleList(
            ConvBlock(widths[stage], widths[stage + 1], kernel_sizes[stage], norm) for stage in range(conv_stages)
        )
        token_size = total_stride([(1, 1, 1), *strides[conv_stages:]])
        self.along_depth = None
        if input_depth is not None:
            layers = input_depth // total_stride(strides)[0]
            self.along_depth = nn.Linear(layers * token_size[0], layers * token_size[1])
            token_size[0] = token_size[1]
        self.tokenise = PatchEmbedding(widths[-1], token_width, token_size)

    def forward(self, x: Tensor) -> tuple[Tensor, list[Tensor]]:
        links = []
        for conv, pool in zip(self.convs, self.pools, strict=False):
            x = conv(x)
            links.append(x)
            if max(pool) > 1:
                x = max_pool(x, pool)
        if self.along_depth is not None:
            x = self.along_depth(x.movedim(1, -1)).movedim(-1, 1).contiguous()
        return self.tokenise(x), links
