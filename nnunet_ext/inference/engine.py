"""Runs one or more models on a prepared case, and puts their answer on the scan's own grid."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import torch
from acvl_utils.cropping_and_padding.bounding_boxes import bounding_box_to_slice
from torch import Tensor

from ..core.device import CPU, free_bytes
from ..core.errors import InputError
from ..scans.orientation import Turn
from ..store.preprocessed import CROP, CROPPED_SHAPE, FULL_SHAPE
from .labelling import Logits, write_labels
from .late_head import LateHead
from .model import Model
from .placement import Demand, Tile, batch_size_for, place_volumes
from .preparation import Prepared, spacing_in_plans_order
from .resampling import planned_resampling, unchanged
from .sliding_window import SlidingWindow
from .tiles import Tiles, patch_in_3d
from .trust.poll import Poll

# Provides zeros of a shape, (K, D, H, W), to be filled with probabilities.
Reserve = Callable[[Sequence[int]], np.ndarray]


@dataclass(frozen=True)
class Stream:
    """A model's logits for one case. All the models of an ensemble give theirs in the first one's axis order."""

    model: Model
    case: Prepared
    # The plans' axes in the stream's order.
    order: list[int]
    pieces: Iterator[Tensor]
    # If there is one, the pieces are its features.
    head: LateHead | None
    poll: Poll | None

    @property
    def turn(self) -> Turn:
        """From the reader's order to the plans'."""
        return self.case.turn.then(Turn(tuple(self.model.plans.transpose_forward)))

    def voxel_at(self, shares: Sequence[float]) -> list[int]:
        """In the reader's order, from a share of each axis of the network's grid."""
        sides = zip(shares, self.case.properties[CROP], self.case.properties[FULL_SHAPE], self.turn.flips, strict=True)
        voxel = []
        for share, (start, stop), size, is_flipped in sides:
            index = int(start + share * (stop - start))
            voxel.append(size - 1 - index if is_flipped else index)
        return self.turn.inverse.pick(voxel)

    def gathered(self) -> Tensor:
        pieces = torch.cat([piece.to("cpu", copy=True) for piece in self.pieces], 1)
        return self.head(pieces) if self.head else pieces

    def replaying(self, logits: Tensor) -> "Stream":
        return replace(self, pieces=iter([logits]), head=None)

    def onto(self, shape: Sequence[int], spacing: Sequence[float]) -> Logits:
        """`shape` and `spacing` are in the plans' order."""
        configuration, dims = self.model.configuration, [0, *(axis + 1 for axis in self.order)]
        spacings = self.model.spacing_for(spacing), spacing
        resampling = planned_resampling(
            configuration.configuration, "probabilities", (self.case.shape, shape), spacings
        )
        pieces, head = self.pieces, self.head
        if resampling is None or not resampling.is_linear:
            whole = self.gathered().permute(np.argsort(dims).tolist())
            resampled = torch.as_tensor(configuration.resampling_fn_probabilities(whole, shape, *spacings))
            pieces, head, resampling = iter([resampled.float().permute(dims)]), None, unchanged(shape)
        return Logits(pieces, [resampling.axes[axis] for axis in self.order], head)


def _start_streams(
    windows: Sequence[SlidingWindow], cases: Sequence[Prepared], with_polls: bool, on_device: bool
) -> list[Stream]:
    # For each model, the axis of the scan that each axis of its plans is.
    scan_axes = [[c.turn.axes[a] for a in w.model.plans.transpose_forward] for w, c in zip(windows, cases, strict=True)]
    orders, device = [[own.index(axis) for axis in scan_axes[0]] for own in scan_axes], windows[0].folds.device
    free, demands = free_bytes(device), []
    for window, case, order in zip(windows, cases, orders, strict=True):
        model, folds = window.model, window.folds
        patch, shape = ([sizes[axis] for axis in order] for sizes in (patch_in_3d(model), case.shape))
        tile = Tile(patch, model.first_stage_width, window.output_channels)
        folds.batch_size = folds.batch_size or (1 if window.fast else batch_size_for(tile, device, free / len(windows)))
        demands.append(Demand(tile, folds.batch_size, model.input_channels, shape, case.image[0].numel()))
    volumes, streams = place_volumes(demands, device, free) if on_device else CPU, []
    for window, case, order in zip(windows, cases, orders, strict=True):
        image = case.resampling.apply(case.image.to(volumes))
        previous = None if case.previous is None else case.previous.to(volumes)
        tiles = Tiles.of(window.model, image, previous)
        poll = window.poll(tiles, case.reversed_axes) if with_polls else None
        rows = window.rows(tiles, order, case.reversed_axes, poll)
        streams.append(Stream(window.model, case, order, rows, window.folds.head, poll))
    return streams


def use_streams[Result](
    windows: Sequence[SlidingWindow],
    cases: Sequence[Prepared],
    use: Callable[[list[Stream]], Result],
    on_device: bool = True,
    with_polls: bool = False,
) -> Result:
    """Gives `use` each model's stream. If memory runs out, it starts again with the volumes on the host."""
    if on_device:
        with suppress(torch.OutOfMemoryError):
            return use(_start_streams(windows, cases, with_polls, on_device=True))
    try:
        return use(_start_streams(windows, cases, with_polls, on_device=False))
    except torch.OutOfMemoryError:
        raise InputError("the GPU has too little free memory for one tile; free some, or use -device cpu") from None


def empty_labels(model: Model, shape: Sequence[int]) -> np.ndarray:
    return np.zeros(shape, np.min_scalar_type(int(max(model.labels.all_labels))))


def segment(streams: Sequence[Stream], reserve: Reserve | None = None) -> np.ndarray:
    """Labels in the reader's axis order."""
    model, case = streams[0].model, streams[0].case
    turn, crop = streams[0].turn, bounding_box_to_slice(case.properties[CROP])
    segmentation = empty_labels(model, turn.inverse.pick(case.properties[FULL_SHAPE]))
    probabilities = None
    if reserve:
        probabilities = reserve([model.labels.num_segmentation_heads, *segmentation.shape])
        probabilities[0] = not model.labels.has_regions
        probabilities = turn.apply(probabilities)[(slice(None), *crop)]
    logits = [
        s.onto(s.case.properties[CROPPED_SHAPE], spacing_in_plans_order(s.model, s.case.properties)) for s in streams
    ]
    write_labels(logits, model.labels, turn.apply(segmentation)[crop], probabilities)
    return segmentation
