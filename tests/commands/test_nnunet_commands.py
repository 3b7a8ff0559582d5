"""The rest of nnU-Net, on models of ours."""

import json
import shlex
import shutil

import numpy as np
import pytest
import SimpleITK as sitk
import torch

from nnunet_ext.core.errors import InputError
from nnunet_ext.store.fold_folder import FINAL, LATEST
from support.workspace import DATASET, SHORT, Workspace, call, edit_json, load_checkpoint

SCANEXT, MASKED, STOCK = "nnUNetTrainerSCANeXt", "nnUNetTrainer3DTUMasked", "nnUNetTrainer"
ONE_PROCESS = ("-npp", 0, "-nps", 0, "-device", "cpu")


def train(trainer, fold, *options, configuration="3d_fullres", plans="short"):
    return call("nnUNetv2_train", 1, configuration, fold, "-tr", trainer, "-p", plans, "-device", "cpu", *options)


def predict(workspace, trainer, target, *options, runner=call):
    arguments = [
        "-i",
        workspace.raw / "imagesTs",
        "-o",
        target,
        "-d",
        1,
        "-c",
        "3d_fullres",
        "-tr",
        trainer,
        "-p",
        "short",
    ]
    runner("nnUNetv2_predict", *arguments, *ONE_PROCESS, *options)
    return target


def read(path):
    return sitk.GetArrayFromImage(sitk.ReadImage(path))


def probabilities(folder):
    return np.load(folder / "phantom_006.npz")["probabilities"]


