"""Self-attention within the three families of planes of a token grid: 3DTU's equation 2."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..routing import routed
from .convolution import Linear


@routed
def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Each is (planes, heads, tokens, channels)."""
    return F.scaled_dot_product_attention(q, k, v)


def attend_within_planes(qkv: Tensor, heads: int, normal_axis: int) -> Tensor:
    """(B, D, H, W, 3·C) to (B, D, H, W, C). Tokens attend to those with the same index on `normal_axis`."""
    planes = qkv.movedim(normal_axis, 1)
    batch, count, rows, columns, _ = planes.shape
    tokens = planes.reshape(batch * count, rows * columns, 3, heads, -1)
    q, k, v = (part.transpose(1, 2) for part in tokens.unbind(2))
    attended = attend(q, k, v)
    return attended.transpose(1, 2).reshape(batch, count, rows, columns, -1).movedim(1, normal_axis)


class PlanarAttention(nn.Module):
    """Some heads for each of the x-y, x-z and y-z planes, concatenated and projected."""

    def __init__(self, channels: int, heads_per_plane: int) -> None:
        super().__init__()
        if channels % (3 * heads_per_plane):
            raise ValueError(f"token width {channels} must be a multiple of the {3 * heads_per_plane} heads")
        self.heads_per_plane = heads_per_plane
        # Each family has a third of the channels for each of Q, K and V.
        self.qkv = nn.ModuleList(Linear(channels, channels) for _ in range(3))
        self.projection = Linear(channels, channels)

    def heads(self, x: Tensor) -> Tensor:
        families = enumerate(self.qkv, start=1)
        return torch.cat([attend_within_planes(qkv(x), self.heads_per_plane, axis) for axis, qkv in families], dim=-1)

    def forward(self, x: Tensor) -> Tensor:
        return self.projection(self.heads(x))
