"""Which of 3DTU's tokens a training step hides from the transformer, and which it scores."""

from collections.abc import Sequence
from math import prod
from typing import Literal, NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from ..store.settings import Section, Shape


class Masking(Section):
    """What `nnUNetTrainer3DTUMasked` hides and scores."""

    alpha: float = Field(default=0.2, ge=0, le=1, description="a number from 0 to 1")
    mask_fraction: float = Field(default=0.75, gt=0, le=1, description="a number above 0, up to 1")
    mask_size: Shape = Field(default=(1, 1, 1), description="three sizes in tokens from 1 to 1024, such as 2,2,2")
    visible_share: float = Field(default=0.6, ge=0, le=1, description="a number from 0 to 1")
    visible_unit: Literal["block", "token"] = Field(default="block", description="block or token")


class LatentMask(NamedTuple):
    """Both are boolean (B, *token grid). Every hidden token is scored."""

    scored: Tensor
    hidden: Tensor


def enlarge(mask: Tensor, factors: Sequence[int], size: Sequence[int]) -> Tensor:
    """Repeats each cell of (B, D, H, W) `factors` times, and cuts the result to `size`."""
    for axis, (factor, n) in enumerate(zip(factors, size, strict=True), start=1):
        mask = mask.repeat_interleave(min(factor, n), dim=axis).narrow(axis, 0, n)
    return mask


def draw_latent_mask(masking: Masking, batch_size: int, grid: Sequence[int], device: torch.device) -> LatentMask:
    """Scores `mask_fraction` of the blocks, at least one, and hides all but `visible_share` of what it scores."""
    blocks = [-(-n // size) for n, size in zip(grid, masking.mask_size, strict=True)]
    order = torch.rand(batch_size, prod(blocks), device=device).argsort(1).view(batch_size, *blocks)
    scored = enlarge(order < max(1, round(masking.mask_fraction * prod(blocks))), masking.mask_size, grid)
    if masking.visible_unit == "block":
        chance = enlarge(torch.rand(batch_size, *blocks, device=device), masking.mask_size, grid)
    else:
        chance = torch.rand(batch_size, *grid, device=device)
    return LatentMask(scored, scored & (chance >= masking.visible_share))
