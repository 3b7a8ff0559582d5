"""How far a running fold has got, from the log that any trainer writes."""

import re
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import numpy as np

from ..core.errors import InputError
from ..core.files import read_json

LOG_TAIL_BYTES = 8192


def log_tail(path: Path) -> str:
    if not path.exists():
        return ""
    with path.open("rb") as log:
        log.seek(max(0, path.stat().st_size - LOG_TAIL_BYTES))
        return log.read().decode(errors="replace")


@dataclass(frozen=True)
class FoldProgress:
    place: str = ""
    dice: str = ""
    time_left: str = ""

    @staticmethod
    def read(log: Path) -> "FoldProgress":
        text = log_tail(log)
        places = re.findall(r": Epoch (\d+)|: (predicting \S+)", text)
        if not places or places[-1][1]:
            return FoldProgress(places[-1][1] if places else "")
        try:
            epoch, epochs = int(places[-1][0]), int(read_json(log.with_name("debug.json"))["num_epochs"])
        except (InputError, KeyError):
            return FoldProgress(f"epoch {places[-1][0]}")
        # NumPy writes each class's value as np.float32(0.5).
        dice = [float(d) for line in re.findall(r"Pseudo dice (.*)", text)[-1:] for d in re.findall(r"\d\.\d+", line)]
        seconds = [float(each) for each in re.findall(r"Epoch time: ([\d.]+) s", text)]
        return FoldProgress(
            f"epoch {epoch + 1} of {epochs}",
            f"pseudo Dice {np.mean(dice):.3f}" if dice else "",
            f"{timedelta(seconds=round(np.median(seconds) * (epochs - epoch)))} left" if seconds else "",
        )

    def __str__(self) -> str:
        return ", ".join(filter(None, (self.place, self.dice, self.time_left)))
