import json
import re
import shlex
import shutil

import pytest

from nnunet_ext.core.errors import InputError
from nnunet_ext.data.phantoms import write_phantom_dataset
from nnunet_ext.store.settings import read_settings
from support.workspace import call, edit_json


def configuration(workspace, name="short"):
    return workspace.plans(name)["configurations"]["3d_fullres"]


def test_settings_reach_the_plans_and_the_data_is_reused(workspace):
    before = set(workspace.preprocessed.iterdir())
    output = workspace.plan(
        "scanext", "epochs=7", "optimizer=SGD", "patch_size=16x16x16", "batch_size=3", "window=[2, 2, 2]"
    )
    planned = configuration(workspace)
    assert set(workspace.preprocessed.iterdir()) - before == {workspace.preprocessed / "short.json"}
    assert (planned["patch_size"], planned["batch_size"]) == ([16, 16, 16], 3)
    assert planned["data_identifier"] == "nnUNetPlans_3d_fullres"
    assert planned["architecture"]["arch_kwargs"]["window"] == [2, 2, 2]
    training = read_settings(planned).training
    assert (training.epochs, training.optimizer, training.lr, training.weight_decay) == (7, "sgd", 0.01, 3e-5)
    assert re.search(r"[\d.]+M parameters, [\d.]+ GMACs per patch, expected GPU memory [\d.]+ GB", output)
    expected = "nnUNetv2_train Dataset001_Phantoms 3d_fullres 0 -tr nnUNetTrainerSCANeXt -p short"
    assert output.splitlines()[-1].startswith(expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--network scanext --set epoch=3", "Did you mean epochs. Allowed: .*batch_size"),
        ("--network scanext --set cells=3", "Unknown setting 'cells'"),
        ("--network scanext --set epochs", "has no value"),
        ("--network scanext --set epochs=1 --set epochs=2", "given twice"),
        ("--network scanext --set epochs=0", "use a whole number from 1"),
        ("--network scanext --set lr=nan", "use auto, or above 0"),
        ("--network scanext --set optimizer=lion", "use muon, adamw, adam or sgd"),
        ("--network scanext --set mirror_axes=3", "axes from 0 to 2"),
        ("--network scanext --set patch_size=16,16", "use three sizes"),
        ("--network scanext --set patch_size=30,48,32", "axis 0 must be a multiple of 8; nearest are 24 and 32"),
        ("--network scanext --set large_kernels=4", "odd sizes"),
        ("--network 3dtu --set token_width=100", "a multiple of 15"),
        ("--network vit", "takes scanext, 3dtu, unet, resenc"),
        ("--network 3dtu --preset huge", "takes tiny, base, large, paper"),
        ("--network 3dtu --name a__b", "joined by single"),
        ("--network 3dtu --name ../b", "is not allowed"),
        ("--network 3dtu --name nnUNetPlans", "choose another --name"),
        ("--network 3dtu --name splits_final", "choose another --name"),
        ("--network 3dtu -c 2d", "use 3d_fullres"),
        ("--network 3dtu --gpu-memory 0", "above 0"),
        ("--like .", "is not a trained model"),
    ],
)
def test_a_mistake_gets_one_line_and_writes_nothing(workspace, arguments, message):
    before = {path: path.read_bytes() for path in workspace.preprocessed.glob("*.json")}
    with pytest.raises(InputError, match=message) as raised:
        call("nnunet-ext", "plan", "-d", 1, *shlex.split(arguments))
    assert "\n" not in str(raised.value)
    assert {path: path.read_bytes() for path in workspace.preprocessed.glob("*.json")} == before


def test_an_error_ends_the_command_without_a_traceback(workspace):
    result = workspace.run("nnunet-ext", "plan", "-d", 7, "--network", "3dtu", check=False)
    assert (result.returncode, result.stderr) == (
        1,
        "No dataset 7 in nnU-Net's folders; they hold: Dataset001_Phantoms.\n",
    )


def test_a_budget_that_nothing_fits_names_the_smallest_that_does(workspace):
    with pytest.raises(InputError, match="Nothing fits") as raised:
        workspace.plan("3dtu", options=["--gpu-memory", 0.1])
    smallest = float(re.search(r"--gpu-memory ([\d.]+),", str(raised.value))[1])
    assert "Wrote" in workspace.plan("3dtu", options=["--gpu-memory", smallest])
    with pytest.raises(InputError, match="Nothing fits"):
        workspace.plan("3dtu", options=["--gpu-memory", smallest - 0.1])


