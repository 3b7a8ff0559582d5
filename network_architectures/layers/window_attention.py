"""Self-attention within (shifted) 3D windows: SCANeXt's equations 2 and 3."""

from collections.abc import Sequence

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional as F

from ..routing import routed
from .convolution import Linear

AXES = (1, 2, 3)


def relative_position_index(window: Sequence[int]) -> Tensor:
    """For each pair of positions in a window, its row in the bias table. Shape: (*window, *window)."""
    positions = torch.cartesian_prod(*(torch.arange(size) for size in window))  # (tokens, 3)
    offsets = positions[:, None] - positions + torch.tensor(window) - 1  # (tokens, tokens, 3), from 0 to 2·size - 2
    along_depth, along_height, along_width = offsets.unbind(-1)
    index = (along_depth * (2 * window[1] - 1) + along_height) * (2 * window[2] - 1) + along_width
    return index.view(*window, *window)


def to_windows(x: Tensor, window: Sequence[int], shift: Sequence[int]) -> Tensor:
    """(B, D, H, W, C) to (B, windows, tokens, C). Zero padding comes first, then the cyclic shift."""
    depth, height, width = (-n % w for n, w in zip(x.shape[1:4], window, strict=True))
    if depth or height or width:
        x = F.pad(x, (0, 0, 0, width, 0, height, 0, depth))
    if any(shift):
        x = x.roll([-s for s in shift], AXES)
    return rearrange(x, "b (d i) (h j) (w k) c -> b (d h w) (i j k) c", i=window[0], j=window[1], k=window[2])


def from_windows(x: Tensor, grid: Sequence[int], window: Sequence[int], shift: Sequence[int]) -> Tensor:
    d, h, w = (-(-n // size) for n, size in zip(grid, window, strict=True))
    x = rearrange(x, "b (d h w) (i j k) c -> b (d i) (h j) (w k) c", d=d, h=h, w=w, i=window[0], j=window[1])
    if any(shift):
        x = x.roll(list(shift), AXES)
    return x[:, : grid[0], : grid[1], : grid[2]]


def separated_pairs(grid: Sequence[int], window: Sequence[int], shift: Sequence[int], device: torch.device) -> Tensor:
    """(windows, 1, tokens, tokens): true where two tokens share a window only through padding or the shift."""
    d, h, w = ((torch.arange(n, device=device) < s).to(torch.int8) for n, s in zip(grid, shift, strict=True))
    # Padding becomes region 0. Its tokens still see each other, so no row of the softmax is empty.
    regions = 1 + 4 * d[:, None, None] + 2 * h[:, None] + w
    regions = to_windows(regions[None, ..., None], window, shift)[0]
    return (regions != regions.transpose(1, 2))[:, None]


@routed
def attend_in_windows(qkv: Tensor, bias: Tensor, window: Sequence[int], shift: Sequence[int]) -> Tensor:
    """softmax(Q Kᵀ / √d + B) V in each window: (B, D, H, W, 3·C) to (B, D, H, W, C). `bias` is (heads, T, T)."""
    grid = qkv.shape[1:4]
    q, k, v = rearrange(to_windows(qkv, window, shift), "b n t (qkv h d) -> qkv b n h t d", qkv=3, h=len(bias))
    scale = q.shape[-1] ** -0.5
    scores = q * scale @ k.mT
    bias = bias.to(scores.dtype)
    if any(shift) or any(n % size for n, size in zip(grid, window, strict=True)):
        bias = torch.where(separated_pairs(grid, window, shift, qkv.device), -torch.inf, bias)
    attended = (scores + bias).softmax(-1, dtype=scores.dtype) @ v
    return from_windows(rearrange(attended, "b n h t d -> b n t (h d)"), grid, window, shift)


class WindowAttention(nn.Module):
    """Attention with a learned bias for each relative position, on a (B, D, H, W, C) grid of any size."""

    position_index: Tensor

    def __init__(self, channels: int, heads: int, window: Sequence[int], shifted: bool) -> None:
        super().__init__()
        self.heads, self.window, self.shifted = heads, tuple(window), shifted
        self.qkv = Linear(channels, 3 * channels)
        self.projection = Linear(channels, channels)
        offsets = (2 * window[0] - 1) * (2 * window[1] - 1) * (2 * window[2] - 1)
        self.bias_table = nn.Parameter(nn.init.normal_(torch.empty(heads, offsets), std=0.02))
        self.register_buffer("position_index", relative_position_index(window), persistent=False)

    def position_bias(self, window: Sequence[int]) -> Tensor:
        d, h, w = window
        index = self.position_index[:d, :h, :w, :d, :h, :w].flatten()
        return self.bias_table.index_select(1, index).view(self.heads, d * h * w, d * h * w)

    def forward(self, x: Tensor) -> Tensor:
        grid = x.shape[1:4]
        window = [min(size, n) for size, n in zip(self.window, grid, strict=True)]
        shift = [size // 2 if self.shifted and n > size else 0 for size, n in zip(window, grid, strict=True)]
        return self.projection(attend_in_windows(self.qkv(x), self.position_bias(window), window, shift))
