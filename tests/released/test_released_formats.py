"""What each released format stored still opens, whole. `make_archive.py` made the archives with those releases."""

import json
from functools import partialmethod

import pytest
import torch
from nnunetv2.run.run_training import maybe_load_checkpoint

from nnunet_ext.core.errors import InputError
from nnunet_ext.inference import Predictor
from nnunet_ext.network_architectures import SCANeXt
from nnunet_ext.store.settings import FORMAT_VERSION
from support.archives import PREDICTORS, assert_predicts_as_released, restore_archive
from support.workspace import call, load_checkpoint

FINISHED = [
    ("nnUNetTrainerSCANeXt", "finished_scanext"),
    ("nnUNetTrainer3DTU", "finished_3dtu"),
    ("nnUNetTrainer3DTUMasked", "finished_3dtu"),
    ("nnUNetTrainerExt", "finished_unet"),
]
STOPPED = [("nnUNetTrainerSCANeXt", "stopped_scanext"), ("nnUNetTrainerExt", "stopped_unet")]


@pytest.fixture(params=[1, 3], ids="format {}".format)
def archive(request, workspace, tmp_path):
    """The archive's folder. Its plans and models are in the workspace too, as after an upgrade."""
    return restore_archive(request.param, workspace, tmp_path)


def train(trainer, plans, fold, *flags):
    return call("nnUNetv2_train", 1, "3d_fullres", fold, "-tr", trainer, "-p", plans, "-device", "cpu", *flags)


@pytest.mark.parametrize("predictor", PREDICTORS)
@pytest.mark.parametrize(("trainer", "plans"), FINISHED)
def test_a_released_model_predicts_the_same(workspace, archive, trainer, plans, predictor):
    assert_predicts_as_released(predictor, workspace.model(trainer, plans), archive)


@pytest.mark.parametrize(("trainer", "plans"), STOPPED)
def test_a_fold_stopped_within_an_epoch_ends_as_it_did_in_its_release(workspace, archive, trainer, plans):
    assert "Going on from checkpoint_latest.pth" in train(trainer, plans, 0, "--c")
    assert_predicts_as_released("ours", workspace.model(trainer, plans), archive)


@pytest.mark.parametrize(("trainer", "plans"), FINISHED)
def test_released_weights_start_a_new_fold(workspace, archive, trainer, plans):
    model = workspace.model(trainer, plans)
    released = model / "fold_0/checkpoint_final.pth"
    started = workspace.trainer(trainer, plans, fold=1)
    maybe_load_checkpoint(started, False, False, str(released))
    for name, weight in load_checkpoint(released)["network_weights"].items():
        assert ".seg_layers." in name or torch.equal(started.network.state_dict()[name], weight)


def test_a_released_model_gains_a_fold_and_its_plans_spell_out_what_it_was_trained_with(workspace, archive):
    model = workspace.model("nnUNetTrainerSCANeXt", "finished_scanext")
    workspace.train_briefly("nnUNetTrainerSCANeXt", "finished_scanext", fold=1)
    configuration = json.loads((model / "plans.json").read_text())["configurations"]["3d_fullres"]
    assert configuration["nnunet_ext"]["format_version"] == FORMAT_VERSION
    assert configuration["nnunet_ext"]["training"]["betas"] == [0.9, 0.95]
    assert configuration["architecture"]["arch_kwargs"]["window_head_size"] == 16
    assert list(Predictor(model, device="cpu").models[0].networks) == [0, 1]


def test_the_command_that_made_released_plans_can_be_run_again(workspace, archive):
    schedule = "epochs=1", "iterations_per_epoch=80", "batch_size=2", "lr=0.01"
    workspace.plan("3dtu", "width=4", "token_width=30", "cells=1", *schedule, name="finished_3dtu")
    trainer = workspace.trainer("nnUNetTrainer3DTU", "finished_3dtu", fold=1)
    assert trainer.num_epochs == 1
    assert workspace.plans("finished_3dtu") == json.loads((archive / "preprocessed/finished_3dtu.json").read_text())
    stored_optimizer = trainer.settings.training.optimizer
    optimizer = {"adamw": "muon", "muon": "adamw"}[stored_optimizer]
    with pytest.raises(InputError, match=f"optimizer {stored_optimizer} -> {optimizer}"):
        workspace.plan(
            "3dtu", "width=4", "token_width=30", "cells=1", f"optimizer={optimizer}", *schedule, name="finished_3dtu"
        )


def test_a_released_model_does_not_follow_later_defaults(workspace, archive, monkeypatch):
    constructor = SCANeXt.__init__
    monkeypatch.setattr(SCANeXt, "__init__", partialmethod(constructor, window_head_size=8, channel_head_size=8))
    for predictor in PREDICTORS:
        assert_predicts_as_released(predictor, workspace.model(*FINISHED[0]), archive)
