"""Tries each Triton kernel on the card at hand, and makes it a route if it is right and faster."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from ..layers.depthwise import depthwise_conv
from ..layers.large_kernel import correlate_planes
from ..layers.window_attention import attend_in_windows
from ..routing import Operator, Route, route_for

# Of the result's length. bf16's rounding alone gives about a tenth of it.
TOLERANCE = 0.05
# The kernels' offsets are 32-bit, and reach a little past the end.
MAX_ELEMENTS = 2**30
TIMINGS = 3
HEAD_START_CYCLES = 10**7

Shapes = Sequence[Sequence[int]]


@dataclass(frozen=True)
class Trial:
    """An operator, and the module in `kernels/` that has its namesake."""

    operator: Operator
    module: str
    # The shapes of its tensors: like those of a first stage, and small ones that fill no block.
    typical: Shapes
    awkward: Shapes
    options: Sequence[Any] = ()


TRIALS = (
    Trial(depthwise_conv, "depthwise", [(2, 32, 32, 32, 96), (96, 1, 3, 3, 3)], [(2, 3, 5, 7, 48), (48, 1, 3, 3, 3)]),
    Trial(correlate_planes, "planar", [(4, 32, 32, 32, 32), (32, 21, 21)], [(2, 5, 3, 5, 7), (5, 9, 13)]),
    Trial(
        attend_in_windows,
        "windows",
        typical=[(2, 32, 32, 32, 96), (2, 64, 64)],
        awkward=[(2, 5, 7, 9, 96), (2, 64, 64)],
        options=[(4, 4, 4), (2, 2, 2)],
    ),
)

_verdicts: dict[tuple[str, torch.dtype], str] = {}


def _seconds_on_device(work: Callable[[], object]) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    # While the card idles, the host queues all of the work. A graph will not pay for that either.
    torch.cuda._sleep(HEAD_START_CYCLES)
    start.record()
    work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000


def _objection(trial: Trial, kernel: Route, dtype: torch.dtype) -> str | None:
    """Compares values, gradients and time with those of the operator as it runs now."""
    # The run's own random numbers must not depend on whether this took place.
    generator = torch.Generator("cuda").manual_seed(0)
    awkward, typical = (
        [torch.randn(shape, generator=generator, device="cuda", dtype=dtype, requires_grad=True) for shape in shapes]
        for shapes in (trial.awkward, trial.typical)
    )

    def run(function: Callable[..., Any], inputs: Sequence[Tensor]) -> list[Tensor]:
        result = function(*inputs, *trial.options)
        # This keeps both the sums over all voxels and the smallest gradients within fp16's range.
        return [result.detach(), *torch.autograd.grad(result, inputs, result.detach() / 64)]

    for inputs in (awkward, typical):
        for found, expected in zip(run(kernel, inputs), run(trial.operator, inputs), strict=True):
            if not torch.dist(found.float(), expected.float()) <= TOLERANCE * expected.float().norm():
                return "it gave other values"
    with_kernel = min(_seconds_on_device(lambda: run(kernel, typical)) for _ in range(TIMINGS))
    without = min(_seconds_on_device(lambda: run(trial.operator, typical)) for _ in range(TIMINGS))
    return None if with_kernel < without else "it was no faster"


def _adopt(trial: Trial, kernel: Route, dtype: torch.dtype) -> None:
    @route_for(trial.operator, "cuda")
    def where_it_was_tried(x: Tensor, *arguments: Any) -> Tensor | None:
        return kernel(x, *arguments) if x.dtype == dtype and x.numel() < MAX_ELEMENTS else None


def _verdict(trial: Trial, dtype: torch.dtype) -> str:
    try:
        kernel = getattr(import_module(f"{__package__}.kernels.{trial.module}"), trial.operator.__name__)
        objection = _objection(trial, kernel, dtype)
    except Exception as error:  # No Triton, no C compiler, or a card that it does not serve.
        objection = f"it could not run: {type(error).__name__}"
    if objection:
        return f"not used, as {objection}"
    _adopt(trial, kernel, dtype)
    return "used"


def choose_kernels(device: torch.device, dtype: torch.dtype) -> dict[str, str]:
    """For the rest of the process, and for feature maps of this type. Returns what became of each kernel."""
    with torch.cuda.device(device), torch.inference_mode(False), torch.enable_grad():
        for trial in TRIALS:
            if (trial.module, dtype) not in _verdicts:
                _verdicts[trial.module, dtype] = _verdict(trial, dtype)
    return {trial.operator.__name__: _verdicts[trial.module, dtype] for trial in TRIALS}
