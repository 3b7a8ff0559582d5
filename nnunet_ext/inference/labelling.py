"""From logits on the networks' grids to labels on the image's grid, one small block at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from math import isqrt, prod

import numpy as np
import torch
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from torch import Tensor

from .late_head import LateHead
from .resampling import AxisMap, Band

SLAB_ROWS = 16
# A block of this many voxels stays in a CPU's cache. A GPU takes as many as give this many values.
CPU_BLOCK_VOXELS, GPU_BLOCK_VALUES = 2**16, 2**26
# Finding the classes that cannot win repays only where there are this many times more voxels to label.
PRUNING_GROWTH = 4


class RowReader:
    """Serves ranges of rows, never starting earlier than the last, from pieces that overwrite each other."""

    def __init__(self, pieces: Iterator[Tensor]) -> None:
        self._pieces, self._piece, self._start = pieces, next(pieces), 0
        # Copies of the rows just before the present piece.
        self._earlier = self._piece[:, :0]

    def take(self, rows: slice) -> Tensor:
        while rows.stop > (end := self._start + self._piece.shape[1]):
            self._earlier = torch.cat(self._parts(rows.start, end), 1)
            self._piece, self._start = next(self._pieces), end
        earlier, present = self._parts(rows.start, rows.stop)
        return torch.cat([earlier, present], 1) if earlier.shape[1] else present

    def _parts(self, start: int, stop: int) -> list[Tensor]:
        first = self._start - self._earlier.shape[1]
        return [
            self._earlier[:, start - first : stop - first],
            self._piece[:, max(0, start - self._start) : max(0, stop - self._start)],
        ]


@dataclass(frozen=True)
class Logits:
    """One model's logits as they come, and the linear maps that take each axis to the output's grid."""

    pieces: Iterator[Tensor]
    axes: Sequence[AxisMap]
    # If there is one, the pieces are its features.
    head: LateHead | None = None

    def of(self, block: Tensor) -> Tensor:
        return self.head(block) if self.head else block


def _interpolate(region: Tensor, bands: Sequence[Band]) -> Tensor:
    for dim in (3, 2, 1):
        region = bands[dim - 1].apply(region, dim)
    return region


def _contending_classes(region: Tensor) -> Tensor:
    """A class that trails one other at every voxel also trails it in every weighted mean of them."""
    scores = region.flatten(1)
    winners = scores.max(0).indices.bincount().nonzero()[:, 0]
    if len(winners) == 1:
        return winners
    lead = torch.stack([(scores[winner] - scores).amin(1) for winner in winners])
    return (lead <= 0).all(0).nonzero()[:, 0]


def _best_class(region: Tensor, bands: Sequence[Band], prune: bool) -> Tensor:
    if not prune:
        return _interpolate(region, bands).max(0).indices
    classes = _contending_classes(region)
    return classes if len(classes) == 1 else classes[_interpolate(region[classes], bands).max(0).indices]


def write_labels(
    models: Sequence[Logits], labels: LabelManager, segmentation: np.ndarray, probabilities: np.ndarray | None = None
) -> None:
    """Fills (D, H, W) and (K, D, H, W). Several models average their probabilities, as in `nnUNetv2_ensemble`."""
    readers = [RowReader(model.pieces) for model in models]
    on_cpu = readers[0].take(slice(0, 1)).is_cpu
    voxels = CPU_BLOCK_VOXELS if on_cpu else GPU_BLOCK_VALUES // labels.num_segmentation_heads
    edge = isqrt(voxels // min(SLAB_ROWS, len(segmentation)))
    # For each axis and each run along it: where that run goes, and each model's band.
    runs = [
        [
            (same[0][0], [band for _, band in same])
            for same in zip(*(m.axes[axis].bands(n) for m in models), strict=True)
        ]
        for axis, n in enumerate((SLAB_ROWS, edge, edge))
    ]
    is_plain = type(labels) is LabelManager and not labels.has_regions
    prune = on_cpu and segmentation.size >= PRUNING_GROWTH * prod(axis.size for axis in models[0].axes)
    for rows, row_bands in runs[0]:
        slabs = [reader.take(band.source) for reader, band in zip(readers, row_bands, strict=True)]
        for (ys, y_bands), (xs, x_bands) in product(runs[1], runs[2]):
            bands = list(zip(row_bands, y_bands, x_bands, strict=True))
            blocks = (slab[:, :, y.source, x.source] for slab, (_, y, x) in zip(slabs, bands, strict=True))
            regions = list(map(Logits.of, models, blocks))
            if is_plain and len(models) == 1 and probabilities is None:
                block = _best_class(regions[0], bands[0], prune)
            else:
                each = [labels.apply_inference_nonlin(logits) for logits in map(_interpolate, regions, bands)]
                mean = sum(each[1:], each[0]) / len(each)
                block = mean.max(0).indices if is_plain else labels.convert_probabilities_to_segmentation(mean.cpu())
                if probabilities is not None:
                    probabilities[:, rows, ys, xs] = mean.cpu().numpy()
            segmentation[rows, ys, xs] = block.to(torch.int16).cpu().numpy()
