"""The CUDA step. These need values, from a GPU or from the dry run's --values."""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from nnunet_ext.compat.release import IS_NNUNET_2_8
from nnunet_ext.core.graph import GraphRefused, checked_graph
from nnunet_ext.inference import Predictor
from nnunet_ext.store.fold_folder import FINAL, LATEST
from nnunet_ext.training import replay
from support.models import read
from support.workspace import CUDA, call, edit_json, log_of, use_labels

pytestmark = pytest.mark.cuda
SMALL = ("epochs=2", "iterations_per_epoch=10", "val_iterations_per_epoch=6", "batch_size=2", "patch_size=8,16,16")
SMALL_NETWORKS = {"scanext": ("depths=1", "dropout=0.1"), "3dtu": ("cells=1", "dropout=0.1"), "unet": ()}
TRAINERS = {"scanext": "nnUNetTrainerSCANeXt", "3dtu": "nnUNetTrainer3DTUMasked", "unet": "nnUNetTrainerExt"}


@pytest.fixture(autouse=True)
def uncompiled(monkeypatch):
    monkeypatch.setenv("nnUNet_compile", "false")
    monkeypatch.setenv("nnUNet_n_proc_DA", "0")


def plan(workspace, network, *settings):
    by_key = {setting.partition("=")[0]: setting for setting in (*SMALL, *SMALL_NETWORKS[network], *settings)}
    workspace.plan(network, *by_key.values())


def started(workspace, network):
    trainer = workspace.trainer(TRAINERS[network], "short", device=CUDA)
    # Low enough that no step overflows by chance.
    trainer.grad_scaler = trainer.grad_scaler and torch.amp.GradScaler(init_scale=256, growth_interval=7)
    trainer.on_train_start()
    trainer.on_train_epoch_start()
    return trainer


def take_steps(trainer, count, spoiled=()):
    losses = []
    for step in range(count):
        batch = next(trainer.dataloader_train)
        if step in spoiled:
            batch["data"][0, 0, 0, 0, 0] = torch.nan
        losses.append(trainer.train_step(batch)["loss"])
    return torch.stack(losses)


def weights(trainer):
    return torch.cat([weight.detach().flatten() for weight in trainer.network.parameters()])


def assert_same_progress(found, expected, start):
    assert torch.dist(found, expected) < 0.1 * torch.dist(expected, start)


@pytest.mark.parametrize(
    ("network", "settings"),
    [
        ("scanext", []),
        ("3dtu", []),
        ("3dtu", ["activation_checkpointing=true", "dropout=0"]),
        ("3dtu", ["norm=batch", "optimizer=adam", "precision=bf16"]),
        ("unet", ["optimizer=sgd", "precision=fp32"]),
    ],
)
def test_replays_follow_the_rate_dropout_mask_and_skips_of_ordinary_steps(workspace, monkeypatch, network, settings):
    plan(workspace, network, *settings)
    replayed = started(workspace, network)
    start, found = weights(replayed), take_steps(replayed, 20, spoiled=[0, 9])
    assert replayed.replayer.is_replaying("training")
    monkeypatch.setattr(replay, "WARM_UP_STEPS", 1000)
    ordinary = started(workspace, network)
    torch.testing.assert_close(found, take_steps(ordinary, 20, spoiled=[0, 9]), rtol=0.02, atol=0, equal_nan=True)
    assert_same_progress(weights(replayed), weights(ordinary), start)
    assert replayed.guard.skipped == ordinary.guard.skipped == 2
    if replayed.grad_scaler:
        # Halved for each of the two skips, and doubled after each seven good steps in a row.
        assert replayed.grad_scaler.get_scale() == ordinary.grad_scaler.get_scale() == 256
    # The schedule has reached zero. A graph that kept the rate of its capture would still move the weights.
    finished = weights(replayed)
    take_steps(replayed, 1)
    assert torch.equal(weights(replayed), finished)


