"""nnU-Net's variants and a user's overrides take effect, in either order of the bases, or are refused at once."""

import importlib
import json
import pkgutil

import numpy as np
import pytest
import torch
from nnunetv2.training import nnUNetTrainer as stock_package
from nnunetv2.training.loss.robust_ce_loss import RobustCrossEntropyLoss
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from nnunet_ext.core.errors import InputError
from nnunet_ext.store.fold_folder import FINAL
from nnunet_ext.trainers import nnUNetTrainer3DTU, nnUNetTrainer3DTUMasked, nnUNetTrainerExt
from support.archives import restore_preprocessed_data
from support.marks import needs_nnunet_2_9
from support.workspace import CPU, edit_json, load_checkpoint, log_of


def stock_variants():
    for module in pkgutil.walk_packages(stock_package.__path__, f"{stock_package.__name__}."):
        yield from (
            each
            for each in vars(importlib.import_module(module.name)).values()
            if isinstance(each, type) and issubclass(each, nnUNetTrainer) and each.__module__ == module.name
        )


VARIANTS = {variant.__name__: variant for variant in stock_variants() if variant is not nnUNetTrainer}


@pytest.fixture
def build(workspace, monkeypatch, tmp_path):
    # This data is not in RAS, so a variant's own loaders get reoriented cases.
    restore_preprocessed_data(workspace, tmp_path)
    monkeypatch.setenv("nnUNet_n_proc_DA", "0")
    workspace.plan("unet", "epochs=2", "iterations_per_epoch=2", "batch_size=2", "patch_size=16,16,16", name="unet")

    def build(*bases, plans="unet", resume=False, **overrides):
        description = json.loads((workspace.preprocessed / "dataset.json").read_text())
        plans = {**workspace.plans(plans), "continue_training": resume}
        trainer = type("Mixed", bases, overrides)(plans, "3d_fullres", 0, description, CPU)
        trainer.num_iterations_per_epoch, trainer.num_val_iterations_per_epoch = 2, 1
        return trainer

    return build


def test_every_hook_of_every_variant_comes_before_ours_in_either_order():
    assert len(VARIANTS) > 60
    for variant in VARIANTS.values():
        for bases in ((variant, nnUNetTrainer3DTU), (nnUNetTrainer3DTU, variant)):
            mixed = type("Mixed", bases, {})
            for hook in (name for name in vars(variant) if not name.startswith("__")):
                assert getattr(mixed, hook) is getattr(variant, hook)
            assert mixed.__mro__[-3:] == (nnUNetTrainerExt, nnUNetTrainer, object)


def is_unaugmented(trainer):
    return "own transforms" in log_of(trainer) and trainer.inference_allowed_mirroring_axes is None


def sgd_has_nnunets_values(trainer):
    return isinstance(trainer.optimizer, torch.optim.SGD) and (trainer.initial_lr, trainer.weight_decay) == (1e-2, 3e-5)


# One variant for each set of hooks that nnU-Net's override.
EFFECTS = {
    "nnUNetTrainer_5epochs": lambda trainer: trainer.current_epoch == 5,
    "nnUNetTrainerNoDA": is_unaugmented,
    "nnUNetTrainerDA5": lambda trainer: "own transforms" in log_of(trainer),
    "nnUNetTrainerNoMirroring": lambda trainer: trainer.inference_allowed_mirroring_axes is None,
    "nnUNetTrainer_onlyMirror01": lambda trainer: trainer.inference_allowed_mirroring_axes == (0, 1),
    "nnUNetTrainerCELoss": lambda trainer: isinstance(trainer.loss.loss, RobustCrossEntropyLoss),
    "nnUNetTrainerCosAnneal": sgd_has_nnunets_values,
    "nnUNetTrainerAdam3en4": lambda trainer: trainer.logger.get_value("lrs", 0) == 3e-4,
    "nnUNetTrainer_warmup": lambda trainer: trainer.logger.get_value("lrs", 0) == pytest.approx(1e-2 / 50),
    "nnUNetTrainerBN": lambda trainer: any(isinstance(m, torch.nn.BatchNorm3d) for m in trainer.network.modules()),
    "nnUNetTrainerNoDeepSupervision": lambda trainer: torch.is_tensor(trainer.network(torch.ones(1, 1, 16, 16, 16))),
    "nnUNetTrainer_probabilisticOversampling_010": lambda trainer: trainer.oversample_foreground_percent == 0.1,
    "nnUNet_Trainer_BS8": lambda trainer: trainer.batch_size == 8,
}


@pytest.mark.parametrize("name", EFFECTS)
def test_a_variant_takes_effect(build, name):
    trainer = build(nnUNetTrainerExt, VARIANTS[name])
    trainer.num_epochs = min(trainer.num_epochs, 5 if "5epochs" in name else 2)
    trainer.run_training()
    assert EFFECTS[name](trainer)
    assert np.isfinite(trainer.logger.get_value("val_losses", None)).all()
    trainer.perform_actual_validation()


