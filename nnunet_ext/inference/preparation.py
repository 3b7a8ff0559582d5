"""From a scan to what a network sees: nnU-Net's transpose, crop, normalisation and resampling."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any

import numpy as np
import torch
from acvl_utils.cropping_and_padding.bounding_boxes import bounding_box_to_slice, get_bbox_from_mask
from nnunetv2.preprocessing.cropping.cropping import crop_to_nonzero
from nnunetv2.preprocessing.resampling.default_resampling import compute_new_shape

from ..compat.preprocessing import normalize_image
from ..core.errors import InputError
from ..scans.orientation import Turn
from ..scans.reading import Scan
from ..store.preprocessed import CROP, CROPPED_SHAPE, FULL_SHAPE, in_plans_order
from .model import Model
from .resampling import Resampling, planned_resampling, unchanged

MAX_RESAMPLED_VOXELS = 2**31


@dataclass(frozen=True)
class Prepared:
    """In the plans' axis order."""

    image: torch.Tensor
    # What is still to be done to `image`, which is left to the device.
    resampling: Resampling
    # On the network's grid.
    previous: torch.Tensor | None
    # The reader's, and nnU-Net's record of the crop.
    properties: dict[str, Any]
    # What was done to the scan before the plans' transpose.
    turn: Turn = field(default_factory=Turn)
    # The axes that run the other way than the network wants, because the first model of its ensemble wants them so.
    reversed_axes: tuple[int, ...] = ()

    @staticmethod
    def of_preprocessed(image: np.ndarray, previous: np.ndarray | None, properties: dict[str, Any]) -> "Prepared":
        labels = None if previous is None else torch.from_numpy(previous.astype(np.int16))
        return Prepared(torch.tensor(image, dtype=torch.float32), unchanged(image.shape[1:]), labels, properties)

    @property
    def shape(self) -> list[int]:
        """On the network's grid."""
        return [axis.new_size for axis in self.resampling.axes]

    def shrunk(self) -> "Prepared":
        """Resampled now if that makes it smaller, so that the large image is not held while the network runs."""
        if prod(self.shape) >= self.image[0].numel():
            return self
        return replace(self, image=self.resampling.apply(self.image), resampling=unchanged(self.shape))


def spacing_in_plans_order(model: Model, properties: Mapping[str, Any]) -> list[float]:
    return [properties["spacing"][axis] for axis in model.plans.transpose_forward]


def _resampled_shape(shape: tuple[int, ...], spacing: list[float], new_spacing: list[float]) -> list[int]:
    sizes = [n * mm / new_mm for n, mm, new_mm in zip(shape, spacing, new_spacing, strict=True)]
    if not (min(sizes) > 0.5 and prod(sizes) <= MAX_RESAMPLED_VOXELS):
        raise InputError(
            f"its spacing of {'×'.join(f'{mm:g}' for mm in spacing)} mm would give "
            f"{'×'.join(f'{n:.0f}' for n in sizes)} voxels at the model's {'×'.join(f'{mm:g}' for mm in new_spacing)} "
            f"mm, and the limits are 1 and {MAX_RESAMPLED_VOXELS} voxels. Check the header's spacing"
        )
    return compute_new_shape(shape, spacing, new_spacing).tolist()


def prepare(model: Model, scan: Scan, previous: np.ndarray | None, wanted: Turn, shared: Turn) -> Prepared:
    """`previous` has a cascade's first labels. `wanted` gives the model's order, and `shared` that of its ensemble."""
    turn = Turn(wanted.axes, tuple(wanted.pick(shared.inverse.flips)))
    properties = {**scan.properties, "spacing": turn.pick(scan.properties["spacing"])}
    previous = turn.apply(previous) if previous is not None and model.configuration.previous_stage_name else None
    left_to_flip = in_plans_order(turn.inverse.then(wanted), Turn(tuple(model.plans.transpose_forward))).flips
    prepared = _preprocess(model, turn.apply(scan.voxels), previous, properties)
    return replace(prepared, turn=turn, reversed_axes=tuple(axis for axis in range(3) if left_to_flip[axis]))


def _preprocess(model: Model, voxels: np.ndarray, previous: np.ndarray | None, properties: dict[str, Any]) -> Prepared:
    configuration, order = model.configuration, model.plans.transpose_forward
    image = voxels.transpose(0, *(axis + 1 for axis in order))
    box = get_bbox_from_mask(voxels.any(0).transpose(order))
    crop = (slice(None), *bounding_box_to_slice(box))
    shape, spacing = image[crop].shape[1:], spacing_in_plans_order(model, properties)
    spacings = spacing, model.spacing_for(spacing)
    new_shape = _resampled_shape(shape, *spacings)
    resampling = planned_resampling(configuration.configuration, "data", (shape, new_shape), spacings)
    preprocessor = configuration.preprocessor_class(verbose=False)
    if resampling is None or configuration.preprocessor_name != "DefaultPreprocessor":
        labels = None if previous is None else previous[None].astype(np.float32)
        arguments = properties, model.plans, configuration, model.dataset_json
        image, labels, properties = preprocessor.run_case_npy(voxels, labels, *arguments)
        return Prepared.of_preprocessed(np.asarray(image), None if previous is None else labels[0], properties)
    properties |= {FULL_SHAPE: image.shape[1:], CROP: box, CROPPED_SHAPE: shape}
    previous = None if previous is None else previous.transpose(order)[None].astype(np.int16)
    # Filling the mask's holes is slow, and only normalisation within the mask looks at it.
    outside = crop_to_nonzero(image, previous)[1] if any(configuration.use_mask_for_norm) else [None]
    if previous is not None:
        previous = configuration.resampling_fn_seg(previous[crop], new_shape, *spacings)[0]
    intensities = model.plans.foreground_intensity_properties_per_channel
    normalised = normalize_image(
        preprocessor, image[crop].astype(np.float32, order="C"), outside, configuration, intensities
    )
    stage_one = None if previous is None else torch.from_numpy(np.asarray(previous).astype(np.int16))
    return Prepared(torch.from_numpy(normalised), resampling, stage_one, properties)
