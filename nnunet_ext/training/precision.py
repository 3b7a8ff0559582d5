"""The precision of a training step."""

from collections.abc import Mapping
from typing import Any

import torch

from ..core.device import compute_dtype, repays_bf16
from ..planning.growth import MIN_CELLS, coarsest_stride
from ..planning.networks import family_of


def training_dtype(precision: str, device: torch.device, configuration: Mapping[str, Any]) -> torch.dtype:
    """`auto` is nnU-Net's precision, or bf16 on a processor that has it in hardware."""
    if precision != "auto":
        return compute_dtype(precision, device)
    patch = configuration["patch_size"]
    # On a grid smaller than a 3×3×3 kernel, oneDNN's bf16 convolution gives wrong weight gradients.
    is_safe = family_of(configuration) and all(
        side // step >= MIN_CELLS for side, step in zip(patch, coarsest_stride(configuration), strict=True)
    )
    if is_safe and repays_bf16(device, patch):
        return torch.bfloat16
    return compute_dtype("nnunet", device)
