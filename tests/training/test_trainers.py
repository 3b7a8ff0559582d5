import json
from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest
import torch
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from nnunet_ext.core.errors import InputError
from nnunet_ext.network_architectures import SCANeXt, ThreeDTU
from nnunet_ext.objectives.optimizer import build_optimizer, set_learning_rate
from nnunet_ext.objectives.schedule import learning_rate
from nnunet_ext.planning.networks import scanext
from nnunet_ext.store.fold_folder import FINAL, LATEST
from nnunet_ext.store.settings import Training
from nnunet_ext.training import data
from nnunet_ext.training.augmentation.recipes import training_recipe
from support.workspace import CPU, LABEL_FORMS, SHORT, call, edit_json, load_checkpoint, use_labels

NETWORKS = {"nnUNetTrainerSCANeXt": SCANeXt, "nnUNetTrainer3DTU": ThreeDTU, "nnUNetTrainer3DTUMasked": ThreeDTU}


def predictor_for(trainer):
    predictor = nnUNetPredictor(device=CPU)
    predictor.initialize_from_trained_model_folder(trainer.output_folder_base, [trainer.fold])
    return predictor


@pytest.mark.parametrize("form", LABEL_FORMS)
@pytest.mark.parametrize("name", NETWORKS)
def test_trains_under_default_plans_with_every_form_of_labels(workspace, name, form):
    use_labels(workspace, form)
    trainer = workspace.trainer(name)
    trainer.on_train_start()
    batch = next(trainer.dataloader_train)
    losses = [trainer.validation_step(batch)["loss"]]
    for step in range(5):
        trainer.state.step = 1000 + step
        assert trainer.train_step(batch)["loss"].isfinite()
    assert type(trainer.network) is NETWORKS[name]
    assert trainer.validation_step(batch)["loss"] < losses[0]


@pytest.mark.parametrize("form", LABEL_FORMS)
def test_loss_and_validation_counts_are_nnunets(workspace, form):
    use_labels(workspace, form)
    trainer = workspace.trainer("nnUNetTrainerExt", enable_deep_supervision=False)
    trainer.on_train_start()
    batch = next(trainer.dataloader_val)
    with torch.no_grad():
        ours = trainer.validation_step(batch)
        trainer.loss = nnUNetTrainer._build_loss(trainer)
        stock = nnUNetTrainer.validation_step(trainer, batch)
    for key, value in stock.items():
        np.testing.assert_allclose(ours[key], value, rtol=1e-5)


@pytest.mark.parametrize(("form", "expected"), [("plain", [0.9615, 0.0192, 0.0192]), ("regions", [0.0196, 0.0196])])
@pytest.mark.parametrize("name", ["nnUNetTrainerExt", "nnUNetTrainerSCANeXt"])
def test_heads_start_out_predicting_background(workspace, name, form, expected):
    use_labels(workspace, form)
    trainer = workspace.trainer(name)
    trainer.initialize()
    for head in trainer.network.decoder.seg_layers:
        assert trainer.label_manager.apply_inference_nonlin(head.bias).tolist() == pytest.approx(expected, abs=1e-4)


def test_every_trainer_runs_under_resenc_plans(workspace):
    call("nnUNetv2_plan_experiment", "-d", 1, "-pl", "nnUNetPlannerResEncM")
    for name in [*NETWORKS, "nnUNetTrainerExt"]:
        network = predictor_for(workspace.train_briefly(name, "nnUNetResEncUNetMPlans")).network
        assert type(network).__name__ == (NETWORKS[name].__name__ if name in NETWORKS else "ResidualEncoderUNet")


def test_only_the_masked_trainer_masks_and_only_in_training(workspace):
    for name, expected in (("nnUNetTrainer3DTU", [1, 1]), ("nnUNetTrainer3DTUMasked", [2, 1])):
        trainer, arguments = workspace.trainer(name), []
        trainer.on_train_start()
        trainer.network.register_forward_pre_hook(lambda _, inputs, seen=arguments: seen.append(len(inputs)))
        trainer.train_step(next(trainer.dataloader_train))
        trainer.validation_step(next(trainer.dataloader_val))
        assert arguments == expected


