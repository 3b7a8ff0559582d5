import subprocess
import sys
from functools import partial

import pytest
import torch

from nnunet_ext.network_architectures import SCANeXt, ThreeDTU, routing
from nnunet_ext.network_architectures.layers.convolution import Linear, Upsample
from nnunet_ext.network_architectures.routes.cpu import attend_by_products
from nnunet_ext.network_architectures.routes.kernel_choice import choose_kernels
from nnunet_ext.network_architectures.routing import plain_routes
from support.marks import compiling_devices

SMALL_SCANEXT = partial(
    SCANeXt, features_per_stage=(4, 16, 32), strides=((1, 1, 1), (1, 4, 4), (2, 1, 2)), depths=(1, 1)
)
SMALL_3DTU = partial(
    ThreeDTU, features_per_stage=(4, 8, 16), strides=((1, 1, 1), (1, 2, 2), (2, 2, 2)), token_width=30, cells=2
)
VARIANTS = {
    "scanext": SMALL_SCANEXT,
    "scanext batch norm": partial(SMALL_SCANEXT, norm="batch"),
    "scanext no attention": partial(SMALL_SCANEXT, dual_attention=False),
    "scanext no depthwise": partial(SMALL_SCANEXT, depthwise_module=False),
    "3dtu": SMALL_3DTU,
    "3dtu cube": partial(SMALL_3DTU, conv_stages=2, input_depth=6, norm="batch"),
    "3dtu no cnn": partial(SMALL_3DTU, conv_stages=0),
    "3dtu no transformer": partial(SMALL_3DTU, cells=0),
    "3dtu no decoder": partial(SMALL_3DTU, unet_decoder=False),
    "3dtu positions": partial(SMALL_3DTU, positional_encoding=True),
}
PATCH = (6, 20, 24)
both_networks = pytest.mark.parametrize("build", [SMALL_SCANEXT, SMALL_3DTU], ids=["scanext", "3dtu"])
devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])


def outputs_and_gradients(network, x):
    outputs = network(x)
    loss = sum(output.double().sin().mean() for output in outputs)
    return [*outputs, *torch.autograd.grad(loss, list(network.parameters()))]


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_parameter_gets_a_gradient(variant):
    network = VARIANTS[variant](3, 5, deep_supervision=True)
    outputs = network(torch.randn(2, 3, *PATCH))
    assert outputs[0].shape == (2, 5, *PATCH)
    sum(output.sin().mean() for output in outputs).backward()
    assert [name for name, w in network.named_parameters() if w.grad is None or not w.grad.any()] == []


@both_networks
def test_deep_supervision_adds_coarser_outputs_and_changes_no_weight(build):
    network, x = build(1, 2, deep_supervision=True).eval(), torch.randn(1, 1, *PATCH)
    plain = build(1, 2).eval()
    plain.load_state_dict(network.state_dict())
    finest, coarser = network(x)
    assert coarser.shape[2:] == ((6, 5, 6) if build is SMALL_SCANEXT else (6, 10, 12))
    assert torch.equal(plain(x), finest)


@both_networks
@pytest.mark.parametrize("batch", [1, 2])
def test_fast_routes_match_plain_ones(build, batch):
    network, x = build(1, 3, deep_supervision=True, dropout=0).double(), torch.randn(batch, 1, *PATCH).double()
    with plain_routes():
        expected = outputs_and_gradients(network, x)
    torch.testing.assert_close(outputs_and_gradients(network, x), expected)


