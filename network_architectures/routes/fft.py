"""Large planar kernels at a cost that does not grow with their size."""

import torch
from torch import Tensor

from ..layers.large_kernel import correlate_planes
from ..layers.precision import full_precision
from ..routing import route_for

FAST_FACTORS = (2, 3, 5, 7)


def _has_only_fast_factors(length: int) -> bool:
    for factor in FAST_FACTORS:
        while length % factor == 0:
            length //= factor
    return length == 1


def fast_fft_length(minimum: int) -> int:
    """The first even length from `minimum` on with no prime factor above 7."""
    length = minimum + minimum % 2
    while not _has_only_fast_factors(length):
        length += 2
    return length


@route_for(correlate_planes, "cpu", "cuda")
def correlate_by_fft(x: Tensor, kernels: Tensor) -> Tensor:
    height, width = x.shape[-2:]
    top, left = kernels.shape[1] // 2, kernels.shape[2] // 2
    # Half a kernel of padding is enough: what wraps around lands in the margin that is cut off.
    size = fast_fft_length(height + top), fast_fft_length(width + left)
    response = torch.fft.rfft2(full_precision(kernels).flip(1, 2), s=size)[:, None]
    padded = torch.fft.irfft2(torch.fft.rfft2(full_precision(x), s=size) * response, s=size)
    return padded[..., top : top + height, left : left + width].to(x.dtype)
