"""What a training step minimises, and the optimisers that do so."""

from .masked import Masked
from .objective import Objective
from .supervised import Supervised

__all__ = ["OBJECTIVES", "Masked", "Objective", "Supervised"]
# From the cheapest to the dearest.
OBJECTIVES: list[type[Objective]] = [Supervised, Masked]
