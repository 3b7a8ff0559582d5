"""3DTU's equation 3: α · Dice + (1 - α) · BCE, over the voxels under the scored tokens and nowhere else."""

import torch
import torch.distributed as dist
from nnunetv2.training.loss.dice import MemoryEfficientSoftDiceLoss
from torch import Tensor, nn
from torch.nn import functional as F

from ..network_architectures.layers.precision import full_precision
from .latent_mask import enlarge


def one_hot(labels: Tensor, classes: int) -> Tensor:
    """(B, 1, ...) to boolean (B, classes, ...). The compiler fuses a comparison with what follows, but no scatter."""
    return labels == torch.arange(classes, device=labels.device).view(-1, *[1] * (labels.ndim - 2))


def softmax_bce(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Softmax probabilities (B, K, ...) and their binary cross-entropy summed over the classes (B, 1, ...).

    Only the likeliest class can be near 1, where log(1 - p) loses its digits. For that class it is taken as
    the log-sum-exp of the others, which is exact at any logit.
    """
    classes, log_probabilities = logits.shape[1], logits.log_softmax(1)
    probabilities = log_probabilities.exp()
    is_top = one_hot(logits.detach().max(1, keepdim=True).indices, classes)
    others = log_probabilities.masked_fill(is_top, -torch.inf)
    # Written out, since the gradient of torch's logsumexp loses digits far from zero.
    second = others.detach().amax(1, keepdim=True)
    log_others = second + (others - second).exp().sum(1, keepdim=True).log()
    log_complements = torch.where(is_top, log_others, torch.log1p(-probabilities.masked_fill(is_top, 0)))
    log_likelihoods = torch.where(one_hot(labels, classes), log_probabilities, log_complements)
    return probabilities, -log_likelihoods.sum(1, keepdim=True)


class MaskedDiceBCE(nn.Module):
    """Targets are nnU-Net's: labels (B, 1, ...), or regions (B, K, ...) with the ignored voxels as a last channel."""

    def __init__(
        self, alpha: float, regions: bool, ignore_label: int | None, negative_dice: MemoryEfficientSoftDiceLoss
    ) -> None:
        super().__init__()
        self.alpha, self.regions, self.ignore_label, self.ddp = alpha, regions, ignore_label, negative_dice.ddp
        self.negative_dice = negative_dice

    def forward(self, logits: Tensor, target: Tensor, scored: Tensor | None = None) -> Tensor:
        """`scored` is boolean (B, *grid), on any grid that divides the logits'. Without it, every voxel counts."""
        logits, size = full_precision(logits), logits.shape[2:]
        counted = torch.ones_like(target[:, :1], dtype=torch.bool)
        if scored is not None:
            counted = enlarge(scored, [n // m for n, m in zip(size, scored.shape[1:], strict=True)], size)[:, None]
        if self.regions:
            if self.ignore_label is not None:
                counted, target = counted & ~target[:, -1:].bool(), target[:, :-1]
            probabilities = logits.sigmoid()
            bce = F.binary_cross_entropy_with_logits(logits, target.to(logits.dtype), reduction="none").sum(1, True)
        else:
            if self.ignore_label is not None:
                counted = counted & (target != self.ignore_label)
            target = torch.where(counted, target, 0).long()
            probabilities, bce = softmax_bce(logits, target)
            target = one_hot(target, logits.shape[1])
        weight = counted.to(logits.dtype)
        voxels = weight.sum()
        if self.ddp:
            # DDP averages the ranks' gradients, so each rank divides by the mean count.
            dist.all_reduce(voxels)
            voxels = voxels.clamp_min(1) / dist.get_world_size()
        else:
            voxels = voxels.clamp_min(1)
        dice = 1 + self.negative_dice(probabilities, target, loss_mask=weight)
        return self.alpha * dice + (1 - self.alpha) * (bce * weight).sum() / (voxels * logits.shape[1])
