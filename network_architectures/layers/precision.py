import torch
from torch import Tensor


def full_precision(x: Tensor) -> Tensor:
    """Half precision widened to fp32. Wider types stay as they are."""
    return x.to(torch.promote_types(x.dtype, torch.float32))
