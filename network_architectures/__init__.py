"""The networks, as plain torch modules that know nothing of nnU-Net."""

from .routes import compiled, cpu, cuda, fft  # noqa: F401  Importing them registers their routes.
from .scanext import SCANeXt
from .three_dtu import ThreeDTU

__all__ = ["SCANeXt", "ThreeDTU"]
