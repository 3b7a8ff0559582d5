"""One training or validation step. With our optimisers, nothing here waits for a CUDA device."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..core.compilation import Compilation
from ..core.device import autocast
from ..objectives import Objective
from .half_weights import half_weights
from .overlap_counts import OverlapCounts
from .update import update_weights


def on_device(batch: dict[str, Any], device: torch.device) -> tuple[Tensor, Any]:
    """A batch's images and targets. Our loader has them there already; a script's own may not."""
    data, target = batch["data"].to(device, non_blocking=True), batch["target"]
    if isinstance(target, Tensor):
        return data, target.to(device, non_blocking=True)
    return data, [level.to(device, non_blocking=True) for level in target]


@dataclass(frozen=True)
class Step:
    """All that a step works with. Two are equal if they hold the same objects."""

    network: nn.Module
    objective: Objective
    loss: nn.Module
    counts: OverlapCounts
    optimizer: torch.optim.Optimizer
    scaler: torch.amp.GradScaler | None
    compilation: Compilation
    dtype: torch.dtype
    max_gradient_norm: float
    # Only for networks that are known to use their layers' weights as autocast would.
    casts_weights: bool

    def _cast_weights(self) -> AbstractContextManager:
        return half_weights(self.network, self.dtype) if self.casts_weights else nullcontext()

    def find_gradients(self, data: Tensor, target: Tensor | list[Tensor], compiled: bool = True) -> Tensor:
        """Returns the loss."""

        def forward_and_backward() -> Tensor:
            self.optimizer.zero_grad()
            with self._cast_weights():
                with autocast(data.device, self.dtype):
                    loss = self.objective.training_loss(self.network, self.loss, data, target)
                (self.scaler.scale(loss) if self.scaler else loss).backward()
            return loss.detach()

        return self.compilation.run(forward_and_backward, compiled)

    def train(self, data: Tensor, target: Tensor | list[Tensor]) -> dict[str, Tensor]:
        loss = self.find_gradients(data, target)
        return {"loss": loss, "was_taken": update_weights(self.optimizer, self.scaler, self.max_gradient_norm)}

    def validate(self, data: Tensor, target: Tensor | list[Tensor]) -> dict[str, Tensor]:
        def score() -> dict[str, Tensor]:
            with self._cast_weights(), autocast(data.device, self.dtype):
                output = self.network(data)
                loss = self.loss(output, target)
            logits, labels = (levels if isinstance(levels, Tensor) else levels[0] for levels in (output, target))
            return {"loss": loss.detach(), **self.counts(logits, labels)}

        return self.compilation.run(score)


def to_host(step_outputs: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """An epoch's outputs as nnU-Net's hooks take them, in one transfer per key. A subclass's may be NumPy's already."""
    columns = {}
    # An epoch that was resumed has only the losses of its earlier steps.
    for key in step_outputs[0]:
        column = [output[key] for output in step_outputs]
        if all(isinstance(value, Tensor) for value in column):
            column = list(torch.stack(column).detach().cpu().numpy())
        columns[key] = [value.detach().cpu().numpy() if isinstance(value, Tensor) else value for value in column]
    return [{key: column[row] for key, column in columns.items()} for row in range(len(step_outputs))]
