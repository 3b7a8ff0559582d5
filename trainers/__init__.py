"""The classes that `-tr` names. nnU-Net imports these files by their bare names: keep imports absolute."""

from nnunet_ext.trainers.nnunet_ext_3dtu_trainers import nnUNetTrainer3DTU, nnUNetTrainer3DTUMasked
from nnunet_ext.trainers.nnunet_ext_base_trainer import nnUNetTrainerExt
from nnunet_ext.trainers.nnunet_ext_scanext_trainer import nnUNetTrainerSCANeXt

__all__ = ["nnUNetTrainer3DTU", "nnUNetTrainer3DTUMasked", "nnUNetTrainerExt", "nnUNetTrainerSCANeXt"]
