"""SCANeXt and 3DTU for an unmodified nnU-Net v2."""

from pkgutil import extend_path

# Python started in a checkout imports this folder, which lacks the two subpackages that setup.py maps in.
__path__ = extend_path(__path__, __name__)
