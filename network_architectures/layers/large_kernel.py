"""Depthwise convolutions with large, flat kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..routing import routed


@routed
def correlate_planes(x: Tensor, kernels: Tensor) -> Tensor:
    """Zero-padded correlation over the last two axes of (B, C, S, H, W) with odd (C, kh, kw) kernels."""
    padding = 0, kernels.shape[1] // 2, kernels.shape[2] // 2
    return F.conv3d(x, kernels[:, None, None], padding=padding, groups=len(kernels))


class PlanarKernels(nn.Module):
    """One k×k depthwise kernel size per group of channels, over the last two axes of (B, C, S, H, W)."""

    def __init__(self, channels: int, kernel_sizes: Sequence[int]) -> None:
        super().__init__()
        share, extra = divmod(channels, len(kernel_sizes))
        self.kernels = nn.ParameterList(
            nn.init.uniform_(torch.empty(share + (group < extra), k, k), -1 / k, 1 / k)
            for group, k in enumerate(kernel_sizes)
        )
        self.reach = max(kernel_sizes) // 2

    def forward(self, x: Tensor) -> Tensor:
        # A tap further out than the grid is long only ever meets padding, so cropping it is exact.
        top, left = (min(self.reach, n - 1) for n in x.shape[-2:])
        kernels = torch.cat(
            [F.pad(k, [left - k.shape[2] // 2] * 2 + [top - k.shape[1] // 2] * 2) for k in self.kernels]
        )
        return correlate_planes(x, kernels)