@both_networks
def test_cudas_routes_compile_to_what_the_plain_operators_give(build, monkeypatch):
    """They need nothing but torch, so the CPU can stand in."""
    network, x = build(1, 3, deep_supervision=True, dropout=0).double(), torch.randn(2, 1, *PATCH).double()
    for weight in network.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    with plain_routes():
        expected = outputs_and_gradients(network, x)
    on_cpu = {(name, "cpu"): routes for (name, device), routes in routing._routes.items() if device == "cuda"}
    monkeypatch.setattr(routing, "_routes", on_cpu)
    torch.compiler.reset()
    compiled = torch.compile(network, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(outputs_and_gradients(compiled, x), expected)


def test_attention_by_products_in_bf16_matches_the_fused_kernel():
    exact = [torch.randn(4, 5, 84, 8).bfloat16().double().requires_grad_() for _ in range(3)]
    half = [part.detach().bfloat16().requires_grad_() for part in exact]
    results = (attend_by_products(*half), half), (torch.nn.functional.scaled_dot_product_attention(*exact), exact)
    ours, theirs = ([y, *torch.autograd.grad(y.sin().sum(), inputs)] for y, inputs in results)
    for found, expected in zip(ours, theirs, strict=True):
        assert torch.dist(found.double(), expected) < 0.02 * expected.norm()


def test_a_large_projection_matches_the_matrix_product():
    layer, x = Linear(64, 128), torch.randn(2, 8, 16, 16, 64, requires_grad=True)
    results = [layer(x), x @ layer.weight.T + layer.bias]
    ours, theirs = ([y, *torch.autograd.grad(y.sin().mean(), [x, *layer.parameters()])] for y in results)
    torch.testing.assert_close(ours, theirs)


@both_networks
def test_samples_do_not_influence_each_other(build):
    network, x = build(2, 3).eval(), torch.randn(3, 2, *PATCH)
    torch.testing.assert_close(network(x)[1:2], network(x[1:2]), atol=1e-4, rtol=1e-4)


@both_networks
def test_activation_checkpointing_changes_no_number(build):
    x, results = torch.randn(2, 1, *PATCH), []
    for enabled in (False, True):
        torch.manual_seed(0)
        results.append(outputs_and_gradients(build(1, 3, deep_supervision=True, activation_checkpointing=enabled), x))
    torch.testing.assert_close(*results)


@compiling_devices
@both_networks
def test_compiles_without_a_graph_break(build, device):
    network = build(1, 3, deep_supervision=True, dropout=0).to(device)
    x = torch.randn(2, 1, *PATCH, device=device)
    if device == "cuda":
        choose_kernels(x.device, x.dtype)
    torch.compiler.reset()
    compiled = torch.compile(network, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    tolerance = 2e-2 if device == "cuda" else 1e-4
    torch.testing.assert_close(
        outputs_and_gradients(compiled, x), outputs_and_gradients(network, x), atol=tolerance, rtol=tolerance
    )


@devices
@both_networks
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_finite_and_close(build, dtype, device):
    network = build(1, 3, deep_supervision=True, dropout=0).to(device)
    x = 30 * torch.randn(2, 1, *PATCH, device=device)
    with torch.autocast(device, dtype):
        results = outputs_and_gradients(network, x)
    assert all(result.isfinite().all() for result in results)
    assert (results[0] - network(x)[0]).abs().mean() < 0.03


def test_channel_attention_survives_sums_past_the_range_of_fp16():
    attention = SMALL_SCANEXT(1, 2).stages[0][2][0].channel[0]
    attention.norm.bias.data.fill_(50)
    x = torch.randn(1, 16, 32, 32, 16)
    assert attention.query(attention.norm(x)).square().sum((1, 2, 3)).max() > torch.finfo(torch.float16).max
    with torch.no_grad(), torch.autocast("cpu", torch.float16):
        result = attention(x)
    torch.testing.assert_close(result, attention(x), atol=0.1, rtol=0.02)


@pytest.mark.cuda
@both_networks
def test_cuda_gives_what_the_cpu_gives(build):
    network, x = build(1, 3, deep_supervision=True, dropout=0).double(), torch.randn(2, 1, *PATCH).double()
    expected = outputs_and_gradients(network, x)
    torch.testing.assert_close(outputs_and_gradients(network.cuda(), x.cuda()), expected, check_device=False)


def test_hidden_tokens_are_zero_on_entering_the_transformer():
    network, seen = SMALL_3DTU(1, 2), []
    network.cells.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    hidden = torch.rand(2, 3, 5, 6) < 0.5
    network(torch.randn(2, 1, *PATCH), hidden)
    assert torch.equal((seen[0] == 0).all(-1), hidden)


def test_a_patch_that_does_not_divide_is_named():
    with pytest.raises(ValueError, match=r"\(30, 48, 32\): axis 0 must be a multiple of 8; nearest are 24 and 32"):
        ThreeDTU(1, 2, token_width=15, cells=1)(torch.zeros(1, 1, 30, 48, 32))


def test_the_networks_do_not_import_nnunet(tmp_path):
    code = "import sys, nnunet_ext.network_architectures; assert 'nnunetv2' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=tmp_path)


def test_upsampling_starts_as_a_projection_repeated_over_each_block():
    blocks = Upsample(8, 4, (2, 4, 4))(torch.randn(1, 3, 1, 1, 8)).reshape(3, 32, 4)
    torch.testing.assert_close(blocks, blocks[:, :1].expand_as(blocks))
    assert blocks.std(0).min() > 0
