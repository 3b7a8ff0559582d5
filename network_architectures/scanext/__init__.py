from .network import SCANeXt

__all__ = ["SCANeXt"]
