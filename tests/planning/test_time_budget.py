"""A fold's time decides its sizes and steps, once."""

import json
import re
import shlex
from math import prod
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nnunet_ext.core.errors import InputError
from nnunet_ext.data.phantoms import write_phantom_dataset
from nnunet_ext.objectives.schedule import stage_shares
from nnunet_ext.planning.recipe import RecipeRule
from nnunet_ext.planning.request import make_request
from nnunet_ext.planning.time_budget import FIXED_SECONDS, Pace, TimeFitter
from nnunet_ext.store.fold_folder import FINAL, LATEST
from nnunet_ext.store.settings import read_settings
from nnunet_ext.training.timing import Rehearsal
from support.workspace import CUDA, LABEL_FORMS, call, edit_json, log_of, use_labels

TRAINER = "nnUNetTrainer3DTU"


def seconds_of_a_step(configuration, speed):
    """A made-up machine, on which a step costs its voxels times the square of the network's width."""
    training = read_settings(configuration).training
    mean_share = sum(a * b for a, b in zip(stage_shares(training), (*training.patch_growth, 1), strict=True))
    width = configuration["architecture"]["arch_kwargs"]["features_per_stage"][0]
    return mean_share * prod(configuration["patch_size"]) * configuration["batch_size"] * width**2 / speed


def fitted(minutes, speed=1e8, settings=(), voxels_in_memory=1e9, device="cpu", prediction=0):
    request = make_request("3dtu", assignments=settings, minutes=minutes)
    configuration = {
        "patch_size": list(request.layout.patch_size or (128, 128, 128)),
        "batch_size": request.layout.batch_size or 2,
        "spacing": [1, 1, 1],
        "median_image_size_in_voxels": [128, 128, 128],
        "nnunet_ext": request.settings.model_dump(mode="json"),
    }
    return TimeFitter(
        configuration,
        request.family,
        cases=10,
        recipe_for=lambda sized: RecipeRule(100, (0, 1, 2)),
        fits_memory=lambda sized: prod(sized["patch_size"]) <= voxels_in_memory,
        timer=lambda sized, seconds, is_final: Pace(seconds_of_a_step(sized, speed), 0, prediction, 0),
        device_type=device,
        compiles=device == "cuda",
    ).fit(lambda: 0)


@given(st.sampled_from([2, 30, 600]), st.sampled_from([3e7, 1e9, 1e11]), st.sampled_from(["cpu", "cuda"]))
def test_the_steps_fill_the_time_and_more_time_never_gives_a_smaller_model(minutes, speed, device):
    sized, longer = (fitted(time, speed, device=device) for time in (minutes, 3 * minutes))
    training_seconds = read_settings(sized).training.steps * seconds_of_a_step(sized, speed)
    assert training_seconds + FIXED_SECONDS == pytest.approx(60 * minutes, rel=0.05)
    assert seconds_of_a_step(longer, speed) >= seconds_of_a_step(sized, speed)


def test_what_the_user_set_and_the_cards_memory_are_kept_to():
    sized = fitted(100, settings=["patch_size=32,32,32", "batch_size=5", "width=12", "patch_growth=none"])
    assert (sized["patch_size"], sized["batch_size"], read_settings(sized).training.patch_growth) == ([32] * 3, 5, ())
    assert sized["architecture"]["arch_kwargs"]["features_per_stage"][0] == 12
    whole = fitted(600, 1e12)
    assert (prod(whole["patch_size"]), whole["batch_dice"], sized["batch_dice"]) == (128**3, False, True)
    assert 100_000 < prod(fitted(600, 1e12, voxels_in_memory=400_000, device="cuda")["patch_size"]) <= 400_000


def test_the_final_validation_is_paid_for_at_its_own_pace():
    fixed = ["patch_size=64,64,64", "batch_size=2", "width=8", "patch_growth=none", "mirror_axes=none"]
    free, paid = (fitted(10, settings=fixed, prediction=seconds) for seconds in (0, 4))
    fewer_steps = read_settings(free).training.steps - read_settings(paid).training.steps
    # Two cases of 27 tiles, at 2 s a tile.
    assert fewer_steps * seconds_of_a_step(free, 1e8) == pytest.approx(108, rel=0.05)


def test_too_little_time_is_refused_with_a_time_that_would_do():
    with pytest.raises(InputError, match="too few") as refusal:
        fitted(1, speed=1e5)
    assert fitted(int(re.findall(r"--minutes (\d+)", str(refusal.value))[0]), speed=1e5)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("plan --network 3dtu --minutes 0", "give 0.5 to"),
        ("plan --network 3dtu --minutes nan", "give 0.5 to"),
        ("plan --network 3dtu --minutes 5 --set epochs=3", "epochs cannot be set"),
        ("crossval --minutes 5 -tr nnUNetTrainer", "cannot keep to --minutes"),
        ("crossval --minutes 5 -p nnUNetPlans", "makes its own plans"),
    ],
)
def test_a_budget_that_cannot_be_kept_is_refused(workspace, line, message):
    with pytest.raises(InputError, match=message):
        call("nnunet-ext", *line.split(), "-d", 1)


