"""Gives the dry run values: each operator runs on "CUDA", for its checks and strides, then on the CPU over its memory.

While a graph is captured the second half is recorded and not run, and a replay runs the record. So, as on a GPU, a
replay reads the same addresses and keeps every number that Python gave at the capture.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

from .driver import variable

aten = torch.ops.aten
COMPUTES_NOTHING = re.compile("empty|_unsafe_view|pin|record_|set_")


def _on_host(x: Any) -> Any:
    """The same memory as a CPU tensor, which does not keep it allocated."""
    if isinstance(x, Tensor) and x.is_cuda:
        storage = x.untyped_storage()
        alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), torch.device("cpu"), storage.nbytes())
        view = torch.empty(0, dtype=x.dtype).set_(alias, x.storage_offset(), x.shape, x.stride())
        return view.conj() if x.is_conj() else view
    if isinstance(x, torch.Generator):
        return torch.Generator().manual_seed(x.initial_seed())
    return torch.device("cpu") if isinstance(x, torch.device) else x


def _attention_weights(q: Tensor, k: Tensor, scale: float | None) -> tuple[Tensor, float]:
    scale = scale or q.shape[-1] ** -0.5
    return (q @ k.mT * scale).softmax(-1), scale


def _attention(q: Tensor, k: Tensor, v: Tensor, *_: Any, scale: float | None = None) -> Tensor:
    return _attention_weights(q, k, scale)[0] @ v


def _attention_gradients(outer: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any, scale: float | None = None) -> tuple:
    weights, scale = _attention_weights(q, k, scale)
    of_weights = outer @ v.mT
    of_products = weights * (of_weights - (of_weights * weights).sum(-1, keepdim=True)) * scale
    return of_products @ k, of_products.mT @ q, weights.mT @ outer


def _batch_norm_gradients(x: Tensor, outer: Tensor, *statistics: Any) -> tuple:
    *weight_and_moments, epsilon, _ = statistics
    return aten.native_batch_norm_backward(outer, x, *weight_and_moments, True, epsilon, [True] * 3)


# For the operators that the CPU lacks, or has with fewer options.
CPU_FORMS: dict[Any, Callable] = {
    aten.cudnn_batch_norm: aten.native_batch_norm,
    aten.cudnn_batch_norm_backward: _batch_norm_gradients,
    aten._scaled_dot_product_flash_attention: _attention,
    aten._scaled_dot_product_flash_attention_backward: _attention_gradients,
    aten._scaled_dot_product_efficient_attention: _attention,
    aten._scaled_dot_product_efficient_attention_backward: _attention_gradients,
    aten._softmax: lambda x, dim, _: x.softmax(dim),
    aten._log_softmax: lambda x, dim, _: x.log_softmax(dim),
    aten._softmax_backward_data: lambda outer, y, dim, _: aten._softmax_backward_data(outer, y, dim, y.dtype),
}


def _widened(x: Any) -> Any:
    return x.float() if isinstance(x, Tensor) and x.dtype in (torch.float16, torch.bfloat16) else x


def _compute(operator: Any, args: tuple, kwargs: dict, targets: list) -> Any:
    if operator._schema.is_mutable:
        return operator(*args, **kwargs)
    # Tensor cores sum in fp32 and round once. Here that happens, and may overflow, in `copy_`.
    answer = CPU_FORMS.get(operator.overloadpacket, operator)(*tree_map(_widened, args), **kwargs)
    for target, value in zip(targets, tree_leaves(answer), strict=False):
        if isinstance(target, Tensor) and value is not None and target.numel() == value.numel():
            target.copy_(value.view(target.shape))
    return answer


def _is_cuda(x: Any) -> bool:
    return getattr(getattr(x, "device", x), "type", None) == "cuda"


class _Values(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.record: list[Callable[[], object]] = []
        self._skips_writes = variable("skips_writes")

    def __torch_dispatch__(self, operator: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if operator.namespace == "c10d" or not any(map(_is_cuda, tree_leaves((args, kwargs)))):
            return operator(*args, **kwargs)
        composite = torch.DispatchKey.CompositeImplicitAutograd
        if torch.is_inference_mode_enabled() and operator.has_kernel_for_dispatch_key(composite):
            # In inference mode `to` and `reshape` arrive whole, and claim to be views.
            with self:
                return operator._op_dk(composite, *args, **kwargs)
        if operator.is_view or torch.Tag.inplace_view in operator.tags or COMPUTES_NOTHING.search(operator.__name__):
            return operator(*args, **kwargs)
        host_args, host_kwargs = tree_map(_on_host, (args, kwargs))
        # On "CUDA" these would size their result by a count that no kernel wrote.
        if operator.overloadpacket in (aten.index_put_, aten._index_put_impl_):
            result = args[0]
        elif torch.Tag.dynamic_output_shape in operator.tags:
            device = next(filter(_is_cuda, tree_leaves(args))).device
            return tree_map(lambda x: x.to(device), operator(*host_args, **host_kwargs))
        else:
            # Its own copies of what no kernel wrote would spoil the inputs.
            self._skips_writes.value = True
            try:
                result = operator(*args, **kwargs)
            finally:
                self._skips_writes.value = False
        compute = partial(_compute, operator, host_args, host_kwargs, tree_map(_on_host, tree_leaves(result)))
        if torch.cuda.is_current_stream_capturing():
            self.record.append(compute)
            return result
        answer = compute()
        return result if result is None or isinstance(result, Tensor | tuple | list) else answer


@contextmanager
def with_values() -> Iterator[None]:
    mode, end_capture, replay = _Values(), torch.cuda.CUDAGraph.capture_end, torch.cuda.CUDAGraph.replay

    def end_capture_and_keep_record(graph: torch.cuda.CUDAGraph) -> None:
        graph.record, mode.record = mode.record, []
        end_capture(graph)

    def replay_record(graph: torch.cuda.CUDAGraph) -> None:
        replay(graph)
        with _disable_current_modes(), torch.no_grad():
            for compute in graph.record:
                compute()

    variable("has_values").value = True
    with patch.multiple(torch.cuda.CUDAGraph, capture_end=end_capture_and_keep_record, replay=replay_record), mode:
        yield