def test_the_base_trainer_takes_2d_and_the_volumetric_ones_refuse_it(workspace):
    assert np.isfinite(
        workspace.train_briefly("nnUNetTrainerExt", configuration="2d").logger.get_value("val_losses", 0)
    )
    for name in NETWORKS:
        with pytest.raises(InputError, match="volumetric and cannot train 2d: use 3d_fullres"):
            workspace.trainer(name, configuration="2d")
        assert not workspace.model(name, "nnUNetPlans", "2d").exists()


@pytest.mark.parametrize(("made_for", "trainer"), [("3dtu", "SCANeXt"), ("scanext", "3DTUMasked"), ("unet", "3DTU")])
def test_plans_for_another_network_are_refused(workspace, made_for, trainer):
    workspace.plan(made_for)
    with pytest.raises(InputError, match=r"These plans were made for \w+, not \w+: train them with -tr nnUNetTrainer"):
        workspace.trainer(f"nnUNetTrainer{trainer}", "short")


@pytest.mark.parametrize("fold", [5, -1])
def test_a_fold_that_the_split_lacks_is_refused(workspace, fold):
    with pytest.raises(InputError, match=f"no fold {fold}; use 0, 1, 2, 3, 4 or all"):
        workspace.trainer("nnUNetTrainerExt", fold=fold)


def test_attributes_that_a_script_sets_win_and_are_recorded(workspace):
    trainer = workspace.train_briefly("nnUNetTrainer3DTU", num_epochs=2, num_iterations_per_epoch=3, initial_lr=0.1)
    checkpoint = load_checkpoint(Path(trainer.output_folder, FINAL))
    recorded = checkpoint["init_args"]["plans"]["configurations"]["3d_fullres"]["nnunet_ext"]["training"]
    assert (recorded["epochs"], recorded["iterations_per_epoch"], recorded["lr"]) == (2, 3, 0.1)
    assert {state["step"].item() for state in trainer.optimizer.state.values() if "step" in state} == {6}
    assert checkpoint["logging"]["lrs"] == pytest.approx([0.1, 0.1 * 0.5**0.9])


def test_learning_rate_warms_up_then_decays():
    rates = [
        learning_rate(Training(lr=1, epochs=10, iterations_per_epoch=10, warmup=0.1), step) for step in (0, 9, 50, 99)
    ]
    assert rates == pytest.approx([0.1, 0.91863, 0.53589, 0.01585], abs=1e-5)
    assert learning_rate(Training(lr=1), 2499) == pytest.approx(0.991, abs=1e-3)


def test_a_trained_model_outlives_a_change_of_defaults(workspace, monkeypatch):
    first = workspace.train_briefly("nnUNetTrainerSCANeXt")
    saved = Path(first.output_folder_base, "plans.json").read_text()
    monkeypatch.setattr(scanext, "default_embedding_stride", lambda grid: [1, 1, 1])
    second = workspace.train_briefly("nnUNetTrainerSCANeXt", fold=1)
    assert Path(first.output_folder_base, "plans.json").read_text() == saved
    assert predictor_for(first).network.total_stride == second.network.total_stride == [4, 4, 4]


def test_plans_edited_after_a_fold_are_refused_with_the_difference(workspace):
    workspace.train_briefly("nnUNetTrainer3DTU")
    edit_json(
        workspace.preprocessed / "nnUNetPlans.json", lambda p: p["configurations"]["3d_fullres"].update(batch_size=3)
    )
    with pytest.raises(InputError, match="batch_size 2 -> 3"):
        workspace.trainer("nnUNetTrainer3DTU", fold=1)


