"""From a configuration and nnU-Net's geometry of augmentation to the recipe that training draws from."""

from collections.abc import Mapping, Sequence
from math import radians
from typing import Any, NamedTuple

from ...store.settings import Settings
from .draws import NnUNetRecipe, Recipe, ThreeDTURecipe

# What nnU-Net allows in 3D.
SIDE_KEEPING_ANGLE = radians(30)


class AugmentationGeometry(NamedTuple):
    """What nnU-Net's `configure_rotation_dummyDA_mirroring_and_inital_patch_size` returns."""

    angles: tuple[float, float]
    is_planar: bool
    crop_size: Sequence[int]
    mirror_axes: Any

    def following(self, settings: Settings) -> "AugmentationGeometry":
        """nnU-Net turns thick slices and 2D patches by up to half a turn, which changes sides as a mirror does."""
        limit, (low, high) = radians(float(settings.training.max_rotation)), self.angles
        if any(axis >= len(self.crop_size) - 2 for axis in settings.sided_axes):
            limit = min(limit, SIDE_KEEPING_ANGLE)
        return self._replace(angles=(max(low, -limit), min(high, limit)), mirror_axes=settings.training.mirror_axes)


def training_recipe(
    settings: Settings, configuration: Mapping[str, Any], geometry: AugmentationGeometry
) -> tuple[Recipe, list[int]]:
    """The recipe, and the size of the crop that patches are cut from."""
    patch_size = configuration["patch_size"]
    # Recipes count axes in 3D.
    missing = 3 - len(patch_size)
    mirrored, sided = ([axis + missing for axis in axes or ()] for axes in (geometry.mirror_axes, settings.sided_axes))
    if settings.training.augmentation == "3dtu":
        sizes = {"patch_size": [1] * missing + patch_size, "spacing": [0] * missing + configuration["spacing"]}
        return ThreeDTURecipe(mirrored, sided_axes=sided, **sizes), patch_size
    is_planar, share = geometry.is_planar or missing > 0, float(settings.training.augmented_share)
    recipe = NnUNetRecipe(mirrored, angle_range=geometry.angles, planar=is_planar, augmented_share=share)
    return recipe, list(geometry.crop_size)
