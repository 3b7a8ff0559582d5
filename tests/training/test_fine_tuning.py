import shlex

import pytest
import torch
from nnunetv2.run.run_training import maybe_load_checkpoint

from nnunet_ext.core.errors import InputError
from nnunet_ext.crossval.jobs import pair_with_plans
from nnunet_ext.objectives.objective import Task
from nnunet_ext.planning.cost import network_for
from nnunet_ext.planning.request import TrainedModel
from nnunet_ext.store.fold_folder import FINAL
from nnunet_ext.training import advice
from nnunet_ext.training.fine_tuning import load_initial_weights, mix_channels
from support.models import write_model
from support.workspace import DATASET, SHORT, call, load_checkpoint

TRAINER = "nnUNetTrainer3DTU"


def plan_like(source, *options):
    settings = [part for setting in SHORT for part in ("--set", setting)]
    return call("nnunet-ext", "plan", "-d", 1, "--like", source, "--name", "tuned", *settings, *options)


def test_every_fold_starts_from_the_weights_that_the_plans_name(workspace, tmp_path):
    checkpoint = write_model(workspace, tmp_path, "3dtu") / "fold_0/checkpoint_final.pth"
    assert f"Every fold starts from {checkpoint}" in plan_like(checkpoint.parents[1])
    # As crossval starts a fold.
    flags = "-tr", TRAINER, "-p", "tuned", "-device", "cpu", "--c"
    assert "Starting from the weights in" in call("nnUNetv2_train", 1, "3d_fullres", 0, *flags)
    trained = workspace.train_briefly(TRAINER, "tuned", fold=1, initial_lr=0).network.state_dict()
    for name, weight in load_checkpoint(checkpoint)["network_weights"].items():
        assert ".seg_layers." in name or torch.equal(trained[name], weight)
    changed = load_checkpoint(checkpoint)
    next(iter(changed["network_weights"].values())).add_(1)
    torch.save(changed, checkpoint)
    with pytest.raises(InputError, match="which has changed"):
        workspace.train_briefly(TRAINER, "tuned", fold=2)


def test_a_fold_from_scratch_does_not_join_one_that_was_fine_tuned_by_hand(workspace, tmp_path):
    workspace.plan("3dtu", *SHORT)
    source = workspace.train_briefly("nnUNetTrainer3DTUMasked", "short").model_folder.fold(0) / FINAL
    first = workspace.trainer(TRAINER, "short")
    maybe_load_checkpoint(first, False, False, str(source))
    first.run_training()
    with pytest.raises(InputError, match="started from trained weights, so this one must too"):
        workspace.train_briefly(TRAINER, "short", fold=1)


@pytest.mark.parametrize("network", ["scanext", "3dtu", "resenc"])
def test_a_model_for_one_channel_answers_two_equal_ones_as_it_did_the_one(preprocessed, tmp_path, network):
    like = TrainedModel.read(write_model(preprocessed, tmp_path, network))
    old, new = (network_for(like.configuration, Task(channels, 3)).eval() for channels in (1, 2))
    old.load_state_dict(load_checkpoint(like.weights.path)["network_weights"])
    load_initial_weights(new, like.configuration["architecture"], like.weights, ["t1", "t2"])
    new.decoder.seg_layers.load_state_dict(old.decoder.seg_layers.state_dict())
    image = torch.randn(1, 1, 8, 16, 16)
    torch.testing.assert_close(new(image.repeat(1, 2, 1, 1, 1))[0], old(image)[0], atol=1e-3, rtol=1e-3)


def test_channels_are_matched_by_name():
    weight = torch.tensor([[1.0, 5.0]])
    assert mix_channels(weight, ["ct", "pet"], ["pet", "ct"]).tolist() == [[5, 1]]
    assert mix_channels(weight, ["mr", "mr"], ["mr", "mr"]).tolist() == [[1, 5]]
    assert mix_channels(weight, ["ct", "pet"], ["pet"]).tolist() == [[10]]
    assert mix_channels(weight, ["ct", "pet"], ["mr"]).tolist() == [[6]]


def test_a_stock_trainer_never_gets_plans_that_it_would_misuse(workspace, tmp_path):
    workspace.plan("3dtu", *SHORT)
    trainers = [TRAINER, "nnUNetTrainer", "nnUNetTrainerSCANeXt"]
    paired = pair_with_plans(DATASET, trainers, ["short"], "3d_fullres")
    assert paired == list(zip(trainers, ["short", "nnUNetPlans", "nnUNetPlans"], strict=True))
    with pytest.raises(InputError, match="short describe 3DTU, which nnUNetTrainer would train under its own name"):
        pair_with_plans(DATASET, ["nnUNetTrainer"], ["short"], "3d_fullres")
    plan_like(write_model(workspace, tmp_path))
    with pytest.raises(InputError, match="for fine-tuning, which nnUNetTrainer_1epoch would ignore"):
        pair_with_plans(DATASET, ["nnUNetTrainer_1epoch"], ["tuned"], "3d_fullres")


def test_the_advice_after_running_out_of_memory_keeps_every_setting(workspace):
    settings = "cells=1", "width=4", "positional_encoding=true", "alpha=0.5", "optimizer=sgd", "lr=0.003", "epochs=7"
    workspace.plan("3dtu", *settings)
    trainer = workspace.trainer("nnUNetTrainer3DTUMasked", "short")
    command = shlex.split(advice.after_running_out_of_memory(trainer.data, Task(1, 3), trainer.device).splitlines()[-1])
    call(*command, "--gpu-memory", 8, "--name", "again")
    old, new = (workspace.plans(name)["configurations"]["3d_fullres"] for name in ("short", "again"))
    assert new == old
