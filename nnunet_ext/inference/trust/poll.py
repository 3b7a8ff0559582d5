"""Asks each fold for its own labels while the ensemble runs, and measures how well they agree."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import prod

import numpy as np
import torch
from torch import Tensor

from ...scans.landmarks import busiest_voxel
from ...store.appearance import Appearance, appearance_of, middle_slices
from ..resident_folds import ResidentFolds
from ..tiles import Box, Corner, Flips, Tiles
from .classes import Classes
from .lone_voter import RIM, LoneVoter, perturbed_pass
from .tally import Tally

# With one fold, this many of its mirrorings are the voters.
MAX_MIRRORED_VOTERS = 4
# If the folds' sums over their mirrorings would hold more values than this, each fold votes with its first pass.
MAX_SUMMED_VALUES = 2**26


@dataclass(frozen=True)
class Outcome:
    # By structure. NaN where no voter found it.
    agreement: Mapping[str, float]
    appearance: Appearance
    # Where the voters differ most, as a share of each axis of the image. None if they differ nowhere.
    dispute: Sequence[float] | None


@dataclass
class _Ballot:
    """One voter's passes over one tile."""

    seen: set[Flips] = field(default_factory=set)
    total: Tensor | None = None
    classes: np.ndarray | None = None


class Poll:
    """For one image. Each voxel is decided by the tile whose centre is nearest, so no logits outlast their tile."""

    def __init__(
        self, tiles: Tiles, folds: ResidentFolds, mirrorings: Sequence[Flips], step_size: float, is_sparing: bool
    ) -> None:
        self._tiles, self._folds, self._mirrorings = tiles, folds, mirrorings
        self._starts, self._classes = tiles.starts(step_size), Classes(tiles.model)
        self._by_fold = len(folds.networks) > 1
        self._voters = len(folds.networks) if self._by_fold else min(len(mirrorings), MAX_MIRRORED_VOTERS)
        channels = folds.head.features if folds.head else self._voters * tiles.model.labels.num_segmentation_heads
        can_sum = self._by_fold and not is_sparing and channels * prod(tiles.patch) <= MAX_SUMMED_VALUES
        self._passes_per_vote = len(mirrorings) if can_sum else 1
        self._ballots: dict[Corner, dict[int, _Ballot]] = {}
        self._tally = Tally(self._classes.membership, max(2, self._voters), tiles.image.shape[1:])
        self._lone_voter = LoneVoter(self._tally) if self._voters == 1 else None

    def _say(self, corner: Corner) -> tuple[Box, Box]:
        """Where a tile has a vote, without the image's padding: as a box of the tile, and of the image."""
        of_tile, of_image = [], []
        sides = zip(corner, self._tiles.core(corner, self._starts), self._tiles.inside, self._tiles.patch, strict=True)
        for at, core, real, size in sides:
            rim = int(RIM * size) if self._lone_voter else 0
            start = max(at + max(0, core.start - rim), real.start)
            stop = min(at + min(size, core.stop + rim), real.stop)
            of_tile.append(slice(start - at, stop - at))
            of_image.append(slice(start, stop))
        return tuple(of_tile), tuple(of_image)

    def _winners(self, output: Tensor, fold: int) -> np.ndarray:
        return self._classes.winners(output, self._folds.head.of_fold(fold) if self._folds.head else None)

    def see(self, corner: Corner, fold: int, flips: Flips, output: Tensor) -> None:
        """Takes the network's output for one view. A pass that is run again counts once."""
        voter = fold if self._by_fold else self._mirrorings.index(flips)
        ballot = self._ballots.setdefault(corner, {}).setdefault(voter, _Ballot()) if voter < self._voters else None
        if ballot is None or ballot.classes is not None or flips in ballot.seen:
            return
        core = self._tiles.turned_back(output, flips, self._say(corner)[0])
        if ballot.total is not None:
            core = ballot.total + core
        if len(ballot.seen) + 1 < self._passes_per_vote:
            ballot.total = core.to(torch.float32, copy=ballot.total is None)
        else:
            ballot.classes, ballot.total = self._winners(core / self._passes_per_vote, fold), None
        ballot.seen.add(flips)

    def close(self, corner: Corner) -> None:
        """After a tile's last pass. One that had none is empty."""
        ballots, (_, box) = self._ballots.pop(corner, {}), self._say(corner)
        votes = [ballot.classes for _, ballot in sorted(ballots.items()) if ballot.classes is not None]
        if votes and self._lone_voter:
            self._lone_voter.add(corner, box, votes[0])
        elif votes:
            self._tally.add(box, np.stack(votes))

    def _perturbed_vote(self, corner: Corner) -> np.ndarray:
        output = perturbed_pass(self._tiles, self._folds, corner, self._mirrorings[0])
        return self._winners(output[:, *self._say(corner)[0]], 0)

    def outcome(self) -> Outcome:
        """Once every tile is closed."""
        if self._lone_voter:
            self._lone_voter.complete(self._perturbed_vote)
        dice, dispute = self._tally.mean_pairwise_dice(), None
        disputed = self._tally.disputed[self._tiles.inside]
        if disputed.any():
            of_worst = self._classes.membership[:, np.nan_to_num(dice, nan=1).argmin()][disputed]
            voxel = busiest_voxel(of_worst if of_worst.any() else disputed > 0)
            dispute = (np.add(voxel, 0.5) / disputed.shape).tolist()
        appearance = appearance_of(middle_slices(self._tiles.image[:, *self._tiles.inside]).cpu().numpy())
        return Outcome(dict(zip(self._classes.structures, dice.tolist(), strict=True)), appearance, dispute)