@pytest.mark.parametrize("form", LABEL_FORMS)
def test_plans_are_made_for_every_form_of_labels(workspace, form):
    use_labels(workspace, form)
    workspace.plan("3dtu", options=["--minutes", 5])
    plans = json.loads((workspace.preprocessed / "short.json").read_text())
    assert read_settings(plans["configurations"]["3d_fullres"]).time_budget.minutes == 5


@pytest.fixture
def timings(workspace, monkeypatch):
    """Each timing finds the machine slower."""
    taken = []

    def pace(self, configuration, seconds, is_final):
        taken.append(is_final)
        return Pace(0.5 + 0.05 * len(taken), 0, 0, 0)

    monkeypatch.setattr(Rehearsal, "_pace", pace)
    workspace.plan("3dtu", options=["--minutes", 0.5])
    return taken


def test_the_first_fold_to_start_decides_for_all_and_a_resumed_run_is_exact(workspace, timings):
    def weights(trainer):
        trainer.run_training()
        return torch.cat([weight.flatten() for weight in trainer.network.parameters()])

    first, second = (workspace.trainer(TRAINER, "short", fold=fold, save_every=1) for fold in (0, 1))
    assert first.data.configuration == second.data.configuration
    first.on_train_end = first.checkpoint_writer.wait
    expected, resumed = weights(first), workspace.trainer(TRAINER, "short")
    resumed.load_checkpoint(str(Path(resumed.output_folder, LATEST)))
    assert resumed.current_epoch == first.num_epochs - 1 > 0
    assert torch.equal(weights(resumed), expected)
    assert timings.count(True) == 1
    workspace.plan("3dtu", options=["--minutes", 0.5])
    with pytest.raises(InputError, match=r"would change \(minutes 0.5 -> 1"):
        workspace.plan("3dtu", options=["--minutes", 1])
    edit_json(
        workspace.preprocessed / "short.json",
        lambda plans: plans["configurations"]["3d_fullres"]["nnunet_ext"]["time_budget"].update(minutes=9),
    )
    with pytest.raises(InputError, match=r"minutes 0.5 -> 9"):
        workspace.trainer(TRAINER, "short", fold=2)


def test_plans_that_changed_before_any_checkpoint_are_timed_again(workspace, timings):
    before = workspace.trainer(TRAINER, "short").settings.training.steps
    workspace.plan("3dtu", options=["--minutes", 5])
    assert workspace.trainer(TRAINER, "short").settings.training.steps > 5 * before


@pytest.mark.cuda
def test_a_gpu_is_timed_with_its_graphs(workspace, monkeypatch):
    monkeypatch.setenv("nnUNet_n_proc_DA", "0")
    monkeypatch.setattr("nnunet_ext.training.timing.CUDA_WARM_UP_STEPS", 5)
    workspace.plan("3dtu", "cells=1", "patch_size=8,16,16", "patch_growth=none", options=["--minutes", 1])
    trainer = workspace.train_briefly(TRAINER, "short", device=CUDA, num_iterations_per_epoch=6)
    assert trainer.settings.time_budget.fitted_on == "cuda"
    assert not trainer.compilation.is_requested
    assert "Replaying the training step" in log_of(trainer)


def test_one_command_goes_from_raw_data_to_a_report_and_a_prediction(empty_workspace, tmp_path):
    write_phantom_dataset(empty_workspace.raw, 6, 1, shape=(16, 24, 16))
    command = "nnunet-ext", "crossval", "-d", 1, "--minutes", 0.5, "-f", 0, "-device", "cpu"
    missing = empty_workspace.raw / "labelsTr/phantom_000.nii.gz"
    missing.rename(tmp_path / "aside")
    with pytest.raises(InputError, match="Nothing was trained"):
        call(*command)
    (tmp_path / "aside").rename(missing)
    output = call(*command)
    assert float(re.findall(r"cross-validation Dice ([\d.]+)", output)[0]) > 0.5
    assert Path(re.findall(r"Report: (.*)", output)[0]).is_file()
    model = empty_workspace.model(TRAINER, "3DTUPlans_0.5min")
    saved, trained_at = (model / "plans.json").read_text(), (model / f"fold_0/{FINAL}").stat().st_mtime
    assert json.loads(saved)["configurations"]["3d_fullres"]["nnunet_ext"]["time_budget"]["fitted_on"] == "cpu"
    call(*command)
    assert (model / f"fold_0/{FINAL}").stat().st_mtime == trained_at
    places = {"IN": empty_workspace.raw / "imagesTs", "OUT": tmp_path / "out"}
    call(*(places.get(word, word) for word in shlex.split(re.findall(r"nnunet-ext predict .*", output)[0])))
    assert (tmp_path / "out/phantom_006.nii.gz").exists()
