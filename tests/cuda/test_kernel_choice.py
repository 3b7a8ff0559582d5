import sys
from types import SimpleNamespace

import pytest
import torch

from nnunet_ext.network_architectures import routing
from nnunet_ext.network_architectures.layers.depthwise import depthwise_conv
from nnunet_ext.network_architectures.routes import kernel_choice
from support.workspace import CUDA

pytestmark = pytest.mark.cuda
SHAPES = [(1, 4, 4, 4, 8), (8, 1, 3, 3, 3)]


@pytest.mark.parametrize(
    ("factor", "seconds", "verdict"),
    [
        (1, 1, "used"),
        (1, 3, "not used, as it was no faster"),
        (1.2, 1, "not used, as it gave other values"),
        (None, 1, "not used, as it could not run: TypeError"),
    ],
)
def test_a_kernel_is_used_only_if_it_runs_agrees_and_is_faster(monkeypatch, factor, seconds, verdict):
    calls, timings = [], iter([seconds] * kernel_choice.TIMINGS + [2] * kernel_choice.TIMINGS)

    def kernel(x, weight):
        calls.append(x.dtype)
        return depthwise_conv.__wrapped__(x, weight) * factor

    monkeypatch.setitem(sys.modules, f"{kernel_choice.__package__}.kernels.own", SimpleNamespace(depthwise_conv=kernel))
    monkeypatch.setattr(kernel_choice, "TRIALS", [kernel_choice.Trial(depthwise_conv, "own", SHAPES, SHAPES)])
    monkeypatch.setattr(kernel_choice, "_seconds_on_device", lambda work: next(timings))
    monkeypatch.setattr(kernel_choice, "_verdicts", {})
    monkeypatch.setattr(routing, "_routes", {})
    with torch.inference_mode():
        assert kernel_choice.choose_kernels(CUDA, torch.float16) == {"depthwise_conv": verdict}
    calls.clear()
    for dtype in (torch.float16, torch.float32):
        depthwise_conv(*(torch.ones(shape, device=CUDA, dtype=dtype) for shape in SHAPES))
    assert calls == [torch.float16] * (verdict == "used")