def test_plans_with_results_never_change(workspace):
    workspace.plan("3dtu", "epochs=5")
    workspace.plan("3dtu", "epochs=6")
    workspace.train_briefly("nnUNetTrainer3DTU", "short")
    before = workspace.plans()
    workspace.plan("3dtu", "epochs=6")
    with pytest.raises(InputError, match=r"have results .*epochs 6 -> 7"):
        workspace.plan("3dtu", "epochs=7")
    assert workspace.plans() == before


@pytest.mark.parametrize(
    ("network", "setting", "argument", "expected"),
    [
        ("scanext", "dual_attention=false", "dual_attention", False),
        ("scanext", "depthwise_module=false", "depthwise_module", False),
        ("3dtu", "cnn=false", "conv_stages", 0),
        ("3dtu", "transformer=false", "cells", 0),
        ("3dtu", "unet_decoder=false", "unet_decoder", False),
        ("3dtu", "positional_encoding=true", "positional_encoding", True),
        ("3dtu", "cells=9", "cells", 9),
    ],
)
def test_each_ablation_is_one_setting(workspace, network, setting, argument, expected):
    workspace.plan(network, setting)
    assert configuration(workspace)["architecture"]["arch_kwargs"][argument] == expected


def test_mask_settings_reach_the_loss(workspace):
    workspace.plan("3dtu", "alpha=0.6", "mask_size=1,4,4")
    trainer = workspace.trainer("nnUNetTrainer3DTUMasked", "short")
    trainer.initialize()
    assert (trainer.loss.loss.alpha, trainer.objective.settings.mask_size) == (0.6, (1, 4, 4))


@pytest.mark.parametrize(
    ("network", "planner", "name"),
    [("unet", None, "nnUNetPlans"), ("resenc", "nnUNetPlannerResEncM", "nnUNetResEncUNetMPlans")],
)
def test_baselines_are_nnunets_own_networks(workspace, network, planner, name):
    if planner:
        call("nnUNetv2_plan_experiment", "-d", 1, "-pl", planner)
    workspace.plan(network, preset="base")
    assert configuration(workspace)["architecture"] == configuration(workspace, name)["architecture"]


def test_a_raw_dataset_is_preprocessed_once_per_way_of_preprocessing(empty_workspace, monkeypatch):
    workspace = empty_workspace
    monkeypatch.setenv("nnUNet_n_proc_DA", "0")
    write_phantom_dataset(workspace.raw, 5, 0, shape=(6, 24, 24), spacing=(5, 1, 1))
    edit_json(workspace.raw / "dataset.json", lambda content: content.update(channel_names={"0": "CT"}))
    workspace.plan("scanext", name="first")
    workspace.plan("3dtu", name="second")
    workspace.plan("3dtu", "normalization=zscore", name="third")
    first, second, third = (configuration(workspace, name) for name in ("first", "second", "third"))
    assert first["data_identifier"] == second["data_identifier"] != third["data_identifier"]
    assert (first["normalization_schemes"], third["normalization_schemes"]) == (
        ["CTNormalization"],
        ["ZScoreNormalization"],
    )
    assert not list(workspace.preprocessed.glob("partial*"))
    assert workspace.train_briefly("nnUNetTrainerSCANeXt", "first").current_epoch == 1
    shutil.copy(workspace.raw / "labelsTr/phantom_000.nii.gz", workspace.raw / "labelsTr/phantom_001.nii.gz")
    workspace.plan("3dtu", "normalization=zscore", name="corrected")
    assert configuration(workspace, "corrected")["data_identifier"] != third["data_identifier"]


def test_settings_from_a_later_release_or_edited_wrongly_are_named():
    with pytest.raises(InputError, match="format 99"):
        read_settings({"nnunet_ext": {"format_version": 99}})
    with pytest.raises(InputError, match=r"training\.epochs is 'many'"):
        read_settings(json.loads('{"nnunet_ext": {"training": {"epochs": "many"}}}'))
