"""nnU-Net's own two networks, sized as its planners size them, as baselines under our recipe."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from nnunetv2.experiment_planning.experiment_planners.network_topology import get_pool_and_conv_props
from pydantic import Field

from .family import PUBLISHED_RECIPE, Family, NetworkOptions
from .grid import MIN_EDGE

RESENC_BLOCKS = (1, 3, 4, 6)


def stock_topology(patch_size: Sequence[int], spacing: Sequence[float]) -> tuple[list, list, list[int]]:
    """nnU-Net's strides and kernel sizes for a patch, and what the patch must be a multiple of."""
    _, strides, kernels, _, multiples = get_pool_and_conv_props(spacing, patch_size, MIN_EDGE, 999)
    return [list(s) for s in strides], [list(k) for k in kernels], multiples.tolist()


class UNetOptions(NetworkOptions):
    width: int = Field(default=32, ge=4, le=256, description="a whole number from 4 to 256")

    def blocks(self, stages: int) -> dict[str, list[int]]:
        return {"n_conv_per_stage": [2] * stages, "n_conv_per_stage_decoder": [2] * (stages - 1)}

    def arguments(self, patch_size: Sequence[int], spacing: Sequence[float]) -> dict[str, Any]:
        strides, kernel_sizes, _ = stock_topology(patch_size, spacing)
        if len(strides) == 1:
            # nnU-Net will not pool this patch, and a U-Net of one stage has no output.
            strides, kernel_sizes = strides * 2, kernel_sizes * 2
        return {
            "n_stages": len(strides),
            "features_per_stage": [self.width * min(2**stage, 10) for stage in range(len(strides))],
            "conv_op": "torch.nn.modules.conv.Conv3d",
            "kernel_sizes": kernel_sizes,
            "strides": strides,
            **self.blocks(len(strides)),
            "conv_bias": True,
            "norm_op": "torch.nn.modules.instancenorm.InstanceNorm3d",
            "norm_op_kwargs": {"eps": 1e-5, "affine": True},
            "dropout_op": None,
            "dropout_op_kwargs": None,
            "nonlin": "torch.nn.LeakyReLU",
            "nonlin_kwargs": {"inplace": True},
        }


class ResEncOptions(UNetOptions):
    def blocks(self, stages: int) -> dict[str, list[int]]:
        return {
            "n_blocks_per_stage": [RESENC_BLOCKS[min(stage, len(RESENC_BLOCKS) - 1)] for stage in range(stages)],
            "n_conv_per_stage_decoder": [1] * (stages - 1),
        }


UNET = Family(
    key="unet",
    title="UNet",
    class_name="dynamic_network_architectures.architectures.unet.PlainConvUNet",
    trainer="nnUNetTrainerExt",
    options=UNetOptions,
    presets={
        "tiny": {"width": 8},
        "base": {},
        "large": {"width": 48},
        "paper": {**PUBLISHED_RECIPE, "optimizer": "sgd"},
    },
    sizes=[{"width": width} for width in (8, 12, 16, 32)],
    imported_arguments=("conv_op", "norm_op", "dropout_op", "nonlin"),
    volumetric=False,
)
RESENC = replace(
    UNET,
    key="resenc",
    title="ResEnc",
    class_name="dynamic_network_architectures.architectures.unet.ResidualEncoderUNet",
    options=ResEncOptions,
)
