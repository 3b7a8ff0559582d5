"""Decides when a step runs as a graph. A graph runs none of the step's Python, so it must not outlive a change."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..core.graph import Graph, GraphRefused, Outputs, State, checked_graph, on_capture_stream
from ..network_architectures.layers.block_stack import BlockStack
from ..objectives.optimizer import rates_from, rates_on_device
from .step import Step
from .update import can_skip_on_device, scaler_state

# These compile, let cuDNN try its algorithms, and make the optimiser's state.
WARM_UP_STEPS = 3
# Modules from elsewhere may depend on what only Python sees, as a loss that follows the epoch does.
KNOWN_PACKAGES = ("torch.nn.modules.", "dynamic_network_architectures.", "nnunetv2.training.loss.", "nnunet_ext.")
HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def _modules(step: Step) -> list[nn.Module]:
    return [*step.network.modules(), *step.loss.modules()]


def _recomputes_dropout(network: nn.Module) -> bool:
    """Recomputing a block sets the generator back, and a replay does not: its gradients would be for another mask."""
    stacks = [module for module in network.modules() if isinstance(module, BlockStack) and module.recompute]
    return any(isinstance(layer, nn.Dropout) and layer.p > 0 for stack in stacks for layer in stack.modules())


def _require_replayable(step: Step, updates: bool) -> None:
    if isinstance(step.network, DistributedDataParallel):
        raise GraphRefused("the step exchanges values with other processes")
    if updates and not can_skip_on_device(step.optimizer):
        raise GraphRefused(f"{type(step.optimizer).__name__} is neither our Muon nor one of torch's fused optimisers")
    if updates and _recomputes_dropout(step.network):
        raise GraphRefused("activation checkpointing could not repeat the masks of dropout in it")
    if not isinstance(step.loss, nn.Module):
        raise GraphRefused("the loss is not a module")
    if not type(step.objective).__module__.startswith(KNOWN_PACKAGES):
        raise GraphRefused(f"{type(step.objective).__name__} runs Python code that a replay would leave out")
    for module in _modules(step):
        has_own_code = "forward" in vars(module) or any(getattr(module, hooks) for hooks in HOOKS)
        if has_own_code or not type(module).__module__.startswith(KNOWN_PACKAGES):
            raise GraphRefused(f"{type(module).__name__} runs Python code that a replay would leave out")


def _state(step: Step) -> State:
    state: dict[str, list[Tensor]] = {
        "the weights": list(step.network.parameters()),
        "the buffers": list(step.network.buffers()),
        "the loss scale": scaler_state(step.scaler),
    }
    for of_weight in step.optimizer.state.values():
        for name, value in of_weight.items():
            if isinstance(value, Tensor):
                state.setdefault(f"the optimiser's {name}", []).append(value)
    return state


def _quick_facts(step: Step, batch: Sequence[Tensor]) -> list[Any]:
    """What a graph assumes and can be looked at before every step."""
    settings = [{k: v for k, v in group.items() if k not in ("params", "lr")} for group in step.optimizer.param_groups]
    modes = step.network.training, torch.is_grad_enabled(), step.compilation.has_failed, step.compilation.joins_kernels
    return [step, settings, modes, [(tensor.shape, tensor.dtype) for tensor in batch]]


def _thorough_facts(step: Step) -> list[Any]:
    """The rest: every module's plain attributes and hooks, which weights learn, and where all state lies."""
    facts: list[Any] = [(t.data_ptr(), t.requires_grad) for tensors in _state(step).values() for t in tensors]
    for module in _modules(step):
        plain = {name: value for name, value in vars(module).items() if isinstance(value, int | float | str | tuple)}
        facts.append((id(module), plain, [len(getattr(module, hooks)) for hooks in HOOKS]))
    return facts


