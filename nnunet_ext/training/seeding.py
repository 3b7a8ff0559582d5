"""Every random number of a run follows from the seed and from where in the run it is needed."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
import torch

from ..core.device import seed_generators


class Purpose(IntEnum):
    WEIGHTS = 0
    TRAINING = 1
    VALIDATION = 2
    STEP = 3


@dataclass(frozen=True)
class Seeds:
    seed: int
    fold: int | str
    rank: int = 0

    def generator(self, purpose: Purpose, step: int = 0, sample: int = 0) -> np.random.Generator:
        fold = 0 if self.fold == "all" else int(self.fold) + 1
        return np.random.default_rng(
            np.random.SeedSequence(self.seed, spawn_key=(fold, self.rank, purpose, step, sample))
        )

    def _torch_seed(self, purpose: Purpose, step: int = 0) -> int:
        return int(self.generator(purpose, step).integers(2**63))

    def seed_weights(self) -> None:
        torch.manual_seed(self._torch_seed(Purpose.WEIGHTS))

    def seed_step(self, step: int, device: torch.device) -> None:
        """A graph's replay draws from the generator as it is then, so this serves graphs too."""
        seed_generators(self._torch_seed(Purpose.STEP, step), device)


@contextmanager
def global_generators_from(rng: np.random.Generator) -> Iterator[None]:
    """Seeds NumPy's and torch's global CPU generators, which nnU-Net's helpers draw from, and restores them."""
    numpy_state, torch_state = np.random.get_state(), torch.get_rng_state()
    np.random.seed(rng.integers(2**32))
    torch.default_generator.manual_seed(int(rng.integers(2**63)))
    try:
        yield
    finally:
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)
