"""Layers of both networks. Every feature map is laid out (batch, depth, height, width, channels)."""
