"""`--fast`: each tile gets passes only while they disagree, and tiles that are clearly empty get none."""

from collections.abc import Iterator, Sequence
from itertools import product
from math import prod, sqrt

import torch
from torch import Tensor
from torch.nn import functional as F

from .resident_folds import ResidentFolds
from .tiles import Box, Corner, Flips, Tiles
from .trust.poll import Poll

FIRST_PASSES = 2
# After the first passes, a class that trails by less than this many logits might still win.
REACH = 4.0
# The share of a class's voxels on which the two halves of the passes may differ.
TOLERATED_DISAGREEMENT = 0.1
# A possible structure counts as the rim of an agreed one if it is in a neighbouring cell of this many voxels a side.
CELL = 4
# Scouts overlap by a quarter, so that each small structure lies whole in one of them.
SCOUT_STEP = 0.75
# Scouting repays only if it takes at most this share of the tiles.
SCOUT_SHARE = 0.5


def spread_passes(folds: int, mirrorings: Sequence[Flips]) -> list[tuple[int, Flips]]:
    """Every fold in every mirroring, such that neighbours differ in both."""
    return [
        (fold, mirrorings[(turn + fold) % len(mirrorings)]) for turn in range(len(mirrorings)) for fold in range(folds)
    ]


def _shortfalls(logits: Tensor, has_regions: bool) -> Tensor:
    """By how much each foreground class fails to win each voxel: 0 where it wins."""
    return logits.neg().clamp_(min=0) if has_regions else logits.amax(0) - logits[1:]


def _cells(mask: Tensor) -> Tensor:
    return F.max_pool3d(mask.float(), [min(CELL, side) for side in mask.shape[1:]], ceil_mode=True)


def is_settled(shortfalls: Sequence[Tensor], reach: float, core: Box) -> bool:
    """Whether two halves of the passes agree within `core`, on the structures and on there being no others."""
    nearest, in_core = torch.minimum(*shortfalls), (slice(None), *core)
    classes = (nearest[in_core].amin((1, 2, 3)) < reach).nonzero()[:, 0]
    if not len(classes):
        return True
    first, second = (half[classes] == 0 for half in shortfalls)
    agreed = first & second
    if ((first ^ second)[in_core].sum((1, 2, 3)) > TOLERATED_DISAGREEMENT * agreed.sum((1, 2, 3))).any():
        return False
    possible = torch.zeros_like(agreed)
    possible[in_core] = nearest[in_core][classes] < reach
    rims = F.max_pool3d(_cells(agreed), 3, 1, 1)
    return not (_cells(possible) > rims).any()


class SparingPasses:
    """For one image. Its tiles may be asked for in any order."""

    def __init__(
        self, tiles: Tiles, folds: ResidentFolds, mirrorings: Sequence[Flips], step_size: float, poll: Poll | None
    ) -> None:
        self._poll = poll
        self._tiles, self._folds, self._has_regions = tiles, folds, tiles.model.labels.has_regions
        self._passes = spread_passes(len(folds.networks), mirrorings)
        self._starts, self._scout_starts = tiles.starts(step_size), tiles.starts(SCOUT_STEP)
        self._uses_scouts = prod(map(len, self._scout_starts)) <= SCOUT_SHARE * prod(map(len, self._starts))
        self._scouted: set[Corner] = set()
        # Where any pass so far had a foreground class within reach.
        self._suspect = torch.zeros_like(tiles.image[0], dtype=torch.bool)
        # The mean logits of a scout's other voxels, which stand in for a tile that is skipped.
        self._background = torch.empty(0)

    def _logits(self, corner: Corner, fold: int, flips: Flips, poll: Poll | None = None) -> Tensor:
        output = self._folds.of_one_fold(fold, self._tiles.batch([(corner, flips)]))
        if poll:
            poll.see(corner, fold, flips, output[0])
        return self._tiles.turned_back(output[0], flips).to(self._tiles.image.device)

    def _note_suspects(self, corner: Corner, shortfalls: Sequence[Tensor]) -> None:
        for shortfall in shortfalls:
            self._suspect[self._tiles.box(corner)] |= shortfall.amin(0) < REACH

    def _scout(self, corner: Corner) -> None:
        self._scouted.add(corner)
        for each in self._passes[:FIRST_PASSES]:
            logits = self._logits(corner, *each)
            self._note_suspects(corner, [_shortfalls(logits, self._has_regions)])
        if (quiet := ~self._suspect[self._tiles.box(corner)]).any():
            self._background = (logits * quiet).sum((1, 2, 3), keepdim=True) / quiet.sum()

    def _scouts_over(self, corner: Corner) -> Iterator[Corner]:
        axes = zip(self._scout_starts, corner, self._tiles.patch, strict=True)
        return product(*([start for start in starts if abs(start - own) < side] for starts, own, side in axes))

    def _is_empty(self, corner: Corner) -> bool:
        """Scouts go out only until something is found, so a scan that is full of structures needs few."""
        suspect = self._suspect[self._tiles.box(corner)]
        for scout in self._scouts_over(corner):
            if scout not in self._scouted and not suspect.any():
                self._scout(scout)
        return not suspect.any()

    def mean_logits(self, corner: Corner) -> Tensor:
        """(K, D, H, W), or (K, 1, 1, 1) for an empty tile."""
        if self._uses_scouts and self._is_empty(corner):
            return self._background
        sums: list[Tensor] = []
        next_look, total = FIRST_PASSES, len(self._passes)
        for done, each in enumerate(self._passes, start=1):
            if done <= 2:
                sums.append(self._logits(corner, *each, self._poll))
            else:
                sums[(done - 1) % 2] += self._logits(corner, *each, self._poll)
            if done == next_look < total:
                shortfalls = [_shortfalls(half, self._has_regions).div_(done // 2) for half in sums]
                if self._uses_scouts and done == FIRST_PASSES:
                    self._note_suspects(corner, shortfalls)
                # As the standard error of a sample without replacement.
                reach = REACH * sqrt(FIRST_PASSES / done * (total - done) / (total - FIRST_PASSES))
                if is_settled(shortfalls, reach, self._tiles.core(corner, self._starts)):
                    break
                next_look *= 2
        if self._poll:
            self._poll.close(corner)
        return sum(sums[1:], sums[0]).div_(done)
