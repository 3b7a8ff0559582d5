from copy import deepcopy

import pytest
import torch

from nnunet_ext.network_architectures import SCANeXt
from nnunet_ext.objectives.optimizer import build_optimizer
from nnunet_ext.store.settings import Training
from nnunet_ext.training.half_weights import half_weights
from nnunet_ext.training.update import update_weights

devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])


@devices
@pytest.mark.parametrize("scaled", [True, False])
@pytest.mark.parametrize("kind", ["muon", "adamw", "adam", "sgd"])
def test_an_update_is_torchs_unscaling_clipping_and_step(device, kind, scaled):
    ours = torch.nn.Linear(9, 8).to(device)
    plain, settings = deepcopy(ours), Training(optimizer=kind, lr=0.1)
    optimizer, plain_optimizer = (build_optimizer(layer, settings) for layer in (ours, plain))
    scaler, plain_scaler = (torch.amp.GradScaler(device, 64, growth_interval=2, enabled=scaled) for _ in range(2))
    # Skipped, under the limit of the norm, and over it.
    for size in (torch.inf, 0.1, 30, torch.nan, 0.2, 50, 1):
        x = size * torch.randn(16, 9).to(device)
        scaler.scale(ours(x).sin().sum()).backward()
        was_taken = update_weights(optimizer, scaler if scaled else None, max_norm=12)
        plain_scaler.scale(plain(x).sin().sum()).backward()
        plain_scaler.unscale_(plain_optimizer)
        is_finite = torch.nn.utils.clip_grad_norm_(plain.parameters(), 12).isfinite()
        if is_finite:
            plain_scaler.step(plain_optimizer)
        plain_scaler.update()
        plain_optimizer.zero_grad()
        assert was_taken == is_finite
        assert scaler.state_dict() == plain_scaler.state_dict()
        # Muon's iteration may run in bf16, where a last digit of its input can change the rounding.
        tolerance = {"atol": 2e-3, "rtol": 0} if kind == "muon" else {}
        torch.testing.assert_close(ours.state_dict(), plain.state_dict(), **tolerance)
        plain.load_state_dict(ours.state_dict())


@devices
@pytest.mark.parametrize("checkpointing", [False, True])
def test_weights_cast_together_get_autocasts_gradients(device, checkpointing):
    strides = ((1, 1, 1), (2, 2, 2), (2, 2, 2))
    network = SCANeXt(1, 3, (4, 16, 16), strides, (1, 1), dropout=0, activation_checkpointing=checkpointing).to(device)
    plain, x = deepcopy(network), torch.randn(2, 1, 16, 16, 16).to(device)

    def find_gradients(of):
        with torch.autocast(device, torch.bfloat16):
            loss = of(x).float().square().mean()
        loss.backward()

    find_gradients(plain)
    with half_weights(network, torch.bfloat16):
        find_gradients(network)
    # The coarser head takes no part without deep supervision.
    assert network.decoder.seg_layers[1].weight.grad is None
    found, expected = ([w.grad for w in each.parameters() if w.grad is not None] for each in (network, plain))
    assert [(one.dtype, one.shape) for one in found] == [(torch.float32, one.shape) for one in expected]
    found, expected = (torch.cat([one.flatten() for one in gradients]) for gradients in (found, expected))
    assert torch.dist(found, expected) < 0.02 * expected.norm()