@needs_nnunet_2_9
def test_the_variants_of_nnunet_2_9_take_effect_or_are_rejected_at_once(build, workspace):
    for name, replacement in (("nnUNetTrainer_PGPS", "patch_growth"), ("PretrainedTrainer_150ep", "--like")):
        for bases in ((VARIANTS[name], nnUNetTrainerExt), (nnUNetTrainerExt, VARIANTS[name])):
            with pytest.raises(InputError, match=f"cannot be combined.*{replacement}"):
                build(*bases)
    chunked = VARIANTS["nnUNetTrainer_chunkedLoss"]
    with pytest.raises(InputError, match="the Masked objective would be lost"):
        build(nnUNetTrainer3DTUMasked, chunked, plans="nnUNetPlans")
    assert not workspace.results.exists()

    trainer = build(nnUNetTrainerExt, chunked, VARIANTS["nnUNetTrainer_SV"], plans="nnUNetPlans")
    trainer.num_epochs = 1
    trainer.run_training()
    assert isinstance(trainer.loss.loss, chunked.dc_and_ce_class)
    trainer.perform_actual_validation()
    assert "treaming" in log_of(trainer)
    assert len(list(trainer.model_folder.fold(0).glob("validation/*.nii.gz"))) == 2


def stocks(hook):
    """As a subclass that has copied nnU-Net's method to edit it."""
    method = getattr(nnUNetTrainer, hook)
    return {hook: lambda self, *arguments: method(self, *arguments)}


@pytest.mark.parametrize(
    "hooks",
    [
        ["train_step", "validation_step"],
        ["initialize", "on_train_epoch_start", "on_epoch_end", "do_split"],
        ["run_training", "get_dataloaders", "save_checkpoint", "load_checkpoint", "on_train_end"],
    ],
    ids=" ".join,
)
def test_copies_of_nnunets_hooks_train_and_resume(build, hooks):
    overrides = {name: method for hook in hooks for name, method in stocks(hook).items()}
    first = build(nnUNetTrainerExt, **overrides)
    first.run_training()
    # The schedule has reached the last of four steps.
    assert first.optimizer.param_groups[0]["lr"] == pytest.approx(0.01 * 0.25**0.9)
    second = build(nnUNetTrainerExt, resume=True, **overrides)
    second.num_epochs = 3
    second.load_checkpoint(final := f"{first.output_folder}/{FINAL}")
    second.run_training()
    assert load_checkpoint(final)["logging"]["train_losses"][:-1] == first.logger.get_value("train_losses", None)
    assert second.dataset_class.turner.order.targets == ("RAS",)


def test_an_override_that_calls_ours_may_return_numpy_values(build):
    def train_step(self, batch):
        return {"loss": nnUNetTrainerExt.train_step(self, batch)["loss"].numpy()}

    plain, wrapped = (
        build(nnUNetTrainer3DTUMasked, plans="nnUNetPlans", **o) for o in ({}, {"train_step": train_step})
    )
    for trainer in (plain, wrapped):
        trainer.num_epochs = 1
        trainer.run_training()
    assert wrapped.logger.get_value("train_losses", None) == plain.logger.get_value("train_losses", None)


@pytest.mark.parametrize(
    ("bases", "overrides", "message"),
    [
        ((nnUNetTrainer3DTU, VARIANTS["nnUNetTrainerBN"]), {}, "BN replaces build_network.* would not train 3DTU"),
        ((nnUNetTrainer3DTU, VARIANTS["nnUNet_Primus_S_Trainer"]), {}, "would not train 3DTU"),
        ((nnUNetTrainer3DTUMasked, VARIANTS["nnUNetTrainerCELoss"]), {}, "the Masked objective would be lost"),
        ((nnUNetTrainer3DTUMasked,), stocks("train_step"), "Mixed replaces train_step"),
        ((nnUNetTrainer3DTU,), stocks("on_train_start"), "plans that prediction needs"),
        ((nnUNetTrainerExt,), stocks("perform_actual_validation"), "reorient=false"),
    ],
)
def test_an_override_that_would_silently_undo_ours_is_refused(build, workspace, bases, overrides, message):
    with pytest.raises(InputError, match=message):
        build(*bases, plans="unet" if bases == (nnUNetTrainerExt,) else "nnUNetPlans", **overrides)
    assert not workspace.results.exists()


def test_a_variant_may_not_mirror_left_onto_right(build, workspace):
    labels = {"background": 0, "kidney_left": 1, "kidney_right": 2}
    edit_json(workspace.preprocessed / "dataset.json", lambda content: content.update(labels=labels))
    with pytest.raises(InputError, match="Mixed mirrors axis 2"):
        build(nnUNetTrainerExt, VARIANTS["nnUNetTrainer_noDummy2DDA"]).run_training()


def test_weights_and_biases_gets_each_epoch_and_the_result(build, monkeypatch, tmp_path):
    wandb = pytest.importorskip("wandb")
    variables = {"nnUNet_wandb_enabled": "1", "nnUNet_wandb_mode": "offline", "WANDB_ERROR_REPORTING": "false"}
    variables |= {f"WANDB_{kind}_DIR": str(tmp_path) for kind in ("CACHE", "CONFIG", "DATA")} | {"WANDB_CONSOLE": "off"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    try:
        trainer = build(nnUNetTrainerExt)
        trainer.run_training()
        trainer.perform_actual_validation()
        # W&B holds a step back until the next one begins.
        wandb.log({}, commit=True)
        summary = wandb.run.summary
        assert summary["train_losses"] == pytest.approx(trainer.logger.get_value("train_losses", -1))
        assert (summary["current_epoch"], wandb.run.config["hparas"]["num_epochs"]) == (1, 2)
        assert 0 <= summary["final_val/foreground_dice"] <= 1
    finally:
        wandb.teardown()
