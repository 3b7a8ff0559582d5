from nnunet_ext.objectives import Masked
from nnunet_ext.planning.networks import THREE_DTU
from nnunet_ext.training.trainer import nnUNetTrainerExt


class nnUNetTrainer3DTU(nnUNetTrainerExt):
    """3DTU with nnU-Net's loss on the whole patch."""

    family = THREE_DTU


class nnUNetTrainer3DTUMasked(nnUNetTrainer3DTU):
    """3DTU as its paper trains it: part of the latent grid is hidden, and Dice + BCE scores only that part."""

    objective_type = Masked