@pytest.fixture(scope="module")
def all_trained(preprocessed, tmp_path_factory):
    """Two folds each of two networks of ours and of stock nnU-Net, under one plans file edited by hand."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        workspace = preprocessed.copy_to(tmp_path_factory.mktemp("trained") / "workspace").activate(monkeypatch)
        plans = {**workspace.plans("nnUNetPlans"), "plans_name": "short"}
        training = {"epochs": 2, "iterations_per_epoch": 30, "val_iterations_per_epoch": 1, "lr": 0.01}
        plans["configurations"]["3d_fullres"]["nnunet_ext"] = {"training": training}
        (workspace.preprocessed / "short.json").write_text(json.dumps(plans))
        call("nnunet-ext", "split", "-d", 1, "--group-by", ".+", "--folds", 2)
        workspace.run("nnUNetv2_train", 1, "3d_fullres", 0, "-tr", SCANEXT, "-p", "short", "-device", "cpu", "--npz")
        for trainer, fold in ((SCANEXT, 1), (MASKED, 0), (MASKED, 1)):
            train(trainer, fold, "--npz")
        monkeypatch.setenv("nnUNet_n_proc_DA", "0")
        workspace.train_briefly(STOCK, "short")
    return workspace


@pytest.fixture
def trained(all_trained, tmp_path, monkeypatch):
    return all_trained.copy_to(tmp_path / "workspace").activate(monkeypatch)


def test_an_ensemble_of_folds_segments_unseen_cases(trained, tmp_path):
    for trainer in (SCANEXT, MASKED):
        folder = predict(trained, trainer, tmp_path / trainer, "-f", 0, 1, runner=trained.run)
        found, truth = (read(f / "phantom_006.nii.gz") > 0 for f in (folder, trained.raw / "labelsTs"))
        assert 2 * (found & truth).sum() / (found.sum() + truth.sum()) > 0.7


def test_ours_ensemble_with_each_other_and_with_stock(trained, tmp_path):
    folders = [predict(trained, t, tmp_path / t, "-f", 0, "--save_probabilities") for t in (SCANEXT, MASKED, STOCK)]
    call("nnUNetv2_ensemble", "-i", *folders, "-o", tmp_path / "ensemble", "-np", 1, "--save_npz")
    expected = np.mean([probabilities(folder) for folder in folders], axis=0)
    np.testing.assert_allclose(probabilities(tmp_path / "ensemble"), expected, atol=1e-5)


def test_the_best_configuration_is_found_and_its_postprocessing_applies(trained, tmp_path):
    arguments = ["-c", "3d_fullres", "-tr", SCANEXT, MASKED, "-p", "short", "-f", 0, 1, "-np", 1]
    call("nnUNetv2_find_best_configuration", 1, *arguments)
    information = json.loads((trained.results / "inference_information.json").read_text())
    assert len(information["all_results"]) == 3
    folder, recipe = predict(trained, SCANEXT, tmp_path / "in", "-f", 0), information["best_model_or_ensemble"]
    call(
        "nnUNetv2_apply_postprocessing",
        "-i",
        folder,
        "-o",
        tmp_path / "out",
        "-pp_pkl_file",
        recipe["postprocessing_file"],
        "-np",
        1,
    )
    assert read(tmp_path / "out" / "phantom_006.nii.gz").any()


def test_an_exported_model_predicts_the_same_elsewhere(trained, tmp_path, monkeypatch):
    expected = predict(trained, SCANEXT, tmp_path / "here", "-f", 0, 1, "--save_probabilities")
    call(
        "nnUNetv2_export_model_to_zip",
        "-d",
        1,
        "-o",
        tmp_path / "m.zip",
        "-c",
        "3d_fullres",
        "-tr",
        SCANEXT,
        "-p",
        "short",
        "-f",
        0,
        1,
    )
    Workspace(tmp_path / "elsewhere").activate(monkeypatch)
    call("nnUNetv2_install_pretrained_model_from_zip", tmp_path / "m.zip")
    found = predict(trained, SCANEXT, tmp_path / "there", "-f", 0, 1, "--save_probabilities")
    np.testing.assert_array_equal(probabilities(found), probabilities(expected))


def test_val_repeats_the_validation_and_leaves_the_checkpoint(trained):
    fold = trained.model(SCANEXT) / "fold_0"
    summary, weights = (
        json.loads((fold / "validation/summary.json").read_text()),
        (fold / FINAL).read_bytes(),
    )
    shutil.rmtree(fold / "validation")
    train(SCANEXT, 0, "--val")
    assert json.loads((fold / "validation/summary.json").read_text())["foreground_mean"] == summary["foreground_mean"]
    assert (fold / FINAL).read_bytes() == weights


def test_c_continues_fold_all(workspace):
    workspace.plan("scanext", *SHORT)
    trainer = workspace.train_briefly(SCANEXT, "short", fold="all")
    fold = workspace.model(SCANEXT) / "fold_all"
    (fold / FINAL).rename(fold / LATEST)
    output = train(SCANEXT, "all", "--c")
    assert "Epoch 1" in output
    assert "Epoch 0" not in output
    losses = load_checkpoint(fold / FINAL)["logging"]["train_losses"]
    assert losses[:-1] == trainer.logger.get_value("train_losses", None)
    assert len(list(fold.glob("validation/*.nii.gz"))) == 6


@pytest.mark.parametrize("trainer", [SCANEXT, MASKED])
def test_like_fine_tunes_for_other_classes(trained, trainer, monkeypatch):
    source = shutil.move(trained.model(trainer), trained.root)
    edit_json(trained.preprocessed / "dataset.json", lambda content: content["labels"].update(extra=3))
    settings = ["epochs=1", "iterations_per_epoch=1", "lr=1e-9", "patch_size=8,16,8"]
    output = call(
        "nnunet-ext", "plan", "-d", DATASET, "--like", source, "--name", "tuned", *(f"--set={s}" for s in settings)
    )
    monkeypatch.setattr("nnunet_ext.training.trainer.nnUNetTrainerExt.perform_actual_validation", lambda *_: None)
    command = shlex.split(output.splitlines()[-1])
    call(*command, "-device", "cpu")
    before = load_checkpoint(f"{source}/fold_0/{FINAL}")["network_weights"]
    after = load_checkpoint(next(trained.results.glob(f"*__tuned__*/fold_0/{FINAL}")))["network_weights"]
    assert len(after["decoder.seg_layers.0.weight"]) == 4
    torch.testing.assert_close(*({k: v for k, v in w.items() if "seg_layers" not in k} for w in (before, after)))


def test_the_cascade_trains_both_stages(workspace):
    def add_cascade(plans):
        configurations = plans["configurations"]
        coarse = {"spacing": [1.5] * 3, "median_image_size_in_voxels": [11, 16, 11], "next_stage": "3d_cascade_fullres"}
        configurations["3d_lowres"] = {
            **configurations["3d_fullres"],
            **coarse,
            "data_identifier": "nnUNetPlans_3d_lowres",
        }
        configurations["3d_cascade_fullres"] = {"inherits_from": "3d_fullres", "previous_stage": "3d_lowres"}

    edit_json(workspace.preprocessed / "nnUNetPlans.json", add_cascade)
    for network, trainer in (("scanext", SCANEXT), ("3dtu", MASKED)):
        workspace.plan(network, *SHORT, name=network)
        with pytest.raises(InputError, match="lacks the first stage's prediction of phantom_000"):
            workspace.train_briefly(trainer, network, "3d_cascade_fullres", fold="all")
        train(trainer, "all", configuration="3d_lowres", plans=network)
        stage_two = workspace.train_briefly(trainer, network, "3d_cascade_fullres", num_iterations_per_epoch=6)
        assert stage_two.num_input_channels == 3
        assert np.isfinite(stage_two.logger.get_value("train_losses", 0))
