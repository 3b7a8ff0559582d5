"""How far a run has got. It needs no state of a random generator, since every draw follows from seed and step."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import torch


class Phase(Enum):
    NEW = auto()
    # `--c` was given, and no checkpoint has been loaded yet.
    TO_RESUME = auto()
    UNDER_WAY = auto()


@dataclass
class RunState:
    phase: Phase
    # The next one, counted from the start of the run.
    step: int = 0
    # Of the steps that the present epoch has taken.
    epoch_outputs: list[dict[str, Any]] = field(default_factory=list)
    # What the present epoch had taken when it was interrupted.
    epoch_seconds: float = 0
    skipped_steps: int = 0

    def record(self, epoch_seconds: float, skipped_steps: int) -> dict[str, Any]:
        """For a checkpoint."""
        losses = [float(output["loss"]) for output in self.epoch_outputs]
        return {"epoch_losses": losses, "epoch_seconds": epoch_seconds, "skipped_steps": skipped_steps}

    @staticmethod
    def restored(record: Mapping[str, Any], device: torch.device) -> "RunState":
        outputs = [{"loss": loss} for loss in torch.tensor(record.get("epoch_losses", []), device=device)]
        return RunState(Phase.UNDER_WAY, 0, outputs, record.get("epoch_seconds", 0), record.get("skipped_steps", 0))
