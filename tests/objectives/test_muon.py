from copy import deepcopy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from nnunet_ext.network_architectures import SCANeXt
from nnunet_ext.network_architectures.layers.convolution import Conv
from nnunet_ext.objectives import muon
from nnunet_ext.objectives.optimizer import build_optimizer
from nnunet_ext.store.settings import Training


@pytest.fixture(autouse=True, scope="module")
def in_fp32():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(muon, "has_fast_bf16", lambda device: False)
        yield


@given(st.integers(2, 12), st.integers(0, 30), st.integers(0, 99))
def test_the_iteration_is_the_quintic_on_each_singular_value(rows, more_columns, seed):
    matrix = np.random.default_rng(seed).normal(size=(rows, rows + more_columns))
    left, values, right = np.linalg.svd(matrix / np.linalg.norm(matrix), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    np.testing.assert_allclose(muon.orthogonalise(torch.tensor(matrix)[None])[0], left * values @ right, atol=1e-4)


@pytest.mark.parametrize("shape", [(8, 24), (40, 8)])
def test_a_linear_layer_moves_as_under_torchs_muon_and_adamw(shape):
    ours = nn.Linear(*shape)
    plain, start = deepcopy(ours), ours.weight.detach().clone()
    optimizer = build_optimizer(ours, Training(lr=0.01, weight_decay=0.5))
    references = [
        torch.optim.Muon([plain.weight], 0.01, 0.5, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([plain.bias], 0.01, (0.9, 0.95), weight_decay=0),
    ]
    for _ in range(4):
        for own, other in zip(ours.parameters(), plain.parameters(), strict=True):
            own.grad = torch.randn_like(own)
            other.grad = own.grad.clone()
        for each in (optimizer, *references):
            each.step()
    # torch's iterates in bf16.
    assert torch.dist(ours.weight, plain.weight) < 0.03 * torch.dist(plain.weight, start)
    torch.testing.assert_close(ours.bias, plain.bias)


def test_convolutions_move_as_their_flattened_weights_in_any_layout():
    layers = nn.ModuleList(
        [nn.Linear(8 * 27, 16, bias=False), nn.Conv3d(8, 16, 3, bias=False), Conv(8, 16, bias=False)]
    )
    gradient = torch.randn(16, 8 * 27)
    for layer in layers:
        layer.weight.data.zero_()
        layer.weight.grad = torch.empty_like(layer.weight).copy_(gradient.view(layer.weight.shape))
    build_optimizer(layers, Training(lr=1)).step()
    assert layers[0].weight.std().item() == pytest.approx(0.2, rel=0.25)
    for layer in layers[1:]:
        torch.testing.assert_close(layer.weight.flatten(1), layers[0].weight, atol=1e-4, rtol=0)


def test_heads_stems_and_depthwise_kernels_stay_with_adamw():
    network = SCANeXt(1, 9, (8, 16), ((1, 1, 1), (2, 2, 2)), (1,))
    groups = build_optimizer(network, Training(lr=1)).param_groups
    hidden = {weight for group in groups if group[muon.ORTHOGONALISED] for weight in group["params"]}
    assert sum(len(group["params"]) for group in groups) == len(list(network.parameters()))
    assert network.decoder.blocks[0][0].weight in hidden
    assert not {network.stem[0].weight, network.decoder.seg_layers[0].weight} & hidden
    assert all(weight.shape[1] >= 8 and weight.ndim in (2, 5) for weight in hidden)
