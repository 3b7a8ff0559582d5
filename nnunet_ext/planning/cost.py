"""What a training step costs, found by running the real network and loss on tensors that hold no data."""

import weakref
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count

from ..core.device import CPU, autocast
from ..network_architectures.layers.strides import total_stride
from ..network_architectures.routing import plain_routes, routed_operators
from ..objectives import OBJECTIVES, Objective
from ..objectives.objective import Task
from ..objectives.optimizer import STATES_PER_WEIGHT
from ..store.networks import build_network
from ..store.settings import SETTINGS_KEY, read_settings

GIB = 2**30
# What a GPU holds besides live tensors: gaps in the allocator's blocks, and the context and cuDNN's workspace.
ALLOCATOR_SLACK = 1.15
GPU_OVERHEAD = 0.75 * GIB


@dataclass(frozen=True)
class Cost:
    parameters: int
    # Multiply-adds of convolutions, matrix products and attention, in the forward pass of one patch.
    macs: int
    # The weights and the optimiser's state.
    state_bytes: int
    # All live tensors at the step's fullest moment.
    peak_bytes: int

    def gpu_bytes(self, growth: float = 1) -> float:
        """The expected use of a GPU, if the batch had `growth` times as many voxels."""
        return GPU_OVERHEAD + ALLOCATOR_SLACK * (self.state_bytes + growth * (self.peak_bytes - self.state_bytes))


class Tally(TorchDispatchMode):
    """Follows the bytes of every storage that an operator returns."""

    def __init__(self) -> None:
        super().__init__()
        self.live_bytes = self.peak_bytes = 0
        self._storages: set[int] = set()

    def track(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        if id(storage) not in self._storages:
            self._storages.add(id(storage))
            self.live_bytes += storage.nbytes()
            self.peak_bytes = max(self.peak_bytes, self.live_bytes)
            weakref.finalize(storage, self._release, id(storage), storage.nbytes())

    def _release(self, key: int, size: int) -> None:
        self._storages.discard(key)
        self.live_bytes -= size

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for item in result if isinstance(result, tuple | list) else [result]:
            if isinstance(item, Tensor):
                self.track(item)
        return result


def _attention_flops(query: Sequence[int], key: Sequence[int], value: Sequence[int], *_: Any, **__: Any) -> int:
    """torch counts CUDA's fused attention, but not the CPU's."""
    return sdpa_flop_count(query, key, value)


def flop_counter() -> FlopCounterMode:
    attention = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: _attention_flops}
    return FlopCounterMode(display=False, custom_mapping=attention)


def objective_for(configuration: Mapping[str, Any]) -> Objective:
    """The dearest that the configuration has settings for."""
    stored = configuration.get(SETTINGS_KEY, {})
    return [each for each in OBJECTIVES if not each.key or stored.get(each.key)][-1](configuration)


def network_for(configuration: Mapping[str, Any], task: Task, initialize_weights: bool = True) -> nn.Module:
    sizes = task.input_channels, task.classes
    return build_network(configuration["architecture"], *sizes, deep_supervision=True, allow_init=initialize_weights)


def empty_batch(configuration: Mapping[str, Any], task: Task) -> tuple[Tensor, list[Tensor]]:
    patch, batch = configuration["patch_size"], configuration["batch_size"]
    strides: Sequence[Sequence[int]] = configuration["architecture"]["arch_kwargs"]["strides"]
    sizes = [
        [n // s for n, s in zip(patch, total_stride(strides[:level]), strict=True)] for level in range(1, len(strides))
    ]
    # With regions, the voxels to ignore are a channel of their own.
    channels, dtype = (task.classes + (task.ignore_label is not None), torch.bool) if task.regions else (1, torch.int16)
    targets = [torch.zeros(batch, channels, *size, dtype=dtype) for size in sizes]
    return torch.zeros(batch, task.input_channels, *patch), targets


def trace_cost(configuration: Mapping[str, Any], task: Task, on_gpu: bool = True) -> Cost:
    """A step of the dearest trainer that the configuration serves, without compilation.

    For a GPU, the CPU's bf16 autocast stands in for CUDA's. The Triton kernels, which need less, are left out.
    """
    settings = read_settings(configuration)
    mixed = settings.training.precision != "fp32" if on_gpu else settings.training.precision in ("fp16", "bf16")
    objective = objective_for(configuration)
    loss, flops = objective.build_loss(task), flop_counter()
    # Of the CPU's routes, only the FFT serves a GPU too.
    cpu_only = [name for name in routed_operators("cpu") if name != "correlate_planes"]
    with FakeTensorMode(), plain_routes(*cpu_only) if on_gpu else nullcontext():
        network = network_for(configuration, task, initialize_weights=False)
        tally = Tally()
        for weight in network.parameters():
            tally.track(weight)
        weight_bytes = tally.live_bytes
        with tally:
            data, targets = empty_batch(configuration, task)
            with flops, autocast(CPU, torch.bfloat16 if mixed else torch.float32):
                value = objective.training_loss(network, loss, data, targets)
            value.backward()
    optimizer_bytes = weight_bytes * STATES_PER_WEIGHT[settings.training.optimizer]
    parameters = sum(prod(weight.shape) for weight in network.parameters())
    return Cost(
        parameters,
        flops.get_total_flops() // (2 * len(data)),
        weight_bytes + optimizer_bytes,
        tally.peak_bytes + optimizer_bytes,
    )
