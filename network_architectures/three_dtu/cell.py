"""3DTU's bi-directional transformer cell (section 3.1)."""

import torch
from torch import Tensor, nn

from ..layers.dropout import Dropout
from ..layers.feed_forward import FeedForward
from ..layers.norm import LayerNorm, NormKind, VolumeNorm
from ..layers.planar_attention import PlanarAttention


def token_norm(kind: NormKind, channels: int) -> nn.Module:
    return VolumeNorm(kind, channels) if kind == "batch" else LayerNorm(channels)


def sinusoidal_positions(tokens: Tensor) -> Tensor:
    """(D, H, W, C) codes for (B, D, H, W, C) tokens: a third of the channels for each axis."""
    channel = torch.arange(tokens.shape[-1] // 3, device=tokens.device)
    frequency = 10_000.0 ** (-(channel - channel % 2) / len(channel))
    positions = torch.meshgrid([torch.arange(n, device=tokens.device) for n in tokens.shape[1:4]], indexing="ij")
    return torch.cat([(p[..., None] * frequency + channel % 2 * torch.pi / 2).sin() for p in positions], dim=-1)


class Cell(nn.Module):
    """Equation 1 on (B, D, H, W, C): X' = X + Att(Norm(X)), then X' + FF(Norm(X'))."""

    def __init__(
        self, channels: int, norm: NormKind, dropout: float, heads_per_plane: int, feed_forward_ratio: int
    ) -> None:
        super().__init__()
        self.attention_norm = token_norm(norm, channels)
        self.attention = PlanarAttention(channels, heads_per_plane)
        self.feed_forward_norm = token_norm(norm, channels)
        self.feed_forward = FeedForward(channels, feed_forward_ratio)
        self.dropout = Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.dropout(self.attention(self.attention_norm(x)))
        return x + self.dropout(self.feed_forward(self.feed_forward_norm(x)))
