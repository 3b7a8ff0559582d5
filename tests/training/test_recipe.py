"""What follows from a run's length and from its data."""

import json
import shutil

import numpy as np
import pytest
import torch

from benchmarks.accuracy.datasets import make_tubes
from nnunet_ext.data.phantoms import make_phantom, write_phantom_dataset
from nnunet_ext.objectives.schedule import learning_rate, stage_at
from nnunet_ext.planning.frozen_plans import architecture_for
from nnunet_ext.planning.networks import SCANEXT
from nnunet_ext.planning.recipe import RecipeRule
from nnunet_ext.planning.request import make_request
from nnunet_ext.planning.thinness import is_thin, mean_chords, thinnest_chord
from nnunet_ext.store.fold_folder import FINAL
from nnunet_ext.store.settings import Training
from nnunet_ext.training import precision
from support.workspace import CPU, DATASET, edit_foreground_samples, load_checkpoint

TRAINER = "nnUNetTrainer3DTU"


@pytest.mark.parametrize(
    ("steps", "steps_per_pass", "expected"),
    [
        (1000, 100, (0.01, (), 0.3, 30)),
        (2000, 5, (0.01, (), 1, 30)),
        (32_000, 5, (0.005, (0, 2), 1, 180)),
        (32_000, 1000, (0.005, (), 0.64, 30)),
        (512_000, 100_000, (0.0025, (0, 2), 1, 180)),
    ],
)
def test_long_runs_get_a_lower_rate_and_all_of_nnunets_augmentation(steps, steps_per_pass, expected):
    chosen = RecipeRule(steps_per_pass, (0, 2)).choices(Training(epochs=1, iterations_per_epoch=steps))
    assert (chosen["lr"], chosen["mirror_axes"], chosen["augmented_share"], chosen["max_rotation"]) == expected


def test_a_brief_trial_does_not_decide_the_recipe_of_the_folds_after_it(workspace):
    trial = workspace.train_briefly(TRAINER)
    checkpoint = load_checkpoint(f"{trial.output_folder}/{FINAL}")
    recorded = checkpoint["init_args"]["plans"]["configurations"]["3d_fullres"]["nnunet_ext"]["training"]
    assert (checkpoint["inference_allowed_mirroring_axes"], recorded["mirror_axes"], recorded["lr"]) == (None, [], 0.01)
    full = workspace.trainer(TRAINER, fold=1)
    full.on_train_start()
    assert (full.inference_allowed_mirroring_axes, full.initial_lr) == ((0, 1, 2), pytest.approx(0.003, abs=1e-4))


def test_each_size_of_a_growing_patch_gets_the_same_work_and_the_same_fall_of_the_rate():
    settings = Training(epochs=7, iterations_per_epoch=10, patch_growth=(0.25, 0.5), lr=1, warmup=0, decay_exponent=1)
    assert np.bincount([stage_at(settings, step) for step in range(70)]).tolist() == [40, 20, 10]
    assert [learning_rate(settings, step) for step in (0, 20, 40, 60, 65)] == pytest.approx(
        [1, 5 / 6, 2 / 3, 1 / 3, 1 / 6]
    )


def test_a_growing_patch_is_the_middle_of_the_full_one(workspace):
    def batches(name, growth):
        sizes = "patch_size=16,32,32", "batch_size=2", "epochs=1", "iterations_per_epoch=5", "augmented_share=0"
        workspace.plan("3dtu", *sizes, f"patch_growth={growth}", name=name)
        trainer = workspace.trainer(TRAINER, name)
        trainer.on_train_start()
        return [next(trainer.dataloader_train) for _ in range(5)]

    growing, full = batches("growing", 0.25), batches("full", "none")
    assert [batch["data"].shape[2:] for batch in growing] == [(16, 16, 16)] * 4 + [(16, 32, 32)]
    assert torch.equal(growing[0]["data"], full[0]["data"][..., 8:24, 8:24])
    assert torch.equal(growing[0]["target"][1], full[0]["target"][1][..., 4:12, 4:12])


