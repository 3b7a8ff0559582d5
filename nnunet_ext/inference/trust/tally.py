"""Counts, piece by piece, how many voxels of each structure every two voters share."""

from collections.abc import Sequence
from itertools import combinations_with_replacement

import numpy as np

from ..tiles import Box


class Tally:
    def __init__(self, membership: np.ndarray, voters: int, shape: Sequence[int]) -> None:
        """`membership` is (classes, structures), and `shape` the image's."""
        self.classes = len(membership)
        # At each voxel on which the voters differ, one of the classes that they name.
        self.disputed = np.zeros(shape, np.min_scalar_type(self.classes))
        self._membership = membership.astype(float)
        # (voters, voters, structures). The diagonal has each voter's own voxels.
        self._shared = np.zeros((voters, voters, membership.shape[1]))

    def _of_pair(self, one: np.ndarray, other: np.ndarray) -> np.ndarray:
        classes = self.classes
        confusion = np.bincount(one.astype(np.intp) * classes + other, minlength=classes**2).reshape(classes, classes)
        return (confusion @ self._membership * self._membership).sum(0)

    def add(self, box: Box, votes: np.ndarray) -> None:
        """The classes that each voter gives a box of the image, (voters, D, H, W).

        `--fast` may have heard only the first voters. The others then count as typical of those.
        """
        highest = votes.max(0)
        if not highest.any():
            return
        is_disputed = votes.min(0) != highest
        np.copyto(self.disputed[box], highest, where=is_disputed)
        unanimous, disputed = highest[~is_disputed & (highest > 0)], votes[:, is_disputed]
        self._shared += np.bincount(unanimous, minlength=self.classes) @ self._membership
        heard, voters = len(disputed), len(self._shared)
        counted = np.zeros((heard, heard, self._shared.shape[2]))
        for one, other in combinations_with_replacement(range(heard), 2):
            counted[one, other] = counted[other, one] = self._of_pair(disputed[one], disputed[other])
        typical_size, typical_overlap = counted.diagonal().mean(1), counted[np.triu_indices(heard, 1)].mean(0)
        shared = np.where(np.eye(voters, dtype=bool)[..., None], typical_size, typical_overlap)
        shared[:heard, :heard] = counted
        self._shared += shared

    def mean_pairwise_dice(self) -> np.ndarray:
        """For each structure. Two voters that both lack it agree, and it is NaN if all do."""
        one, other = np.triu_indices(len(self._shared), 1)
        sizes = self._shared[one, one] + self._shared[other, other]
        dice = np.divide(2 * self._shared[one, other], sizes, out=np.ones_like(sizes), where=sizes > 0)
        return np.where(sizes.any(0), dice.clip(max=1).mean(0), np.nan)
