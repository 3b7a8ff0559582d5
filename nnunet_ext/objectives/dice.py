"""nnU-Net's soft Dice loss, with a way back for classes that the network has given up on."""

from math import log
from typing import Any

import torch
from nnunetv2.training.loss.dice import MemoryEfficientSoftDiceLoss
from torch import Tensor

from ..compat.losses import sum_across_ranks

MIN_RECALL = 0.25
# Above the smallest number of fp32, so that the logarithm and its gradient are finite.
LEAST_RECALL = 1e-20


class NegativeDice(MemoryEfficientSoftDiceLoss):
    """Adds log(`min_recall` / recall) for each class of the batch whose soft recall is below `min_recall`.

    Dice's gradient shrinks with a class's probability, and cross-entropy's with its size. So a small class that a
    neighbour has taken over stays at zero. This term's gradient does neither, and it ends once the class is found.
    """

    def __init__(self, min_recall: float = 0, **options: Any) -> None:
        super().__init__(**options)
        self.min_recall = min_recall

    def _shortfall(self, probabilities: Tensor, is_class: Tensor) -> Tensor:
        axes = [0, *range(2, probabilities.ndim)]
        sums = torch.stack([(probabilities * is_class).sum(axes), is_class.sum(axes).to(probabilities.dtype)])
        found, voxels = sum_across_ranks(sums) if self.ddp else sums
        recall = found / voxels.clamp_min(1)
        shortfall = (log(self.min_recall) - (recall + LEAST_RECALL).log()).clamp_min(0)
        return (shortfall * (voxels > 0)).mean()

    def forward(self, x: Tensor, y: Tensor, loss_mask: Tensor | None = None) -> Tensor:
        """`y` is one-hot. Without gradients, as in validation, the value is nnU-Net's."""
        negative_dice = super().forward(x, y, loss_mask)
        if not (self.min_recall and torch.is_grad_enabled()):
            return negative_dice
        scored = slice(0 if self.do_bg else 1, None)
        probabilities = self.apply_nonlin(x) if self.apply_nonlin else x
        is_class = y[:, scored] if loss_mask is None else y[:, scored] * loss_mask
        return negative_dice + self._shortfall(probabilities[:, scored], is_class)