def test_a_class_that_one_case_has_is_sampled_as_often_as_a_common_one(empty_workspace):
    counter = iter(range(99))

    def make(rng, shape):
        labels = np.zeros(shape, np.uint8)
        labels[2:5, 2:5, 2:5] = 1
        labels[-5:-2, -5:-2, -5:-2] = 2 * (next(counter) == 0)
        return (1 + labels + rng.random(shape)).astype(np.float32), labels

    write_phantom_dataset(empty_workspace.raw, 12, 0, (24, 24, 24), make=make)
    shares = {}
    for balanced in (True, False):
        settings = "patch_size=8,8,8", "batch_size=2", "augmented_share=0", f"balance_classes={balanced}"
        empty_workspace.plan("unet", *settings, name=str(balanced))
        trainer = empty_workspace.trainer("nnUNetTrainerExt", str(balanced), fold="all")
        trainer.on_train_start()
        shares[balanced] = np.mean([(next(trainer.dataloader_train)["target"][0][1] == 2).any() for _ in range(100)])
    assert shares == {True: pytest.approx(1 / 2, abs=0.12), False: pytest.approx(1 / 24, abs=0.06)}


@pytest.mark.parametrize(("side", "min_recall"), [(9, 0.25), (11, 0)])
def test_only_a_tiny_class_changes_nnunets_loss(workspace, side, min_recall):
    edit_foreground_samples(workspace, lambda _: dict.fromkeys((1, 2), np.argwhere(np.ones((side, side, side)))))
    assert workspace.trainer(TRAINER).settings.training.min_recall == min_recall


def test_a_chord_is_measured_along_the_fine_axes():
    labels = np.zeros((3, 10, 10), np.uint8)
    labels[1, :2, 2:8] = 1
    # Six lines of 2 voxels, and two lines of 6.
    assert mean_chords(labels, (5, 0.5, 0.5))[1] == 24 * 0.5 / 8


@pytest.mark.parametrize(("make", "width"), [(make_tubes, 32), (make_phantom, 16)])
def test_thin_labels_widen_scanexts_full_resolution_unless_it_is_set(empty_workspace, make, width):
    write_phantom_dataset(empty_workspace.raw, 2, 0, make=make)
    shutil.copytree(empty_workspace.raw / "labelsTr", empty_workspace.preprocessed / "gt_segmentations")
    plans = {"dataset_name": DATASET, "image_reader_writer": "SimpleITKIO"}
    description = json.loads((empty_workspace.raw / "dataset.json").read_text())
    has_thin_labels = is_thin(thinnest_chord(plans, description), (1, 1, 1))
    shutil.rmtree(empty_workspace.raw)
    assert is_thin(thinnest_chord(plans, description), (1, 1, 1)) == has_thin_labels
    sized = architecture_for(SCANEXT, {"patch_size": [32] * 3, "spacing": [1] * 3}, has_thin_labels)
    assert sized["arch_kwargs"]["features_per_stage"][0] == width
    assert make_request("scanext").for_thin_labels().options.stem_width == 32
    assert make_request("scanext", assignments=["stem_width=4"]).for_thin_labels().options.stem_width == 4


@pytest.mark.parametrize(
    ("setting", "has_bf16", "patch", "expected"),
    [
        ("auto", True, [40, 56, 40], torch.bfloat16),
        ("auto", False, [40, 56, 40], torch.float32),
        ("nnunet", True, [40, 56, 40], torch.float32),
        ("auto", True, [16, 96, 96], torch.float32),
    ],
)
def test_bf16_is_chosen_where_it_is_fast_and_right(monkeypatch, setting, has_bf16, patch, expected):
    monkeypatch.setattr("nnunet_ext.core.device.has_fast_bf16", lambda device: has_bf16)
    network = {
        "network_class_name": "nnunet_ext.network_architectures.ThreeDTU",
        "arch_kwargs": {"strides": [[2] * 3] * 3},
    }
    assert precision.training_dtype(setting, CPU, {"patch_size": patch, "architecture": network}) == expected
