import torch
from torch import Tensor, nn


class OverlapCounts(nn.Module):
    """True positives, false positives and false negatives per foreground label or region, under nnU-Net's names."""

    def __init__(self, regions: bool, ignore_label: int | None) -> None:
        super().__init__()
        self.regions, self.ignore_label = regions, ignore_label

    def forward(self, logits: Tensor, target: Tensor) -> dict[str, Tensor]:
        if self.regions:
            predicted, actual = logits > 0, target[:, : logits.shape[1]].bool()
        else:
            foreground = torch.arange(1, logits.shape[1], device=logits.device).view(-1, *[1] * (logits.ndim - 2))
            predicted, actual = logits.max(1, keepdim=True).indices == foreground, target == foreground
        if self.ignore_label is not None:
            ignored = target[:, -1:].bool() if self.regions else target == self.ignore_label
            predicted, actual = predicted & ~ignored, actual & ~ignored
        axes = [0, *range(2, logits.ndim)]
        both = (predicted & actual).sum(axes)
        return {"tp_hard": both, "fp_hard": predicted.sum(axes) - both, "fn_hard": actual.sum(axes) - both}
