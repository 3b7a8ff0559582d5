from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from ...core.errors import InputError
from ...store.settings import SWITCH, Listed, Shape
from .family import PUBLISHED_RECIPE, Family, Ratio, TransformerOptions
from .grid import Grid, halving

COARSE_RATIO = 2
PUBLISHED_DEPTHS, SMALL_PATCH_DEPTHS = (1, 1, 2, 4), (1, 1, 1, 1)


def _odd(size: int) -> int:
    if size % 2 == 0:
        raise ValueError("even")
    return size


Depths = Annotated[tuple[Annotated[int, Field(ge=1, le=24)], ...], Listed]
Kernel = Annotated[int, Field(ge=1, le=63), AfterValidator(_odd)]
Edge = Annotated[int, Field(ge=1, le=8)]
HeadSize = Annotated[int, Field(ge=4, le=64, description="a whole number from 4 to 64")]


def default_embedding_stride(grid: Grid) -> list[int]:
    """4 along fine axes, and 2 along a coarse one of at least 32 voxels; less where the patch is too short."""
    strides = []
    for axis, (size, mm) in enumerate(zip(grid.size, grid.spacing, strict=True)):
        wanted = 4 if mm < COARSE_RATIO * min(grid.spacing) else 2 if size >= 32 else 1
        strides.append(next((s for s in (4, 2) if s <= wanted and grid.takes(axis, s)), 1))
    return strides


class SCANeXtOptions(TransformerOptions):
    width: int = Field(default=32, ge=8, le=256, description="a whole number from 8 to 256")
    stem_width: int = Field(default=16, ge=4, le=256, description="a whole number from 4 to 256")
    depths: Depths | None = Field(
        default=None,
        min_length=1,
        max_length=6,
        description="1 to 6 block counts from 1 to 24, such as 1,1,2,4",
    )
    embedding_stride: Shape | None = Field(
        default=None, description="three strides that divide the patch, such as 2,4,4"
    )
    window: Annotated[tuple[Edge, Edge, Edge], Listed] = Field(
        default=(4, 4, 4), description="three sizes from 1 to 8, such as 4,4,4"
    )
    large_kernels: Annotated[tuple[Kernel, ...], Listed] = Field(
        default=(3, 11, 21), min_length=1, max_length=8, description="1 to 8 odd sizes up to 63, such as 3,11,21"
    )
    window_head_size: HeadSize = 16
    channel_head_size: HeadSize = 32
    mlp_ratio: Ratio = 4
    gdfn_ratio: Ratio = 2
    gcfn_ratio: Ratio = 1
    bottleneck_ratio: Ratio = 4
    dual_attention: bool = Field(default=True, description=SWITCH)
    depthwise_module: bool = Field(default=True, description=SWITCH)

    def patch_multiple(self) -> Sequence[int]:
        return self.embedding_stride or (1, 1, 1)

    def arguments(self, patch_size: Sequence[int], spacing: Sequence[float]) -> dict[str, Any]:
        image = Grid(patch_size, spacing)
        depths = self.depths or (PUBLISHED_DEPTHS if image.is_large else SMALL_PATCH_DEPTHS)
        strides = [[1, 1, 1], list(self.embedding_stride or default_embedding_stride(image))]
        grid = image.strided(strides[-1])
        if grid.cells < 2:
            raise InputError(f"patch_size {tuple(patch_size)} leaves a single token; use a larger patch.")
        while len(strides) <= len(depths) and (axes := grid.axes_to_halve(COARSE_RATIO)):
            strides.append(halving(axes))
            grid = grid.strided(strides[-1])
        stages = len(strides) - 1
        return {
            "features_per_stage": [self.stem_width, *(self.width * 2**stage for stage in range(stages))],
            "strides": strides,
            "depths": list(depths[:stages]),
            "kernel_size": image.kernel_size(),
            **self.model_dump(mode="json", exclude={"width", "stem_width", "depths", "embedding_stride"}),
        }


LEAN = {"depths": (1, 1, 1), "mlp_ratio": 2, "gdfn_ratio": 1, "bottleneck_ratio": 2}
LARGE = {"width": 48, "stem_width": 32, "depths": (2, 2, 2, 4)}
SCANEXT = Family(
    key="scanext",
    title="SCANeXt",
    class_name="nnunet_ext.network_architectures.SCANeXt",
    trainer="nnUNetTrainerSCANeXt",
    options=SCANeXtOptions,
    sizes=({**LEAN, "width": 16}, LEAN, {}, LARGE),
    # Below its embedding it has only two convolutions to draw detail with.
    for_thin_labels={"stem_width": 32},
    presets={
        "tiny": {"width": 16, "stem_width": 8, "depths": (1, 1)},
        "base": {},
        "large": LARGE,
        "paper": {
            "depths": PUBLISHED_DEPTHS,
            "embedding_stride": (2, 2, 2),
            "stem_width": 16,
            "norm": "batch",
            "dropout": 0.1,
            **PUBLISHED_RECIPE,
            "optimizer": "sgd",
            "batch_size": 2,
        },
    },
)
