"""The trainers that the speed benchmarks compare, all on one dataset's default patch and batch."""

from typing import Any

import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from torch import nn

from nnunet_ext import trainers
from nnunet_ext.core.device import reuse_freed_memory
from nnunet_ext.core.files import read_json
from nnunet_ext.planning.networks import RESENC
from nnunet_ext.store import folders

OURS = {
    "scanext": trainers.nnUNetTrainerSCANeXt,
    "3dtu": trainers.nnUNetTrainer3DTU,
    "3dtu-masked": trainers.nnUNetTrainer3DTUMasked,
}
# `stock-reuse` is stock nnU-Net with our trainers' allocator setting. `unet-ext` is its network under our recipe.
OTHERS = ["stock", "stock-reuse", "unet-ext", "resenc", "swinunetr", "mednext"]


def _monai_network(name: str, channels: int, classes: int) -> nn.Module:
    from monai.networks import nets

    if name == "swinunetr":
        return nets.SwinUNETR(in_channels=channels, out_channels=classes, feature_size=48)
    return nets.mednext.create_mednext("B", in_channels=channels, out_channels=classes, kernel_size=3)


def build_trainer(
    name: str, dataset: str, device: torch.device, recompute: bool = False, **training: Any
) -> nnUNetTrainer:
    folder = folders.root(folders.PREPROCESSED) / dataset
    plans = {**read_json(folder / "nnUNetPlans.json"), "continue_training": False}
    configuration = plans["configurations"]["3d_fullres"]
    configuration["nnunet_ext"] = {"training": training}
    trainer_class = {**OURS, "unet-ext": trainers.nnUNetTrainerExt}.get(name, nnUNetTrainer)
    if family := RESENC if name == "resenc" else getattr(trainer_class, "family", None):
        options = family.options(activation_checkpointing=True) if recompute else family.options()
        configuration["architecture"] = family.architecture(
            options, configuration["patch_size"], configuration["spacing"]
        )
    if name == "stock-reuse":
        reuse_freed_memory()
    trainer = trainer_class(plans, "3d_fullres", 0, read_json(folder / "dataset.json"), device)
    if name in ("swinunetr", "mednext"):
        trainer.enable_deep_supervision = False
        trainer.set_deep_supervision_enabled = lambda enabled: None
        trainer.build_network_architecture = lambda plans_manager, _, channels, classes, __: _monai_network(
            name, channels, classes
        )
    return trainer