@dataclass
class _Slot:
    """The graph of one kind of step, or how far the way to it has got."""

    quick_facts: list[Any] = field(default_factory=list)
    thorough_facts: list[Any] = field(default_factory=list)
    steady_steps: int = 0
    graph: Graph | None = None
    is_refused: bool = False


class Replayer:
    """Runs training and validation steps on CUDA: ordinarily at first, then as graphs where those pass the check."""

    def __init__(self, log: Callable[[str], None]) -> None:
        self._log = log
        self._slots = {"training": _Slot(), "validation": _Slot()}
        self._last_kind = ""

    def is_replaying(self, kind: str) -> bool:
        return self._slots[kind].graph is not None

    def begin_phase(self) -> None:
        """Scripts change networks and losses between epochs, so the next step looks at all of them again."""
        self._last_kind = ""

    def release(self) -> None:
        """Frees the graphs' memory. They are made again if more steps follow."""
        for slot in self._slots.values():
            slot.graph, slot.steady_steps = None, 0

    def _note_changes(self, slot: _Slot, step: Step, batch: Sequence[Tensor], thoroughly: bool) -> None:
        quick = _quick_facts(step, batch)
        thorough = _thorough_facts(step) if thoroughly else slot.thorough_facts
        if (quick, thorough) != (slot.quick_facts, slot.thorough_facts):
            slot.quick_facts, slot.thorough_facts, slot.steady_steps, slot.graph = quick, thorough, 0, None

    def _try_graph(self, kind: str, step: Step, work: Callable[..., Outputs], inputs: Sequence[Tensor]) -> None:
        def ordinary(tensors: Sequence[Tensor]) -> Outputs:
            return work(tensors[:-1])

        def capturable(tensors: Sequence[Tensor]) -> Outputs:
            with rates_from(step.optimizer, tensors[-1]):
                return work(tensors[:-1])

        slot, state = self._slots[kind], _state(step) if kind == "training" else {}
        sibling = next((other.graph for other in self._slots.values() if other.graph), None)
        if checked := checked_graph(ordinary, capturable, inputs, state, sibling):
            slot.graph, times = checked
            self._log(f"Replaying the {kind} step as a CUDA graph: {times}.")

    def _run(self, kind: str, step: Step, work: Callable[..., Outputs], batch: Sequence[Tensor]) -> Outputs:
        slot, is_new_phase = self._slots[kind], kind != self._last_kind
        self._last_kind = kind
        if slot.is_refused:
            return work(batch)
        inputs = [*batch, rates_on_device(step.optimizer, batch[0].device)]
        try:
            if slot.graph is None:
                _require_replayable(step, updates=kind == "training")
            self._note_changes(slot, step, batch, thoroughly=is_new_phase or slot.graph is None)
            if slot.graph is None and slot.steady_steps >= WARM_UP_STEPS:
                with on_capture_stream():
                    self._try_graph(kind, step, work, inputs)
        except GraphRefused as refusal:
            slot.graph, slot.is_refused = None, True
            self._log(f"The {kind} step runs without a CUDA graph, as {refusal}.")
            return work(batch)
        if slot.graph:
            return slot.graph(inputs)
        slot.steady_steps += 1
        with on_capture_stream():
            return work(batch)

    def run(self, kind: str, step: Step, data: Tensor, target: Tensor | list[Tensor]) -> Outputs:
        """`kind` is "training" or "validation"."""
        method = step.train if kind == "training" else step.validate
        if not data.is_cuda:
            return method(data, target)

        def work(batch: Sequence[Tensor]) -> Outputs:
            return method(batch[0], batch[1] if isinstance(target, Tensor) else list(batch[1:]))

        attempt = partial(self._run, kind, step, work, [data, *([target] if isinstance(target, Tensor) else target)])
        try:
            return attempt()
        except torch.OutOfMemoryError:
            if not any(slot.graph for slot in self._slots.values()):
                raise
        # An ordinary step cannot use the memory that the other kind's graph keeps.
        self.release()
        return attempt()
