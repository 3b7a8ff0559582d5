"""The Triton kernels against the plain operators in float64, on a GPU or in Triton's interpreter."""

import os
from importlib import import_module

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from nnunet_ext.network_architectures.layers.depthwise import depthwise_conv
from nnunet_ext.network_architectures.layers.large_kernel import correlate_planes
from nnunet_ext.network_architectures.layers.window_attention import attend_in_windows

pytestmark = pytest.mark.triton
DEVICE = "cpu" if os.environ.get("TRITON_INTERPRET") else "cuda"
TOLERANCES = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}
# The interpreter has no bf16.
dtypes = pytest.mark.parametrize("dtype", list(TOLERANCES)[: 2 if DEVICE == "cpu" else 3], ids=str)
few = settings(max_examples=5)
odd = st.integers(0, 10).map(lambda half: 2 * half + 1)


def assert_kernel_matches(module, operator, dtype, shapes, *options):
    kernel = getattr(import_module(f"nnunet_ext.network_architectures.routes.kernels.{module}"), operator.__name__)
    inputs = [torch.randn(shape).to(dtype) for shape in shapes]
    ours, exact = ([x.to(*to).requires_grad_() for x in inputs] for to in ((DEVICE,), (torch.float64,)))
    found, expected = kernel(*ours, *options), operator.__wrapped__(*exact, *options)
    outer = torch.randn(expected.shape).to(dtype)
    pairs = zip(
        [found, *torch.autograd.grad(found, ours, outer.to(found))],
        [expected, *torch.autograd.grad(expected, exact, outer.to(expected))],
        strict=True,
    )
    for one, other in pairs:
        assert torch.dist(one.cpu().double(), other) <= TOLERANCES[dtype] * max(1, other.norm())


@dtypes
@few
@given(grid=st.tuples(st.integers(1, 2), *[st.integers(1, 6)] * 3), channels=st.sampled_from([3, 32, 40]))
@example(grid=(2, 7, 9, 5), channels=40)
def test_depthwise(dtype, grid, channels):
    assert_kernel_matches("depthwise", depthwise_conv, dtype, [(*grid, channels), (channels, 1, 3, 3, 3)])


@dtypes
@few
@given(sizes=st.tuples(st.integers(1, 3), st.integers(1, 12), st.integers(1, 40)), kernel=st.tuples(odd, odd))
@example(sizes=(3, 23, 70), kernel=(3, 21))
@example(sizes=(1, 2, 40), kernel=(1, 63))
def test_planar(dtype, sizes, kernel):
    assert_kernel_matches("planar", correlate_planes, dtype, [(2, 2, *sizes), (2, *kernel)])


@dtypes
@few
@given(
    grid=st.tuples(*[st.integers(1, 7)] * 3),
    window=st.tuples(*[st.integers(2, 4)] * 3),
    head_size=st.sampled_from([8, 24]),
    shifted=st.booleans(),
)
@example(grid=(8, 4, 6), window=(4, 4, 4), head_size=16, shifted=True)
def test_windows(dtype, grid, window, head_size, shifted):
    window = [min(sizes) for sizes in zip(window, grid, strict=True)]
    shift = [size // 2 if shifted and n > size else 0 for size, n in zip(window, grid, strict=True)]
    tokens = window[0] * window[1] * window[2]
    shapes = [(2, *grid, 3 * 2 * head_size), (2, tokens, tokens)]
    assert_kernel_matches("windows", attend_in_windows, dtype, shapes, window, shift)
