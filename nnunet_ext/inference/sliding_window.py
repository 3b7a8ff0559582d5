"""nnU-Net's sliding window, which here gives up its logits row by row and holds one layer of tiles at a time."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product

from nnunetv2.inference.sliding_window_prediction import compute_gaussian
from torch import Tensor

from ..core.device import CPU
from .model import Model
from .resident_folds import ResidentFolds
from .sparing import SparingPasses
from .tiles import Corner, Flips, Tiles, mirrorings
from .trust.poll import Poll

# A tile's place, the sum of some passes over it, and their number.
Part = tuple[Corner, Tensor, int]


def _move_rows_up(volume: Tensor, count: int) -> None:
    """Along axis 1, in steps that do not overlap, and with zeros behind."""
    kept = volume.shape[1] - count
    for start in range(0, kept, count):
        stop = min(start + count, kept)
        volume[:, start:stop] = volume[:, start + count : stop + count]
    volume[:, kept:] = 0


def _show(poll: Poll, views: Sequence[tuple[Corner, Flips]], fold: int, outputs: Tensor) -> None:
    for (corner, flips), output in zip(views, outputs, strict=True):
        poll.see(corner, fold, flips, output)


@dataclass
class SlidingWindow:
    model: Model
    folds: ResidentFolds
    step_size: float
    mirroring: bool
    fast: bool = False
    # What the whole ensemble would have run so far.
    full_passes: int = 0

    def _every_pass(
        self, tiles: Tiles, corners: Sequence[Corner], mirrored: Sequence[Flips], poll: Poll | None
    ) -> Iterator[Part]:
        waiting = deque(product(corners, mirrored))
        while waiting:
            views = [waiting.popleft() for _ in range(min(len(waiting), self.folds.batch_size))]
            outputs = self.folds.of_all_folds(tiles.batch(views), partial(_show, poll, views) if poll else None)
            if outputs is None:
                waiting.extendleft(reversed(views))
                continue
            outputs = outputs.to(tiles.image.device)
            for index, (corner, flips) in enumerate(views):
                if poll and flips == mirrored[-1]:
                    poll.close(corner)
                yield corner, tiles.turned_back(outputs[index], flips), len(self.folds.networks)
            # With many classes this is the largest tensor, and must not last into the next pass.
            del outputs

    def _parts(
        self, tiles: Tiles, order: Sequence[int], reversed_axes: Sequence[int], poll: Poll | None
    ) -> Iterator[Part]:
        starts, mirrored = tiles.starts(self.step_size), mirrorings(self.model, self.mirroring, reversed_axes)
        places = product(*(starts[axis] for axis in order))
        corners = [tuple(place[order.index(axis)] for axis in range(3)) for place in places]
        self.full_passes += len(corners) * len(mirrored) * len(self.folds.networks)
        if not self.fast:
            return self._every_pass(tiles, corners, mirrored, poll)
        sparing = SparingPasses(tiles, self.folds, mirrored, self.step_size, poll)
        return ((corner, sparing.mean_logits(corner), 1) for corner in corners)

    def poll(self, tiles: Tiles, reversed_axes: Sequence[int]) -> Poll:
        return Poll(tiles, self.folds, mirrorings(self.model, self.mirroring, reversed_axes), self.step_size, self.fast)

    def rows(
        self, tiles: Tiles, order: Sequence[int], reversed_axes: Sequence[int], poll: Poll | None
    ) -> Iterator[Tensor]:
        """Mean outputs (K, rows, ...) with the image's axes in `order`. Each piece is overwritten by the next."""
        image, dims = tiles.image, [0, *(axis + 1 for axis in order)]
        gaussian = compute_gaussian(tuple(self.model.configuration.patch_size), 1 / 8, 10, device=CPU)
        weight = gaussian.to(image.device).float().view(1, *tiles.patch).permute(dims)
        depth, height, width = weight.shape[1:]
        layer = depth, *image.permute(dims).shape[2:]
        sums, weights = image.new_zeros(self.output_channels, *layer), image.new_zeros(1, *layer)
        inside = [tiles.inside[axis] for axis in order]

        def finished(top: int, count: int) -> Tensor:
            rows = slice(max(0, inside[0].start - top), min(count, inside[0].stop - top))
            box = slice(None), rows, *inside[1:]
            return sums[box].div_(weights[box])

        top = 0
        for corner, output, passes in self._parts(tiles, order, reversed_axes, poll):
            row, y, x = (corner[axis] for axis in order)
            if row > top:
                yield finished(top, row - top)
                _move_rows_up(sums, row - top)
                _move_rows_up(weights, row - top)
                top = row
            box = ..., slice(y, y + height), slice(x, x + width)
            sums[box].addcmul_(output.permute(dims), weight)
            weights[box].add_(weight, alpha=passes)
            del output
        yield finished(top, depth)

    @property
    def output_channels(self) -> int:
        return self.folds.head.features if self.folds.head else self.model.labels.num_segmentation_heads
