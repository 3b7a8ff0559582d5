"""With many classes, the tiles' last features are averaged in place of their logits, and the head comes afterwards."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..network_architectures.layers.convolution import SegmentationHead, channels_first
from .model import is_ours, is_stock_unet


class _ChannelsFirst(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return channels_first(x)


@dataclass(frozen=True)
class LateHead:
    """All folds' heads as one. It is affine, so it commutes with any weighted mean."""

    weight: Tensor
    # (folds, classes).
    biases: Tensor

    @property
    def features(self) -> int:
        return self.weight.shape[1]

    def of_fold(self, index: int) -> "LateHead":
        return LateHead(self.weight.chunk(len(self.biases), 1)[index], self.biases[index, None])

    def __call__(self, features: Tensor) -> Tensor:
        """From the folds' features, one after another and each over the number of folds, to their mean logits."""
        weight, bias = self.weight.to(features.device), self.biases.mean(0).to(features.device)
        return torch.addmm(bias[:, None], weight, features.flatten(1)).unflatten(1, features.shape[1:])


def take_heads(networks: Sequence[Any]) -> LateHead | None:
    """In place, if together they then put out fewer channels than they have classes."""
    first = networks[0]
    stand_in: nn.Module
    if is_stock_unet(first):
        index, stand_in = -1, nn.Identity()
    elif is_ours(first) and isinstance(first.decoder.seg_layers[0], SegmentationHead):
        index, stand_in = 0, _ChannelsFirst()
    else:
        return None
    heads = [network.decoder.seg_layers[index] for network in networks]
    weight = torch.cat([head.weight.flatten(1) for head in heads], 1)
    if weight.shape[1] >= len(weight):
        return None
    for network in networks:
        network.decoder.seg_layers[index] = stand_in
    return LateHead(weight.detach(), torch.stack([head.bias for head in heads]).detach())
