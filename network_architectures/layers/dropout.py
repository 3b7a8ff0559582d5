from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn


class Dropout(nn.Dropout):
    """Its share is `p` times a tensor, so that compiled code can be run without dropout and stay the same code."""

    strength: Tensor

    def __init__(self, p: float) -> None:
        super().__init__(p)
        self.register_buffer("strength", torch.ones(()), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and self.p):
            return x
        share = self.p * self.strength
        is_kept = torch.rand(x.shape, device=x.device) >= share
        return x * is_kept / (1 - share)


@contextmanager
def without_dropout(network: nn.Module) -> Iterator[None]:
    layers = [layer for layer in network.modules() if isinstance(layer, Dropout)]
    try:
        for layer in layers:
            layer.strength.zero_()
        yield
    finally:
        for layer in layers:
            layer.strength.fill_(1)