def test_dropout_in_recomputed_blocks_is_not_replayed(workspace):
    """AdamW's first steps hardly depend on the gradients' sizes, so the comparison of a replay would let it through."""
    plan(workspace, "3dtu", "activation_checkpointing=true", "optimizer=adamw")
    trainer = started(workspace, "3dtu")
    take_steps(trainer, 5)
    assert not trainer.replayer.is_replaying("training")
    assert "could not repeat the masks of dropout" in log_of(trainer)


def test_a_run_that_is_resumed_replays_again_and_ends_as_one_left_alone(workspace):
    plan(workspace, "3dtu", "precision=fp32", "optimizer=sgd")
    start = weights(started(workspace, "3dtu"))
    whole = workspace.trainer(TRAINERS["3dtu"], "short", device=CUDA, save_every=1)
    whole.on_train_end = whole.checkpoint_writer.wait
    whole.run_training()
    resumed = workspace.trainer(TRAINERS["3dtu"], "short", device=CUDA)
    resumed.load_checkpoint(str(Path(whole.output_folder, LATEST)))
    assert (resumed.current_epoch, type(resumed.optimizer.param_groups[0]["lr"])) == (1, float)
    resumed.run_training()
    assert_same_progress(weights(resumed), weights(whole), start)
    for kind in ("training", "validation"):
        assert f"Replaying the {kind} step" in log_of(resumed)
    for key in ("val_losses", "mean_fg_dice"):
        assert resumed.logger.get_value(key, 1) == pytest.approx(whole.logger.get_value(key, 1), abs=0.01)


def test_a_fold_that_the_cpu_began_with_sgd_goes_on_as_a_graph(workspace):
    plan(workspace, "unet", "optimizer=sgd")
    on_cpu = workspace.train_briefly(TRAINERS["unet"], "short")
    trainer = workspace.trainer(TRAINERS["unet"], "short", device=CUDA, num_iterations_per_epoch=20)
    trainer.load_checkpoint(str(Path(on_cpu.output_folder, FINAL)))
    trainer.run_training()
    assert "Replaying the training step" in log_of(trainer)


@pytest.mark.parametrize("warm_up", [3, 1000], ids=["replayed", "ordinary"])
@pytest.mark.parametrize(
    ("network", "labels", "settings"),
    [
        ("scanext", "ignore", ["precision=bf16"]),
        ("3dtu", "ignore", ["precision=fp32", "augmentation=3dtu"]),
        ("unet", "regions and ignore", ["optimizer=sgd"]),
    ],
)
def test_no_step_waits_for_the_device(workspace, monkeypatch, network, labels, settings, warm_up):
    monkeypatch.setattr(replay, "WARM_UP_STEPS", warm_up)
    use_labels(workspace, labels)
    plan(workspace, network, *settings)
    trainer = started(workspace, network)
    take_steps(trainer, 6)
    assert trainer.replayer.is_replaying("training") == (warm_up == 3)
    torch.cuda.set_sync_debug_mode("error")
    try:
        # Past the divergence guard's first count.
        losses = take_steps(trainer, 20)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert losses.isfinite().all()


def test_a_layer_that_is_frozen_between_epochs_stays_as_it_is(workspace):
    plan(workspace, "unet")
    trainer = started(workspace, "unet")
    take_steps(trainer, 6)
    frozen = next(trainer.network.parameters()).requires_grad_(False)
    before = frozen.clone()
    trainer.on_train_epoch_start()
    take_steps(trainer, 6)
    assert torch.equal(frozen, before)
    assert log_of(trainer).count("Replaying the training step") == 2


def test_a_setting_of_the_optimiser_takes_effect_at_the_next_step(workspace):
    plan(workspace, "unet")
    trainer = started(workspace, "unet")
    take_steps(trainer, 6)
    group = trainer.optimizer.param_groups[0]
    before = group["params"][0].norm()
    group["weight_decay"] = 100
    take_steps(trainer, 1)
    assert group["params"][0].norm().item() == pytest.approx(before.item() * (1 - 100 * group["lr"]), rel=0.02)


class LossOfAScript(torch.nn.Module):
    def __init__(self, trainer):
        super().__init__()
        self.inner, self.read_step = trainer.loss, lambda: trainer.state.step

    def forward(self, *arguments):
        return self.inner(*arguments) * (self.read_step() < 7)


