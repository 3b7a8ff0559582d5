from .network import ThreeDTU

__all__ = ["ThreeDTU"]
