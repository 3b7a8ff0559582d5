"""The workers' half of loading: pick a case and a place, draw the augmentation, and read only what it needs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from acvl_utils.cropping_and_padding.bounding_boxes import crop_and_pad_nd
from nnunetv2.training.dataloading.data_loader import nnUNetDataLoader
from nnunetv2.training.dataloading.nnunet_dataset import nnUNetBaseDataset
from torch import Tensor

from ..compat.datasets import PreprocessedCase, load_case, sample_patch_origin, should_sample_foreground
from .augmentation.cascade import perturb_previous_stage
from .augmentation.draws import Recipe
from .augmentation.pipeline import Crop, CropBatch
from .augmentation.spatial import OUTSIDE
from .seeding import Purpose, Seeds, global_generators_from


def needed_region(outer: np.ndarray, patch: np.ndarray, affine: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """The first and past-the-last voxel of nnU-Net's oversized crop that the augmented patch depends on."""
    start = outer // 2 - patch // 2
    stop = start + patch
    if affine is not None:
        moved = slice(-len(affine), None)
        centre, reach = (outer[moved] - 1) / 2, np.abs(affine) @ (patch[moved] - 1) / 2
        start[moved] = np.maximum(np.floor(centre - reach), 0)
        stop[moved] = np.minimum(np.ceil(centre + reach) + 1, outer[moved])
    return start, stop


@dataclass(frozen=True)
class CropSource(torch.utils.data.Dataset):
    """Item i is the batch of step i, whichever process asks for it."""

    cases: nnUNetBaseDataset
    # nnU-Net's loader decides where patches lie and which must hold foreground.
    placer: nnUNetDataLoader
    recipe: Recipe
    foreground_labels: Sequence[int]
    seeds: Seeds
    purpose: Purpose
    # The size of the patch at each step. It lies in the middle of the placer's.
    patch_at: Callable[[int], Sequence[int]]
    # If given, a patch that must hold foreground picks its class first, so that a class of few cases gets its share.
    cases_by_class: Mapping[Any, Sequence[str]]
    clamp_foreground_patches: bool = False

    def _place(self, sample: int, rng: np.random.Generator) -> tuple[str, PreprocessedCase, list[int]]:
        candidates, label = self.cases.identifiers, None
        on_foreground = should_sample_foreground(self.placer, sample)
        if on_foreground and self.cases_by_class:
            label, candidates = list(self.cases_by_class.items())[rng.integers(len(self.cases_by_class))]
        case = candidates[rng.integers(len(candidates))]
        loaded = load_case(self.cases, case)
        origin = sample_patch_origin(self.placer, case, loaded, on_foreground, label, self.clamp_foreground_patches)
        return case, loaded, origin

    def _read(self, sample: int, patch: tuple[int, ...], rng: np.random.Generator) -> tuple[Tensor, Tensor, Crop]:
        case, (data, labels, previous_stage, _), corner = self._place(sample, rng)
        draw, outer = self.recipe.draw(rng, data.shape[0]), np.array(self.placer.patch_size)
        start, stop = needed_region(outer, np.array(patch), draw.affine)
        box = np.stack([corner + start, corner + stop], axis=1).tolist()

        def read_labels(array: np.ndarray) -> Tensor:
            return torch.from_numpy(crop_and_pad_nd(array, box, OUTSIDE, cast_cropped_to=np.int16)).short()

        image, target = torch.from_numpy(crop_and_pad_nd(data, box, 0)).float(), read_labels(labels)
        if previous_stage is not None:
            previous = read_labels(previous_stage)
            if self.purpose is Purpose.TRAINING:
                previous = perturb_previous_stage(previous, self.foreground_labels, rng)
            target = torch.cat([target, previous[None]])
        return image, target, Crop(str(case), tuple(image.shape[1:]), tuple(((outer - 1) / 2 - start).tolist()), draw)

    def __getitem__(self, step: int) -> CropBatch:
        images, labels, crops = [], [], []
        patch = (1, *self.patch_at(step))[-3:]
        for sample in range(self.placer.batch_size):
            rng = self.seeds.generator(self.purpose, step, sample)
            with global_generators_from(rng):
                image, target, crop = self._read(sample, patch, rng)
            images.append(image.flatten(1))
            labels.append(target.flatten(1))
            crops.append(crop)
        return CropBatch(torch.cat(images, dim=1), torch.cat(labels, dim=1), crops, patch)