def test_a_scripts_own_loss_is_run_at_every_step(workspace):
    plan(workspace, "unet")
    trainer = started(workspace, "unet")
    trainer.loss = LossOfAScript(trainer)
    assert take_steps(trainer, 9).bool().tolist() == [True] * 7 + [False] * 2
    assert log_of(trainer).count("without a CUDA graph, as LossOfAScript runs Python code") == 1


def test_nnunets_own_optimiser_trains_with_a_graph_only_if_it_is_fused(workspace):
    plan(workspace, "unet")
    trainer = started(workspace, "unet")
    trainer.optimizer, trainer.lr_scheduler = nnUNetTrainer.configure_optimizers(trainer)
    start = weights(trainer)
    assert take_steps(trainer, 6, spoiled=[2])[3:].isfinite().all()
    assert not torch.equal(weights(trainer), start)
    # nnU-Net 2.9 uses the fused SGD.
    rejection = "without a CUDA graph, as SGD is neither our Muon nor one of torch's fused optimisers"
    assert (rejection if IS_NNUNET_2_8 else "Replaying the training step") in log_of(trainer)
    if not IS_NNUNET_2_8:
        trainer.optimizer = torch.optim.SGD(trainer.network.parameters(), 0.01)
        assert take_steps(trainer, 2).isfinite().all()
        assert rejection in log_of(trainer)


@pytest.mark.parametrize("fault", ["differed in loss", "differed in the total", "could not be captured", "no faster"])
def test_a_graph_that_fails_its_check_is_refused_and_changes_nothing(monkeypatch, replays_count_as_faster, fault):
    total = torch.ones(100, device=CUDA)

    def work(inputs, loss_factor=1, step=1):
        total.add_(inputs[0] * step)
        if fault == "could not be captured":
            total.sum().item()
        return {"loss": inputs[0].sum() * loss_factor}

    def capturable(inputs):
        return work(inputs, 1 + (fault == "differed in loss"), 1 + (fault == "differed in the total"))

    if fault == "no faster":
        monkeypatch.setattr("nnunet_ext.core.graph._seconds", replays_count_as_faster)
        real_replay = torch.cuda.CUDAGraph.replay
        monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: (time.sleep(0.2), real_replay(graph)))
    with pytest.raises(GraphRefused, match=fault):
        checked_graph(work, capturable, [torch.ones_like(total)], {"the total": [total]}, None)
    assert total.tolist() == [1] * 100
    assert torch.rand(9, device=CUDA).max() < 1


@pytest.mark.filterwarnings("error")
def test_another_thread_may_synchronise_while_a_graph_is_checked():
    total = torch.ones(100, device=CUDA)
    values = []

    def work(inputs):
        if not values:
            with ThreadPoolExecutor(1) as pool:
                values.append(pool.submit(lambda: total.cpu().sum().item()).result())
        return {"loss": inputs[0].sum()}

    assert checked_graph(work, work, [total], {}, None)
    assert (values, torch.cuda.get_sync_debug_mode()) == ([100], 0)


def test_the_headline_commands_learn_and_predict(workspace, tmp_path):
    settings = {"epochs": 1, "iterations_per_epoch": 60, "val_iterations_per_epoch": 6}
    edit_json(
        workspace.preprocessed / "nnUNetPlans.json",
        lambda plans: plans["configurations"]["3d_fullres"].update(nnunet_ext={"training": settings}),
    )
    assert "Replaying the training step" in call("nnUNetv2_train", 1, "3d_fullres", 0, "-tr", TRAINERS["scanext"])
    predictor = Predictor(workspace.model(TRAINERS["scanext"], "nnUNetPlans"), device="cuda")
    assert not predictor.predict_folder(workspace.raw / "imagesTs", tmp_path / "out")
    for truth in (workspace.raw / "labelsTs").iterdir():
        found, expected = read(tmp_path / "out" / truth.name) > 0, read(truth) > 0
        assert 2 * (found & expected).sum() / (found.sum() + expected.sum()) > 0.7
