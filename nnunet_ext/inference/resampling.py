"""nnU-Net's default resampling as one banded matrix per axis, which any device can apply to any part of a volume."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np
import torch
from nnunetv2.configuration import ANISO_THRESHOLD
from nnunetv2.preprocessing.resampling.default_resampling import determine_do_sep_z_and_axis
from scipy.ndimage import map_coordinates
from torch import Tensor

DEFAULT_FUNCTION = "resample_data_or_seg_to_shape"
# A spline's weights never reach zero. Those below this do not show in fp32.
NEGLIGIBLE = 1e-9
BAND_LENGTH = 64


@dataclass(frozen=True)
class Band:
    """Makes a run of output samples from the input samples in `source`. No weights means a copy."""

    source: slice
    weights: Tensor | None

    def apply(self, x: Tensor, dim: int) -> Tensor:
        """`x` holds just the samples in `source` along `dim`."""
        if self.weights is None:
            return x
        before, size, after = x.shape[:dim], x.shape[dim], x.shape[dim + 1 :]
        weights = self.weights.to(x.device)
        y = weights @ x.reshape(-1, size, prod(after)) if after else x @ weights.T
        return y.view(*before, -1, *after)


@lru_cache(maxsize=16)
def _matrix(size: int, new_size: int, order: int) -> np.ndarray:
    """SciPy's own answer to each unit impulse, so that edges and ties fall as they do in nnU-Net."""
    positions = (np.arange(new_size) + 0.5) * (size / new_size) - 0.5
    impulses = (np.arange(size) == index for index in range(size))
    columns = [map_coordinates(impulse, [positions], np.float32, order, "nearest") for impulse in impulses]
    return np.stack(columns, axis=1)


@dataclass(frozen=True)
class AxisMap:
    size: int
    new_size: int
    order: int

    def bands(self, length: int) -> list[tuple[slice, Band]]:
        """The output in runs of `length`, each with the band that makes it."""
        bands = []
        for start in range(0, self.new_size, length):
            target = slice(start, min(start + length, self.new_size))
            band = Band(target, None)
            if self.size != self.new_size:
                rows = _matrix(self.size, self.new_size, self.order)[target]
                rows = np.where(np.abs(rows) > NEGLIGIBLE, rows, 0)
                used = np.flatnonzero(rows.any(0))
                source = slice(int(used[0]), int(used[-1]) + 1)
                band = Band(source, torch.from_numpy(rows[:, source].copy()))
            bands.append((target, band))
        return bands

    def apply(self, x: Tensor, dim: int) -> Tensor:
        if self.size == self.new_size:
            return x
        result, earlier = x.new_empty(*x.shape[:dim], self.new_size, *x.shape[dim + 1 :]), (slice(None),) * dim
        for target, band in self.bands(BAND_LENGTH):
            result[(*earlier, target)] = band.apply(x[(*earlier, band.source)], dim)
        return result


@dataclass(frozen=True)
class Resampling:
    axes: tuple[AxisMap, ...]
    # The axis of thick slices, which are resampled and clipped one by one.
    coarse_axis: int | None = None

    @property
    def is_linear(self) -> bool:
        """Whether each output is a weighted mean of inputs, which needs no clipping."""
        return all(axis.order <= 1 for axis in self.axes)

    def apply(self, image: Tensor) -> Tensor:
        """(C, D, H, W) in fp32."""
        fine = [axis for axis in range(3) if axis != self.coarse_axis]
        if any(self.axes[axis].size != self.axes[axis].new_size for axis in fine):
            dims = [axis + 1 for axis in fine]
            low, high = image.amin(dims, keepdim=True), image.amax(dims, keepdim=True)
            for axis in sorted(fine, key=lambda axis: self.axes[axis].new_size / self.axes[axis].size):
                image = self.axes[axis].apply(image, axis + 1)
            image.clamp_(low, high)
        return image if self.coarse_axis is None else self.axes[self.coarse_axis].apply(image, self.coarse_axis + 1)


def unchanged(shape: Sequence[int]) -> Resampling:
    return Resampling(tuple(AxisMap(int(size), int(size), 0) for size in shape))


def planned_resampling(
    configuration: Mapping[str, Any],
    of: str,
    shapes: tuple[Sequence[int], Sequence[int]],
    spacings: tuple[Sequence[float], Sequence[float]],
) -> Resampling | None:
    """What the plans do to `data` or `probabilities`, or None if they name a function other than the default."""
    options = configuration[f"resampling_fn_{of}_kwargs"]
    if configuration[f"resampling_fn_{of}"] != DEFAULT_FUNCTION or options.get("is_seg"):
        return None
    threshold = options.get("separate_z_anisotropy_threshold", ANISO_THRESHOLD)
    _, coarse_axis = determine_do_sep_z_and_axis(options.get("force_separate_z", False), *spacings, threshold)
    orders = [options.get("order_z", 0) if axis == coarse_axis else options.get("order", 3) for axis in range(3)]
    axes = (AxisMap(int(size), int(new), order) for size, new, order in zip(*shapes, orders, strict=True))
    return Resampling(tuple(axes), None if coarse_axis is None else int(coarse_axis))
