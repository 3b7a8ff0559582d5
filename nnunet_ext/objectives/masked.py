from collections.abc import Callable, Mapping
from typing import ClassVar

from torch import Tensor, nn

from ..network_architectures.layers.strides import total_stride
from .dice import NegativeDice
from .latent_mask import Masking, draw_latent_mask
from .masked_loss import MaskedDiceBCE
from .objective import Levels, Objective, Task


class Masked(Objective):
    """3DTU's: part of the latent grid is hidden from the transformer, and Dice + BCE scores only that part."""

    key, settings_type = "masking", Masking
    trainers: ClassVar[Mapping[str, str]] = {"3dtu": "nnUNetTrainer3DTUMasked"}

    def loss_of_one_output(self, task: Task, negative_dice: NegativeDice) -> nn.Module:
        return MaskedDiceBCE(self.settings.alpha, task.regions, task.ignore_label, negative_dice)

    def training_loss(self, network: nn.Module, loss: Callable[..., Tensor], data: Tensor, target: Levels) -> Tensor:
        strides = total_stride(self.configuration["architecture"]["arch_kwargs"]["strides"])
        grid = [size // stride for size, stride in zip(data.shape[2:], strides, strict=True)]
        mask = draw_latent_mask(self.settings, len(data), grid, data.device)
        return loss(network(data, mask.hidden), target, mask.scored)
