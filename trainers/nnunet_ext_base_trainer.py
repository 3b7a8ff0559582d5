from nnunet_ext.training.trainer import nnUNetTrainerExt

__all__ = ["nnUNetTrainerExt"]
