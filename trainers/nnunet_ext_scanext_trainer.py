from nnunet_ext.planning.networks import SCANEXT
from nnunet_ext.training.trainer import nnUNetTrainerExt


class nnUNetTrainerSCANeXt(nnUNetTrainerExt):
    """SCANeXt with nnU-Net's loss."""

    family = SCANEXT
