from collections.abc import Sequence
from typing import Any, Literal

from pydantic import Field

from ...core.errors import InputError
from ...store.settings import SWITCH
from .family import PUBLISHED_RECIPE, Family, Ratio, TransformerOptions
from .grid import Grid, halving

# An axis exactly twice as coarse is still pooled: every pooling counts when attention is quadratic in a plane.
COARSE_RATIO = 2.001
MAX_WIDTH = 256
CUBE_EDGE = 16
PASSED_ON = ("unet_decoder", "positional_encoding", "heads_per_plane", "feed_forward_ratio")


def pyramid_strides(grid: Grid, max_tokens: int) -> list[list[int]]:
    """At least two halvings, then more until the tokens fit. From the fourth on, only as many axes as that takes."""
    strides = [[1, 1, 1]]
    while (len(strides) < 3 or grid.cells > max_tokens) and (axes := grid.axes_to_halve(COARSE_RATIO)):
        if len(strides) > 3:
            axes.sort(key=lambda axis: (grid.spacing[axis], -grid.size[axis]))
            while grid.cells <= max_tokens * 2 ** (len(axes) - 1):
                axes.pop()
        strides.append(halving(axes))
        grid = grid.strided(strides[-1])
    return strides


def cube_strides(grid: Grid) -> list[list[int]]:
    """The paper's one max-pool, then halvings until no axis has more than 16 tokens."""
    strides = [[1, 1, 1]]
    while axes := [a for a in range(3) if grid.takes(a, 2) and (len(strides) == 1 or grid.size[a] > CUBE_EDGE)]:
        strides.append(halving(axes))
        grid = grid.strided(strides[-1])
    return strides


class ThreeDTUOptions(TransformerOptions):
    width: int = Field(default=16, ge=4, le=MAX_WIDTH, description=f"a whole number from 4 to {MAX_WIDTH}")
    token_width: int | None = Field(
        default=None, ge=15, le=1920, multiple_of=15, description="a multiple of 15 up to 1920"
    )
    cells: int | None = Field(default=None, ge=1, le=48, description="a whole number from 1 to 48")
    max_tokens: int = Field(default=2048, ge=64, le=32768, description="a whole number from 64 to 32768")
    extractor: Literal["pyramid", "cube"] = Field(default="pyramid", description="pyramid or cube")
    heads_per_plane: int = Field(default=5, ge=1, le=40, description="a whole number from 1 to 40")
    feed_forward_ratio: Ratio = 4
    cnn: bool = Field(default=True, description=SWITCH)
    transformer: bool = Field(default=True, description=SWITCH)
    unet_decoder: bool = Field(default=True, description=SWITCH)
    positional_encoding: bool = Field(default=False, description=SWITCH)

    def arguments(self, patch_size: Sequence[int], spacing: Sequence[float]) -> dict[str, Any]:
        grid, cube = Grid(patch_size, spacing), self.extractor == "cube"
        large = grid.is_large
        token_width = self.token_width or (480 if large else 120)
        if token_width % (3 * self.heads_per_plane):
            raise InputError(
                f"heads_per_plane={self.heads_per_plane} must divide a third of token_width={token_width}."
            )
        strides = cube_strides(grid) if cube else pyramid_strides(grid, self.max_tokens)
        if len(strides) == 1:
            # A patch too small to pool still needs a stage for the tokens and one for the head.
            strides.append([1, 1, 1])
        kernel_sizes = []
        for stride in strides:
            grid = grid.strided(stride)
            kernel_sizes.append([3, 3, 3] if cube or [3, 3, 3] in kernel_sizes else grid.kernel_size())
        return {
            "features_per_stage": [min(self.width * 2**stage, MAX_WIDTH) for stage in range(len(strides))],
            "strides": strides,
            "kernel_sizes": kernel_sizes,
            "token_width": token_width,
            "cells": (self.cells or (6 if large else 3)) if self.transformer else 0,
            "conv_stages": (2 if cube else len(strides)) if self.cnn else 0,
            "input_depth": patch_size[0] if cube and self.cnn else None,
            **self.model_dump(include={*TransformerOptions.model_fields, *PASSED_ON}),
        }


TINY, LARGE = {"width": 8, "token_width": 60, "cells": 2}, {"width": 32, "token_width": 720, "cells": 8}
THREE_DTU = Family(
    key="3dtu",
    title="3DTU",
    class_name="nnunet_ext.network_architectures.ThreeDTU",
    trainer="nnUNetTrainer3DTU",
    paper_trainer="nnUNetTrainer3DTUMasked",
    options=ThreeDTUOptions,
    sizes=(TINY, {**TINY, "width": 16}, {}, LARGE),
    presets={
        "tiny": TINY,
        "base": {},
        "large": LARGE,
        "paper": {
            **PUBLISHED_RECIPE,
            "extractor": "cube",
            "token_width": 960,
            "cells": 6,
            "norm": "batch",
            "dropout": 0.1,
            "optimizer": "adam",
            "lr": 1e-2,
            "warmup": 0,
            "epochs": 400,
            "batch_size": 1,
            "normalization": "zscore",
            "augmentation": "3dtu",
            "mirror_axes": (),
            # Two of the cube's sixteen slabs.
            "mask_size": (1, 1024, 1024),
            "mask_fraction": 0.125,
            "visible_share": 0.2,
            "visible_unit": "token",
        },
    },
)
