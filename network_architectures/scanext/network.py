"""SCANeXt (Liu et al., Heliyon 2024)."""

from collections.abc import Sequence

from torch import Tensor, nn

from ..layers.block_stack import BlockStack
from ..layers.convolution import PatchEmbedding, copy_channels_last
from ..layers.norm import ConvBlock, LayerNorm, NormKind
from ..layers.strides import require_multiple, total_stride
from ..layers.upsampling_decoder import UpsamplingDecoder
from .blocks import DepthwiseModule, DualAttention, Proportions


class FullResolution(nn.Module):
    """The stem and the decoder's finest stage. Compiled as one, they never store the stem's large output."""

    def forward(self, stem: ConvBlock, decoder: UpsamplingDecoder, image: Tensor, x: Tensor) -> Tensor:
        return decoder.finest_stage(x, stem(image))


class SCANeXt(nn.Module):
    """SCANeXt: a U of blocks with window and channel attention, each followed by large depthwise kernels.

    It maps (B, input_channels, D, H, W) to logits (B, num_classes, D, H, W). The strides must divide D, H and W.

    Args:
        input_channels: Of the image.
        num_classes: Including the background.
        features_per_stage: The channels of the full-resolution stem, and then of each stage.
        strides: (1, 1, 1) for the stem, then the patch embedding's, then those between the stages.
        depths: The number of DADC blocks in each stage of the encoder.
        kernel_size: Of the two full-resolution convolutions.
        window: Of window attention, in tokens.
        large_kernels: The depthwise module's sizes. Each gets an equal share of the channels.
        norm: "instance", or "batch" as in the paper.
        dropout: On each of the two attention branches.
        dual_attention: False is one of the paper's ablations.
        depthwise_module: False is the other.
        activation_checkpointing: Whether to run blocks again in the backward pass, to save memory.
        deep_supervision: Whether to return a list of logits, from finest to coarsest.
        window_head_size: The fewest channels of a head in window attention.
        channel_head_size: The same in channel attention.
        mlp_ratio: The hidden width of the Swin blocks' MLP, over the block's own.
        gdfn_ratio: The same for the gated depthwise feed-forward network.
        gcfn_ratio: The same for the gated pointwise one.
        bottleneck_ratio: The same for the depthwise module's bottleneck.

    Example:
        >>> SCANeXt(input_channels=1, num_classes=3)(torch.randn(1, 1, 32, 64, 64)).shape
        torch.Size([1, 3, 32, 64, 64])
    """

    def __init__(
        self,
        input_channels: int,
        num_classes: int,
        features_per_stage: Sequence[int] = (16, 32, 64, 128, 256),
        strides: Sequence[Sequence[int]] = ((1, 1, 1), (2, 4, 4), (2, 2, 2), (2, 2, 2), (2, 2, 2)),
        depths: Sequence[int] = (1, 1, 2, 4),
        kernel_size: Sequence[int] = (3, 3, 3),
        window: Sequence[int] = (4, 4, 4),
        large_kernels: Sequence[int] = (3, 11, 21),
        norm: NormKind = "instance",
        dropout: float = 0.1,
        dual_attention: bool = True,
        depthwise_module: bool = True,
        activation_checkpointing: bool = False,
        deep_supervision: bool = False,
        window_head_size: int = 16,
        channel_head_size: int = 32,
        mlp_ratio: int = 4,
        gdfn_ratio: int = 2,
        gcfn_ratio: int = 1,
        bottleneck_ratio: int = 4,
    ) -> None:
        super().__init__()
        proportions = Proportions(window_head_size, channel_head_size, mlp_ratio, gdfn_ratio, gcfn_ratio)

        def dadc_blocks(channels: int, count: int) -> BlockStack:
            modules: list[nn.Module] = []
            for _ in range(count):
                if dual_attention:
                    modules.append(DualAttention(channels, window, dropout, proportions))
                if depthwise_module:
                    modules.append(DepthwiseModule(channels, large_kernels, norm, bottleneck_ratio))
            return BlockStack(modules, activation_checkpointing, block_length=max(1, dual_attention + depthwise_module))

        stem_width, *widths = features_per_stage
        self.total_stride = total_stride(strides)
        self.stem = ConvBlock(input_channels, stem_width, kernel_size, norm)
        self.stages = nn.ModuleList(
            nn.Sequential(PatchEmbedding(before, width, stride), LayerNorm(width), dadc_blocks(width, depth))
            for before, width, stride, depth in zip(
                [input_channels, *widths[:-1]], widths, strides[1:], depths, strict=True
            )
        )
        blocks = [ConvBlock(stem_width, stem_width, kernel_size, norm), *(dadc_blocks(w, 1) for w in widths[:-1])]
        self.decoder = UpsamplingDecoder(blocks, features_per_stage, strides, num_classes, deep_supervision)
        self.full_resolution = FullResolution()

    def regions(self) -> list[nn.Module]:
        """The modules to compile one by one. Those of one kind and size then share their code."""
        stacks = (module for module in self.modules() if isinstance(module, BlockStack))
        return [*(stack.run_block for stack in stacks), self.full_resolution]

    def forward(self, image: Tensor) -> Tensor | list[Tensor]:
        require_multiple(image.shape[2:], self.total_stride)
        x = image = copy_channels_last(image)
        links = []
        for stage in self.stages:
            x = stage(x)
            links.append(x)
        x, coarser = self.decoder.coarse_stages(links.pop(), links)
        finest = self.full_resolution(self.stem, self.decoder, image, x)
        return [finest, *coarser] if self.decoder.deep_supervision else finest
