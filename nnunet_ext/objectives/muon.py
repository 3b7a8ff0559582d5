"""Muon (Jordan et al., 2024) for the hidden weights, and AdamW for the rest. torch's own takes no convolutions."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import AdamW, Optimizer
from torch.optim.adamw import adamw

from ..core.device import has_fast_bf16

# The key that marks a parameter group for Muon.
ORTHOGONALISED = "orthogonalised"
# The quintic of Muon's Newton-Schulz iteration, which takes singular values to between about 0.7 and 1.2.
LINEAR, CUBIC, QUINTIC = 3.4445, -4.775, 2.0315
ITERATIONS = 5
# AdamW's usual root mean square. With updates of that size, one rate and one decay suit both kinds of weight.
UPDATE_RMS = 0.2


def orthogonalise(matrices: Tensor) -> Tensor:
    """(N, rows, columns), no more rows than columns, to matrices with the same singular vectors and values near 1."""
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-7)
    x = x.bfloat16() if has_fast_bf16(x.device) else x
    for _ in range(ITERATIONS):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=CUBIC, alpha=QUINTIC)
        x = torch.baddbmm(x, polynomial, x, beta=LINEAR)
    return x


def _as_matrix(tensor: Tensor) -> Tensor:
    """A view with the first axis against all others, shorter side first. The order of the others does not matter."""
    in_memory_order = tensor.permute(0, *sorted(range(1, tensor.ndim), key=tensor.stride, reverse=True))
    matrix = in_memory_order.view(len(tensor), -1)
    return matrix if matrix.shape[0] <= matrix.shape[1] else matrix.mT


class Muon(Optimizer):
    """Like torch's fused optimisers, it heeds the attributes `grad_scale` and `found_inf` without waiting for them."""

    def __init__(self, groups: Sequence[dict[str, Any]], lr: float, betas: tuple[float, float]) -> None:
        super().__init__(groups, {**AdamW([torch.zeros(1)], lr, betas, fused=True).defaults, ORTHOGONALISED: False})

    def _state_of(self, weights: Sequence[Tensor], name: str, make: Callable[[Tensor], Tensor]) -> list[Tensor]:
        for weight in weights:
            if name not in self.state[weight]:
                self.state[weight][name] = make(weight)
        return [self.state[weight][name] for weight in weights]

    def _adamw(self, group: dict[str, Any], weights: list[Tensor], gradients: list[Any]) -> None:
        adamw(
            weights,
            gradients,
            self._state_of(weights, "exp_avg", torch.zeros_like),
            self._state_of(weights, "exp_avg_sq", torch.zeros_like),
            [],
            self._state_of(weights, "step", lambda weight: weight.new_zeros(())),
            fused=True,
            grad_scale=getattr(self, "grad_scale", None),
            found_inf=getattr(self, "found_inf", None),
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            **{key: group[key] for key in ("lr", "weight_decay", "eps", "amsgrad", "maximize", "capturable")},
        )

    def _muon(self, group: dict[str, Any], weights: list[Tensor], gradients: list[Any]) -> None:
        """Weights of one shape go through the iteration together, since each product is a kernel to launch."""
        by_shape = defaultdict(list)
        for weight, gradient in zip(weights, gradients, strict=True):
            by_shape[_as_matrix(weight).shape].append((weight, gradient))
        is_taken = getattr(self, "found_inf", torch.zeros(())) == 0
        rate, momentum_share = group["lr"] * is_taken, (1 - group["betas"][0]) * is_taken
        for shape, members in by_shape.items():
            gradient = torch.stack([_as_matrix(gradient) for _, gradient in members])
            if hasattr(self, "grad_scale"):
                gradient = (gradient / self.grad_scale).nan_to_num_(0, 0, 0)
            weights = [weight for weight, _ in members]
            stored = list(map(_as_matrix, self._state_of(weights, "momentum_buffer", torch.zeros_like)))
            momentum = torch.stack(stored).lerp_(gradient, momentum_share)
            torch._foreach_copy_(stored, list(momentum))
            direction = orthogonalise(gradient.lerp_(momentum, group["betas"][0]))
            matrices = list(map(_as_matrix, weights))
            updated = torch.stack(matrices).mul_(1 - rate * group["weight_decay"])
            updated.addcmul_(direction, rate, value=-UPDATE_RMS * shape[1] ** 0.5)
            torch._foreach_copy_(matrices, list(updated))

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            if weights := [weight for weight in group["params"] if weight.grad is not None]:
                update = self._muon if group[ORTHOGONALISED] else self._adamw
                update(group, weights, [weight.grad for weight in weights])
