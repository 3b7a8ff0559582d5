"""nnU-Net's own objective: Dice plus cross-entropy, over the whole patch."""

from nnunetv2.training.loss.compound_losses import DC_and_BCE_loss
from torch import Tensor, nn
from torch.nn import functional as F

from ..compat.losses import get_masked_bce_weight
from ..store.settings import read_settings
from .dice import NegativeDice
from .masked_loss import one_hot
from .objective import Objective, Task

# The CUDA kernels of `nll_loss` have 32-bit indices, and access illegal memory from this many logits.
MAX_NLL_LOSS_ELEMENTS = 2**31


def _compute_cross_entropy_by_gather(log_probabilities: Tensor, labels: Tensor, counted: Tensor | None) -> Tensor:
    """`labels` and the boolean `counted` are (B, 1, ...). `gather` has 64-bit indices."""
    if counted is None:
        return -log_probabilities.gather(1, labels).mean()
    return -(log_probabilities.gather(1, labels * counted) * counted).sum() / counted.sum().clamp_min(1)


class DiceCrossEntropy(nn.Module):
    """nnU-Net's `DC_and_CE_loss`, which with an ignore label would wait for the device to count the other voxels."""

    def __init__(self, negative_dice: NegativeDice, ignore_label: int | None) -> None:
        super().__init__()
        self.negative_dice, self.ignore_label = negative_dice, ignore_label

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        log_probabilities, labels = logits.log_softmax(1), target[:, 0].long()
        counted = None if self.ignore_label is None else target != self.ignore_label
        if logits.numel() >= MAX_NLL_LOSS_ELEMENTS:
            cross_entropy = _compute_cross_entropy_by_gather(log_probabilities, labels[:, None], counted)
        elif counted is None or self.ignore_label is None:
            cross_entropy = F.nll_loss(log_probabilities, labels)
        else:
            summed = F.nll_loss(log_probabilities, labels, ignore_index=self.ignore_label, reduction="sum")
            cross_entropy = summed / counted.sum().clamp_min(1)
        return cross_entropy + self.negative_dice(log_probabilities.exp(), one_hot(target, logits.shape[1]), counted)


class Supervised(Objective):
    def loss_of_one_output(self, task: Task, negative_dice: NegativeDice) -> nn.Module:
        if not task.regions:
            return DiceCrossEntropy(negative_dice, task.ignore_label)
        dice = {name: getattr(negative_dice, name) for name in ("batch_dice", "do_bg", "smooth", "ddp", "min_recall")}
        if task.ignore_label is None:
            return DC_and_BCE_loss({}, dice, dice_class=NegativeDice)
        training = read_settings(self.configuration).training
        weight = get_masked_bce_weight(task.classes, training.average_bce_over_regions)
        return DC_and_BCE_loss({}, dice, weight_ce=weight, use_ignore_label=True, dice_class=NegativeDice)
