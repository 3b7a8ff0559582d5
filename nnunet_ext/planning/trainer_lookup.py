"""Trainers by the name that `-tr` gives."""

import io
from contextlib import redirect_stdout
from typing import Any

from ..core.errors import InputError

STOCK_TRAINER = "nnUNetTrainer"
# These build exactly what their saved plans name, so the class lookup can be skipped. Deriving the names from the
# networks' families would import the losses, and with them torch's compiler, which adds seconds to every prediction.
PLAIN_TRAINERS = frozenset(
    {STOCK_TRAINER, "nnUNetTrainerExt", "nnUNetTrainerSCANeXt", "nnUNetTrainer3DTU", "nnUNetTrainer3DTUMasked"}
)


def find_trainer(name: str) -> Any:
    """Takes seconds, since nnU-Net imports one trainer after another."""
    from nnunetv2.utilities.find_objects import recursive_find_trainer_class_by_name

    try:
        with redirect_stdout(io.StringIO()):
            return recursive_find_trainer_class_by_name(name)
    except RuntimeError as error:
        usual = ", ".join(sorted(PLAIN_TRAINERS))
        raise InputError(f"The trainer {name} is not installed. Those that are include {usual}.") from error
