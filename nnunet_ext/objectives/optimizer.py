"""The optimisers."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..store.settings import Training
from .muon import ORTHOGONALISED, Muon

STATES_PER_WEIGHT = {"muon": 2, "adamw": 2, "adam": 2, "sgd": 1}
# A parameter group's share of the learning rate.
RATE_SHARE = "rate_share"
DENSE_LAYERS = (nn.Linear, nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.ConvTranspose3d)
MIN_CHANNELS = 8


def _rate_share(layer: nn.Module, full_rate_width: int) -> float:
    """Adam moves all weights of a layer equally far, so its output moves further the more inputs it sums."""
    width = getattr(layer, "in_features", 0) or getattr(layer, "in_channels", 1) // getattr(layer, "groups", 1)
    return min(1.0, full_rate_width / width)


def _prepare_sgd(optimizer: Optimizer) -> None:
    """Also after loading a checkpoint, which brings along whether its own device's optimiser was fused."""
    for group in optimizer.param_groups:
        group["fused"] = optimizer.defaults["fused"]
        for weight in group["params"]:
            # Fused SGD would leave the momentum uninitialised if its first step were skipped.
            if optimizer.state[weight].get("momentum_buffer") is None:
                optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight)


def _sgd(weights: list[nn.Parameter], settings: Training) -> Optimizer:
    optimizer = torch.optim.SGD(
        weights,
        float(settings.lr),
        settings.momentum,
        weight_decay=settings.weight_decay,
        nesterov=True,
        fused=weights[0].is_cuda,
    )
    _prepare_sgd(optimizer)
    optimizer.register_load_state_dict_post_hook(_prepare_sgd)
    return optimizer


def _is_hidden(name: str, weight: nn.Parameter, layer: nn.Module) -> bool:
    """Whether it is a dense map from many channels to many, which leaves out heads, stems and depthwise kernels."""
    return isinstance(layer, DENSE_LAYERS) and ".seg_layers." not in name and min(weight.shape[:2]) >= MIN_CHANNELS


def _groups(network: nn.Module, settings: Training) -> list[dict[str, Any]]:
    layers = {weight: layer for layer in network.modules() for weight in layer.parameters(recurse=False)}
    members = defaultdict(list)
    for name, weight in network.named_parameters():
        if weight.ndim < 2:
            # Biases and the scales of norms are neither slowed nor decayed.
            members[1.0, 0.0, False].append(weight)
        elif settings.optimizer == "muon":
            members[1.0, settings.weight_decay, _is_hidden(name, weight, layers[weight])].append(weight)
        else:
            members[_rate_share(layers[weight], settings.full_rate_width), settings.weight_decay, False].append(weight)
    return [
        {
            "params": group,
            "lr": float(settings.lr) * share,
            RATE_SHARE: share,
            "weight_decay": decay,
            ORTHOGONALISED: is_hidden,
        }
        for (share, decay, is_hidden), group in sorted(members.items(), reverse=True)
    ]


def build_optimizer(network: nn.Module, settings: Training) -> Optimizer:
    """`settings` must leave nothing to the recipe."""
    weights, lr = list(network.parameters()), float(settings.lr)
    if settings.optimizer == "sgd":
        return _sgd(weights, settings)
    if settings.optimizer == "adam":
        return torch.optim.Adam(weights, lr, settings.betas, weight_decay=settings.weight_decay, fused=True)
    if settings.optimizer == "adamw":
        return torch.optim.AdamW(_groups(network, settings), lr, settings.betas, fused=True)
    return Muon(_groups(network, settings), lr, settings.betas)


def match_state_layout(optimizer: Optimizer) -> None:
    """Give each state tensor the memory layout of its weight.

    Muon and torch's fused optimisers pair their elements in memory order, and a safetensors checkpoint stores every
    tensor in row-major order.
    """
    for weight, state in optimizer.state.items():
        for name, value in state.items():
            if isinstance(value, Tensor) and value.shape == weight.shape and value.stride() != weight.stride():
                state[name] = torch.empty_like(weight, dtype=value.dtype).copy_(value)


def set_learning_rate(optimizer: Optimizer, rate: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = rate * group.get(RATE_SHARE, 1)


def rates_on_device(optimizer: Optimizer, device: torch.device) -> Tensor:
    return torch.tensor([float(group["lr"]) for group in optimizer.param_groups]).to(device, non_blocking=True)


@contextmanager
def rates_from(optimizer: Optimizer, rates: Tensor) -> Iterator[None]:
    """For capturing a graph, which would keep a plain number for ever. Schedulers and checkpoints never see this."""
    originals = [dict(group) for group in optimizer.param_groups]
    try:
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            group.update(lr=rate, capturable=True)
        yield
    finally:
        for group, original in zip(optimizer.param_groups, originals, strict=True):
            group.clear()
            group.update(original)
