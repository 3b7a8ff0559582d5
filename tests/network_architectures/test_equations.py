from contextlib import nullcontext

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nnunet_ext.network_architectures.layers.dropout import Dropout, without_dropout
from nnunet_ext.network_architectures.layers.planar_attention import PlanarAttention
from nnunet_ext.network_architectures.layers.window_attention import WindowAttention
from nnunet_ext.network_architectures.routing import plain_routes
from nnunet_ext.network_architectures.scanext.blocks import DepthwiseModule, DualAttention, Proportions
from nnunet_ext.network_architectures.three_dtu.cell import Cell, sinusoidal_positions
from support import reference

both_routes = pytest.mark.parametrize("routes", [nullcontext, plain_routes], ids=["fast", "plain"])
PROPORTIONS = Proportions(window_head_size=16, channel_head_size=32, mlp_ratio=4, gdfn_ratio=2, gcfn_ratio=1)
sizes = st.tuples(*[st.integers(1, 9)] * 3)


def assert_matches(module, expected, shape):
    """Values, and gradients of the input and of every weight, with weights moved off their initial values."""
    module.double().eval()
    for weight in module.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    x = torch.randn(shape, dtype=torch.float64, requires_grad=True)
    probe, inputs = torch.randn_like(x), [x, *module.parameters()]
    results = [module(x), torch.stack([expected(module, sample) for sample in x])]
    ours, theirs = ([y, *torch.autograd.grad(y, inputs, probe)] for y in results)
    torch.testing.assert_close(ours, theirs, rtol=1e-8, atol=1e-8)


@both_routes
@pytest.mark.parametrize("shape", [(2, 8, 8, 8, 32), (1, 5, 7, 3, 64)])
def test_dual_attention_is_equations_1_to_6(shape, routes):
    with routes():
        block = DualAttention(shape[-1], (4, 4, 4), 0.1, PROPORTIONS)
        assert_matches(block, lambda module, x: reference.dual_attention(module, x, (4, 4, 4)), shape)


@given(grid=sizes, window=st.tuples(*[st.integers(1, 5)] * 3), shifted=st.booleans())
def test_window_attention_is_equations_2_and_3_on_any_grid(grid, window, shifted):
    layer = WindowAttention(4, 2, window, shifted)
    assert_matches(layer, lambda module, x: reference.window_attention(module, x, window, shifted), (1, *grid, 4))


@both_routes
@pytest.mark.parametrize("shape", [(2, 3, 12, 23, 4), (1, 13, 1, 5, 8)])
def test_depthwise_module_is_section_3_3(shape, routes):
    with routes():
        assert_matches(DepthwiseModule(shape[-1], (3, 11, 21), "instance", 4), reference.depthwise_module, shape)


@both_routes
@pytest.mark.parametrize("shape", [(2, 3, 4, 5, 30), (1, 2, 1, 3, 240)])
def test_cell_is_3dtu_equations_1_and_2(shape, routes):
    with routes():
        assert_matches(Cell(shape[-1], "instance", 0.1, 5, 4), reference.cell, shape)


def reach(function, grid, channels, token, outputs=slice(None)):
    """Which input tokens the output at `token` depends on."""
    x = torch.randn(1, *grid, channels, requires_grad=True)
    function(x)[0][token][outputs].square().sum().backward()
    return x.grad[0].abs().sum(-1) > 0


@pytest.mark.parametrize(("token", "box"), [((0, 0, 0), (0, 2)), ((6, 6, 6), (6, 7)), ((3, 3, 3), (2, 6))])
def test_shifted_windows_stop_at_the_border(token, box):
    expected = torch.zeros(7, 7, 7, dtype=torch.bool)
    expected[(slice(*box),) * 3] = True
    assert torch.equal(reach(WindowAttention(8, 2, (4, 4, 4), shifted=True), (7, 7, 7), 8, token), expected)


@pytest.mark.parametrize("shifted", [False, True])
def test_padding_gets_no_attention(shifted):
    layer, x = WindowAttention(8, 2, (4, 4, 4), shifted), torch.randn(8).expand(1, 5, 7, 6, 8)
    torch.testing.assert_close(layer(x), layer.projection(layer.qkv(x)[..., 16:]))


@pytest.mark.parametrize("head", range(15))
def test_a_planar_head_sees_only_its_plane(head):
    token, axis = (1, 2, 3), head // 5
    expected = torch.zeros(3, 4, 5, dtype=torch.bool)
    expected.select(axis, token[axis]).fill_(True)
    assert torch.equal(
        reach(PlanarAttention(30, 5).heads, (3, 4, 5), 30, token, slice(2 * head, 2 * head + 2)), expected
    )


def test_dropout_zeroes_its_share_and_keeps_the_mean():
    layer, ones = Dropout(0.1), torch.ones(999, 1001)
    with without_dropout(layer):
        assert torch.equal(layer(ones), ones)
    dropped = layer(ones)
    assert (dropped == 0).float().mean() == pytest.approx(0.1, abs=0.002)
    assert dropped.unique().tolist() == pytest.approx([0, 1 / 0.9], abs=1e-4)
    assert torch.equal(layer.eval()(dropped), dropped)


def test_dual_attention_drops_each_branch_separately():
    block = DualAttention(8, (2, 2, 2), 0.1, PROPORTIONS)
    block.spatial = block.channel = block.norm = torch.nn.Identity()
    assert (block(torch.ones(1, 32, 32, 32, 8)) == 0).float().mean() == pytest.approx(0.01, abs=0.002)


def test_positions_are_sines_and_cosines_per_axis():
    code = sinusoidal_positions(torch.zeros(1, 3, 3, 3, 12))[2, 1, 0]
    expected = [0.9093, -0.4161, 0.0200, 0.9998, 0.8415, 0.5403, 0.0100, 1.0, 0, 1, 0, 1]
    assert code.tolist() == pytest.approx(expected, abs=1e-4)
