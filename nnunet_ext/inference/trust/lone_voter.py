"""A second opinion for a model that gives each tile a single pass.

Where two tiles overlap, each is a shifted view of the other, and costs nothing. A class that lies outside such
overlaps gets a pass of its own, shifted and with noise.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ..resident_folds import ResidentFolds
from ..tiles import Box, Corner, Flips, Tiles
from .tally import Tally

# A tile votes this share of the patch beyond its core. Further out, it sees too little to be a fair witness.
RIM = 1 / 8
# A class has been heard twice if this share of its voxels has.
ENOUGH = 0.2
# In voxels. It is odd, so that every stride falls on other voxels.
SHIFT = 3
# As a share of the tile's standard deviation.
NOISE = 0.3


class LoneVoter:
    def __init__(self, tally: Tally) -> None:
        self._tally, self._unseen = tally, tally.classes
        self._latest = np.full_like(tally.disputed, self._unseen)
        # Of each tile: its box of the image, and its voxels of each class.
        self._tiles: dict[Corner, tuple[Box, np.ndarray]] = {}
        self._heard_twice = np.zeros(tally.classes)

    def _counts(self, classes: np.ndarray) -> np.ndarray:
        return np.bincount(classes[classes > 0], minlength=self._tally.classes)

    def _compare(self, box: Box, vote: np.ndarray) -> None:
        is_seen = self._latest[box] != self._unseen
        both = np.stack([self._latest[box], vote]) * is_seen
        self._tally.add(box, both)
        self._heard_twice += self._counts(both[0])

    def add(self, corner: Corner, box: Box, vote: np.ndarray) -> None:
        self._compare(box, vote)
        self._latest[box] = vote
        self._tiles[corner] = box, self._counts(vote)

    def complete(self, perturbed_vote: Callable[[Corner], np.ndarray]) -> None:
        """Asks again of the tile that has most of each class that overlaps have not covered."""
        asked = set()
        for number in range(1, self._tally.classes) if self._tiles else ():
            corner, (box, counts) = max(self._tiles.items(), key=lambda tile: tile[1][1][number])
            if self._heard_twice[number] < ENOUGH * counts[number] and corner not in asked:
                self._compare(box, perturbed_vote(corner))
                asked.add(corner)


def perturbed_pass(tiles: Tiles, folds: ResidentFolds, corner: Corner, flips: Flips) -> Tensor:
    """The network's output, back in the tile's place. The same tile always gets the same noise."""
    tile = tiles.batch([(corner, flips)])
    channels = tile[0, : tiles.model.image_channels]
    noise = torch.randn(channels.shape, generator=torch.Generator().manual_seed(0)).to(tile.device)
    channels += NOISE * channels.std(tuple(range(1, channels.ndim)), keepdim=True) * noise
    output = folds.of_one_fold(0, tile.roll((SHIFT, SHIFT), (-2, -1)))
    # It is none of the ensemble's passes.
    folds.passes -= 1
    return tiles.turned_back(output[0].roll((-SHIFT, -SHIFT), (-2, -1)), flips)
