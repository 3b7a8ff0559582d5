"""The decoder frame of both networks, with the names that nnU-Net looks for."""

from collections.abc import Sequence

from torch import Tensor, nn

from .convolution import SegmentationHead, Upsample


class UpsamplingDecoder(nn.Module):
    """From the coarsest stage up: upsample, add the encoder's link if there is one, and apply the stage's block.

    All sequences run from finest to coarsest. Every head always exists, so that a checkpoint loads with or
    without deep supervision. nnU-Net's `-pretrained_weights` skips the heads by the name `seg_layers`.
    """

    def __init__(
        self,
        blocks: Sequence[nn.Module],
        features_per_stage: Sequence[int],
        strides: Sequence[Sequence[int]],
        num_classes: int,
        deep_supervision: bool,
    ) -> None:
        super().__init__()
        self.deep_supervision = deep_supervision
        self.blocks = nn.ModuleList(blocks)
        self.upsample = nn.ModuleList(map(Upsample, features_per_stage[1:], features_per_stage, strides[1:]))
        self.seg_layers = nn.ModuleList(SegmentationHead(width, num_classes) for width in features_per_stage[:-1])

    def coarse_stages(self, x: Tensor, links: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """All stages but the finest, with their links. Returns the features, and the logits of deep supervision."""
        logits: list[Tensor] = []
        for stage in reversed(range(1, len(self.blocks))):
            x = self.upsample[stage](x)
            x = self.blocks[stage](x + links[stage - 1] if stage <= len(links) else x)
            if self.deep_supervision:
                logits.insert(0, self.seg_layers[stage](x))
        return x, logits

    def finest_stage(self, x: Tensor, link: Tensor | None) -> Tensor:
        x = self.upsample[0](x)
        return self.seg_layers[0](self.blocks[0](x if link is None else x + link))

    def forward(self, x: Tensor, links: Sequence[Tensor]) -> Tensor | list[Tensor]:
        x, coarser = self.coarse_stages(x, links[1:])
        finest = self.finest_stage(x, links[0] if links else None)
        return [finest, *coarser] if self.deep_supervision else finest
