"""Faster ways to compute the layers' operators. The layers state the equations, and know nothing of these."""
