"""3DTU, the 3D bi-directional transformer U-Net (Fu et al., Frontiers in Big Data 2023)."""

from collections.abc import Sequence

from torch import Tensor, nn

from ..layers.block_stack import BlockStack
from ..layers.convolution import copy_channels_last
from ..layers.norm import NormKind
from ..layers.precision import full_precision
from ..layers.strides import require_multiple, total_stride
from .cell import Cell, sinusoidal_positions, token_norm
from .decoders import FeatureMapDecoder, TokenDecoder
from .extractor import Extractor


class ThreeDTU(nn.Module):
    """3DTU: a convolutional extractor, transformer cells that attend within planes, and a U-Net's decoder.

    It maps (B, input_channels, D, H, W) to logits (B, num_classes, D, H, W). The strides must divide D, H and W.

    Args:
        input_channels: Of the image.
        num_classes: Including the background.
        features_per_stage: The channels of each stage, from full resolution to the token grid.
        strides: From each stage's predecessor to it. The first is (1, 1, 1).
        kernel_sizes: Of each stage's convolutions. By default 3×3×3.
        token_width: A multiple of three times `heads_per_plane`.
        cells: The number of transformer cells. 0 is one of the paper's ablations.
        conv_stages: How many stages have a convolution; by default all. 0 is one of the paper's ablations.
        input_depth: D, for the paper's fully connected layer along z. It ties the weights to that depth.
        norm: "instance", or "batch" as in the paper.
        dropout: After attention and after the feed-forward layer.
        positional_encoding: Whether to add sinusoidal codes to the tokens.
        unet_decoder: False has each token predict its own voxels, as in the paper's ablation.
        activation_checkpointing: Whether to run blocks again in the backward pass, to save memory.
        deep_supervision: Whether to return a list of logits, from finest to coarsest.
        heads_per_plane: For each of the three families of planes.
        feed_forward_ratio: The hidden width over `token_width`.

    Example:
        >>> ThreeDTU(input_channels=1, num_classes=3)(torch.randn(1, 1, 32, 32, 32)).shape
        torch.Size([1, 3, 32, 32, 32])
    """

    def __init__(
        self,
        input_channels: int,
        num_classes: int,
        features_per_stage: Sequence[int] = (16, 32, 64, 128),
        strides: Sequence[Sequence[int]] = ((1, 1, 1), (2, 2, 2), (2, 2, 2), (2, 2, 2)),
        kernel_sizes: Sequence[Sequence[int]] | None = None,
        token_width: int = 480,
        cells: int = 6,
        conv_stages: int | None = None,
        input_depth: int | None = None,
        norm: NormKind = "instance",
        dropout: float = 0.1,
        positional_encoding: bool = False,
        unet_decoder: bool = True,
        activation_checkpointing: bool = False,
        deep_supervision: bool = False,
        heads_per_plane: int = 5,
        feed_forward_ratio: int = 4,
    ) -> None:
        super().__init__()
        kernel_sizes = kernel_sizes or [(3, 3, 3)] * len(strides)
        conv_stages = len(strides) if conv_stages is None else conv_stages
        self.total_stride = total_stride(strides)
        self.positional_encoding = positional_encoding
        self.extractor = Extractor(
            input_channels, features_per_stage, strides, kernel_sizes, conv_stages, input_depth, token_width, norm
        )
        self.cells = BlockStack(
            [Cell(token_width, norm, dropout, heads_per_plane, feed_forward_ratio) for _ in range(cells)],
            activation_checkpointing,
        )
        self.norm = token_norm(norm, token_width)
        self.decoder = (
            FeatureMapDecoder(
                token_width,
                features_per_stage,
                strides,
                kernel_sizes,
                norm,
                activation_checkpointing,
                num_classes,
                deep_supervision,
            )
            if unet_decoder
            else TokenDecoder(token_width, strides, num_classes, deep_supervision)
        )

    def regions(self) -> list[nn.Module]:
        """The modules to compile one by one. The cells then share their code."""
        return [self.extractor, *self.cells, self.decoder]

    def forward(self, image: Tensor, hidden: Tensor | None = None) -> Tensor | list[Tensor]:
        """`hidden`, boolean (B, *token grid), names the tokens to set to zero before the first cell."""
        require_multiple(image.shape[2:], self.total_stride)
        tokens, links = self.extractor(copy_channels_last(image))
        # The sum over the cells stays in fp32, out of reach of fp16's range.
        tokens = full_precision(tokens)
        if hidden is not None:
            tokens = tokens.masked_fill(hidden[..., None], 0)
        if self.positional_encoding:
            tokens = tokens + sinusoidal_positions(tokens)
        return self.decoder(self.norm(self.cells(tokens)), links)
