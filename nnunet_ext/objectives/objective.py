from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ..network_architectures.layers.precision import full_precision
from ..store.settings import Section, read_section, read_settings
from .dice import MIN_RECALL, NegativeDice

# One tensor, or one for each output of deep supervision, finest first.
Levels = Tensor | Sequence[Tensor]


@dataclass(frozen=True)
class Task:
    input_channels: int
    classes: int
    regions: bool = False
    ignore_label: int | None = None


class DeepSupervisionLoss(nn.Module):
    """Each coarser output weighs `decay` times the one before. Unlike in nnU-Net, the last one counts too."""

    def __init__(self, loss: nn.Module, decay: float) -> None:
        super().__init__()
        self.loss, self.decay = loss, decay

    def forward(self, outputs: Levels, targets: Levels, *extras: Tensor) -> Tensor:
        outputs = [outputs] if isinstance(outputs, Tensor) else outputs
        targets = [targets] if isinstance(targets, Tensor) else targets
        weights = [self.decay**level for level in range(len(outputs))]
        terms = [
            weight / sum(weights) * self.loss(full_precision(output), target, *extras)
            for weight, output, target in zip(weights, outputs, targets[: len(outputs)], strict=True)
        ]
        return torch.stack(terms).sum()


class Objective:
    """Owns its settings, its loss and the forward call of a training step.

    Validation calls the network and the loss plainly, so the loss must also take just outputs and targets.
    """

    # The key of its settings in the plans, and their type. An objective may have none.
    key: ClassVar[str] = ""
    settings_type: ClassVar[type[Section]] = Section
    # By the key of each network that it needs, the trainer that combines the two. Empty if it suits all.
    trainers: ClassVar[Mapping[str, str]] = {}

    def __init__(self, configuration: Mapping[str, Any]) -> None:
        self.configuration = configuration
        self.settings: Any = read_section(configuration, self.key, self.settings_type)

    def loss_of_one_output(self, task: Task, negative_dice: NegativeDice) -> nn.Module:
        raise NotImplementedError

    def build_loss(self, task: Task, ddp: bool = False) -> DeepSupervisionLoss:
        training = read_settings(self.configuration).training
        negative_dice = NegativeDice(
            batch_dice=self.configuration.get("batch_dice", False),
            do_bg=task.regions,
            smooth=training.dice_smoothing,
            ddp=ddp,
            # Before the data has been seen, as when a plan is costed, the term is counted in.
            min_recall=MIN_RECALL if training.min_recall == "auto" else training.min_recall,
        )
        return DeepSupervisionLoss(self.loss_of_one_output(task, negative_dice), training.deep_supervision_decay)

    def training_loss(self, network: nn.Module, loss: Callable[..., Tensor], data: Tensor, target: Levels) -> Tensor:
        return loss(network(data), target)
