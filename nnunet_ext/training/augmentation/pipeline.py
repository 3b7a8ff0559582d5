"""From the workers' crops to a batch as nnU-Net's trainers know it, on the training device."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import torch
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from torch import Tensor

from . import intensity
from .draws import Draw
from .spatial import source_positions, warp_image, warp_labels


@dataclass(frozen=True)
class Crop:
    case: str
    shape: tuple[int, ...]
    # Where the patch's centre lies in the crop.
    centre: tuple[float, ...]
    draw: Draw


class CropBatch(NamedTuple):
    """Crops of different sizes, flattened and joined: two blocks of shared memory, whatever the batch size."""

    images: Tensor
    labels: Tensor
    crops: list[Crop]
    patch_size: tuple[int, ...]


def _apply_intensity(images: Tensor, crops: Sequence[Crop]) -> None:
    channels, stack = images.shape[1], images.flatten(0, 1)
    for transform in intensity.TRANSFORMS:
        parameters = {
            sample * channels + channel: (value, crop.draw.noise_seed + channel)
            if transform is intensity.noise
            else value
            for sample, crop in enumerate(crops)
            for channel, value in crop.draw.intensity.get(transform.__name__, {}).items()
        }
        if parameters:
            rows = intensity.to_device(list(parameters), stack)
            stack.index_copy_(0, rows, transform(stack.index_select(0, rows), list(parameters.values())))


def _reorient(batch: Tensor, crops: Sequence[Crop]) -> None:
    for sample, crop in zip(batch, crops, strict=True):
        for turns, (first, second) in crop.draw.quarter_turns:
            sample.copy_(sample.rot90(turns, (first + 1, second + 1)))
        if crop.draw.mirrored_axes:
            sample.copy_(sample.flip([axis + 1 for axis in crop.draw.mirrored_axes]))


def _any_of(labels: Tensor, values: int | Sequence[int]) -> Tensor:
    listed = values if isinstance(values, Sequence) else [values]
    return torch.stack([labels == int(value) for value in listed]).any(0)


def downsample(target: Tensor, scale: Sequence[float]) -> Tensor:
    """The voxel at the centre of each block, as nearest-exact interpolation picks it."""
    steps = [round(1 / s) for s in scale]
    return target[(slice(None), slice(None), *(slice(step // 2, None, step) for step in steps))].contiguous()


@dataclass(frozen=True)
class DevicePipeline:
    is_2d: bool
    labels: LabelManager
    # The channels that are zero outside the scan's non-zero mask, and must stay so.
    masked_channels: Sequence[int]
    deep_supervision_scales: Sequence[Sequence[float]] | None
    device: torch.device

    def _warp(self, batch: CropBatch) -> tuple[Tensor, Tensor]:
        sizes = [prod(crop.shape) for crop in batch.crops]
        all_images = batch.images.to(self.device, non_blocking=True).split(sizes, dim=1)
        all_labels = batch.labels.to(self.device, non_blocking=True).split(sizes, dim=1)
        warped = []
        for crop, flat_image, flat_labels in zip(batch.crops, all_images, all_labels, strict=True):
            image, labels = flat_image.unflatten(1, crop.shape), flat_labels.unflatten(1, crop.shape)
            if crop.draw.affine is not None:
                n = len(crop.draw.affine)
                positions = source_positions(crop.draw.affine, crop.centre[-n:], batch.patch_size[-n:], self.device)
                image, labels = warp_image(image, positions), warp_labels(labels, positions, labels.is_cpu)
            warped.append((image, labels))
        return torch.stack([image for image, _ in warped]), torch.stack([labels for _, labels in warped])

    def _target(self, labels: Tensor) -> Tensor:
        if not self.labels.has_regions:
            return labels
        ignored = [self.labels.ignore_label] if self.labels.has_ignore_label else []
        return torch.cat([_any_of(labels, region) for region in [*self.labels.foreground_regions, *ignored]], dim=1)

    def __call__(self, batch: CropBatch) -> dict[str, Any]:
        images, labels = self._warp(batch)
        _apply_intensity(images, batch.crops)
        _reorient(images, batch.crops)
        _reorient(labels, batch.crops)
        for channel in self.masked_channels:
            images[:, channel].masked_fill_(labels[:, 0] < 0, 0)
        if labels.shape[1] == 2:
            images = torch.cat([images, *(labels[:, 1:] == int(value) for value in self.labels.foreground_labels)], 1)
        target = self._target(labels[:, :1].clamp_min(0))
        if self.is_2d:
            images, target = images.squeeze(2), target.squeeze(2)
        scales = self.deep_supervision_scales
        return {
            "data": images,
            "target": [downsample(target, scale) for scale in scales] if scales else target,
            "keys": [crop.case for crop in batch.crops],
        }
