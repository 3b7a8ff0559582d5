from collections.abc import Sequence

from torch import Tensor
from torch.nn import functional as F

from ..routing import routed
from .convolution import channels_first, channels_last


@routed
def max_pool(x: Tensor, size: Sequence[int]) -> Tensor:
    """Over non-overlapping blocks of (B, D, H, W, C), which `size` must divide."""
    return channels_last(F.max_pool3d(channels_first(x), list(size)))