def test_labels_changed_after_a_fold_are_refused(workspace):
    workspace.train_briefly("nnUNetTrainer3DTU")
    use_labels(workspace, "regions")
    with pytest.raises(InputError, match=r"labels in dataset\.json changed"):
        workspace.trainer("nnUNetTrainer3DTU", fold=1)


def test_label_names_that_swap_values_after_a_fold_are_refused_and_a_new_name_is_not(workspace):
    def relabel(**labels):
        edit_json(workspace.preprocessed / "dataset.json", lambda content: content.update(labels=labels))

    workspace.train_briefly("nnUNetTrainer3DTU")
    relabel(background=0, Lesion=1, organ=2)
    with pytest.raises(InputError, match="label organ 1 -> 2"):
        workspace.trainer("nnUNetTrainer3DTU", fold=1)
    relabel(background=0, organ=1, tumour=2)
    assert workspace.trainer("nnUNetTrainer3DTU", fold=1).dataset_json["labels"]["tumour"] == 2


def test_a_failed_write_leaves_the_last_checkpoint(workspace, monkeypatch):
    def fill_the_disk(_, path):
        Path(path).write_bytes(b"half")
        raise OSError("No space left on device")

    trainer = workspace.train_briefly("nnUNetTrainer3DTU")
    final = Path(trainer.output_folder, FINAL)
    before = final.read_bytes(), set(final.parent.iterdir())
    monkeypatch.setattr("nnunetv2.training.nnUNetTrainer.nnUNetTrainer.nnUNetTrainer.save_checkpoint", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        trainer.save_checkpoint(str(final))
    assert (final.read_bytes(), set(final.parent.iterdir())) == before


def test_a_scripts_own_scheduler_is_followed(workspace):
    trainer = workspace.trainer(
        "nnUNetTrainer3DTU", num_epochs=2, num_iterations_per_epoch=2, num_val_iterations_per_epoch=1
    )
    trainer.configure_optimizers = lambda: nnUNetTrainer.configure_optimizers(trainer)
    trainer.run_training()
    assert trainer.optimizer.param_groups[0]["lr"] == pytest.approx(trainer.initial_lr * 0.5**0.9)


def test_shared_data_that_its_owner_has_redone_is_refused(workspace):
    workspace.plan("3dtu")
    edit_json(
        workspace.preprocessed / "nnUNetPlans.json", lambda p: p["configurations"]["3d_fullres"].update(spacing=[2] * 3)
    )
    with pytest.raises(InputError, match="now differ in spacing"):
        workspace.trainer("nnUNetTrainer3DTU", "short")


def test_starting_again_keeps_the_earlier_results(workspace):
    final = Path(workspace.train_briefly("nnUNetTrainer3DTU").output_folder, FINAL)
    before = final.read_bytes()
    workspace.train_briefly("nnUNetTrainer3DTU", num_iterations_per_epoch=1)
    (kept,) = final.parent.glob(f"earlier_runs/*/{FINAL}")
    assert kept.read_bytes() == before != final.read_bytes()


def test_a_seed_repeats_a_run_whatever_the_workers_and_across_a_resume(workspace, monkeypatch):
    def weights(name, seed=1, workers=0, interrupted=False):
        monkeypatch.setattr(data, "data_workers", lambda device: workers)
        workspace.plan("3dtu", *SHORT, f"seed={seed}", name=name)
        trainer = workspace.trainer("nnUNetTrainer3DTUMasked", name, save_every=1)
        if interrupted:
            trainer.on_train_end = trainer.checkpoint_writer.wait
            trainer.run_training()
            trainer = workspace.trainer("nnUNetTrainer3DTUMasked", name)
            trainer.load_checkpoint(str(Path(trainer.output_folder, LATEST)))
            assert trainer.current_epoch == 1
        trainer.run_training()
        return torch.cat([weight.flatten() for weight in trainer.network.parameters()])

    expected = weights("alone")
    assert torch.equal(weights("workers", workers=2), expected)
    assert torch.equal(weights("resumed", interrupted=True), expected)
    assert not torch.equal(weights("other", seed=2), expected)


def test_a_third_of_each_batch_holds_foreground_and_batches_differ(workspace):
    workspace.plan("unet", "patch_size=8,8,8", "batch_size=3")
    trainer = workspace.trainer("nnUNetTrainerExt", "short")
    trainer.on_train_start()
    batches = [next(trainer.dataloader_val) for _ in range(20)]
    assert all(batch["target"][0][2].any() for batch in batches)
    assert len({batch["data"].sum().item() for batch in batches}) == 20


@pytest.mark.parametrize("device", [CPU, pytest.param(torch.device("cuda"), marks=pytest.mark.cuda)], ids=str)
@pytest.mark.parametrize(
    ("network", "name", "preset", "settings", "optimizer"),
    [
        ("scanext", "SCANeXt", "paper", ["width=8", "precision=bf16"], "SGD"),
        ("3dtu", "3DTUMasked", "paper", ["token_width=30", "cells=1"], "Adam"),
        ("3dtu", "3DTUMasked", "tiny", ["unet_decoder=false", "precision=fp16"], "Muon"),
    ],
)
def test_recipes_train_and_load_for_prediction(
    workspace, network, name, preset, settings, optimizer, device, monkeypatch
):
    monkeypatch.setenv("nnUNet_compile", "false")
    workspace.plan(network, *settings, preset=preset)
    trainer = workspace.train_briefly(f"nnUNetTrainer{name}", "short", device=device)
    assert type(trainer.optimizer).__name__ == optimizer
    logits = predictor_for(trainer).predict_logits_from_preprocessed_data(torch.randn(1, 16, 24, 16))
    assert logits.shape == (3, 16, 24, 16)
    assert logits.isfinite().all()


@pytest.mark.parametrize(("setting", "expected"), [("all", (0, 1)), ("none", None), ("2,0", (0, 2))])
def test_left_and_right_labels_are_not_mirrored_in_training_or_prediction(workspace, setting, expected):
    labels = {"background": 0, "kidney_left": 1, "kidney_right": 2}
    edit_json(workspace.preprocessed / "dataset.json", lambda content: content.update(labels=labels))
    workspace.plan("3dtu", f"mirror_axes={setting}")
    trainer = workspace.train_briefly("nnUNetTrainer3DTU", "short")
    geometry = trainer.configure_rotation_dummyDA_mirroring_and_inital_patch_size()
    assert tuple(training_recipe(trainer.settings, trainer.data.configuration, geometry)[0].mirror_axes) == (
        expected or ()
    )
    assert predictor_for(trainer).allowed_mirroring_axes == expected
    assert workspace.trainer("nnUNetTrainer3DTU", "short", fold=1).settings.training.mirror_axes == (expected or ())
    saved = json.loads(Path(trainer.output_folder_base, "plans.json").read_text())
    assert saved["configurations"]["3d_fullres"]["nnunet_ext"]["training"]["mirror_axes"] == list(expected or ())


def test_wide_layers_take_smaller_steps_and_biases_do_not():
    layers = [
        torch.nn.Conv3d(8, 128, 1),
        torch.nn.Conv3d(128, 128, 1, groups=128),
        torch.nn.ConvTranspose3d(128, 64, 1),
    ]
    network = torch.nn.ModuleList([*layers, torch.nn.Linear(64, 2)])
    optimizer, before = build_optimizer(network, Training(optimizer="adamw", lr=1, weight_decay=0)), deepcopy(network)
    set_learning_rate(optimizer, 0.1)
    sum(weight.sum() for weight in network.parameters()).backward()
    optimizer.step()
    moved = [(old - new).mean().item() for old, new in zip(before.parameters(), network.parameters(), strict=True)]
    assert moved == pytest.approx([0.1, 0.1, 0.1, 0.1, 0.025, 0.1, 0.05, 0.1], rel=1e-4)
