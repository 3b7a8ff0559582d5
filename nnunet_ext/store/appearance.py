"""A few numbers that say what a normalised scan looks like to a network, and those of the training scans."""

from collections.abc import Sequence
from typing import Any

import blosc2
import numpy as np

from .preprocessed import PreprocessedData
from .split_file import held_out_cases

# Only this many slices from the middle are looked at, since reading whole training scans would take long.
SLICES = 4
MAX_CASES = 60
SAMPLED_VOXELS = 2**16
# For each channel a middle and a bright level, and the logarithm of the mean step between neighbours.
Appearance = list[list[float]]


def evenly_spaced[Item](items: Sequence[Item], most: int) -> list[Item]:
    return [items[index] for index in np.linspace(0, len(items) - 1, min(most, len(items)), dtype=int)]


def middle_slices(image: Any) -> Any:
    """Of an array, a tensor or an array on disk, (C, D, H, W)."""
    first = max(0, (image.shape[1] - SLICES) // 2)
    return image[:, first : min(first + SLICES, image.shape[1])]


def appearance_of(slices: np.ndarray) -> Appearance:
    appearance = []
    for channel in slices.astype(np.float32, copy=False):
        steps = [np.abs(np.diff(channel, axis=axis)).mean() for axis in (1, 2) if channel.shape[axis] > 1]
        sample = channel.ravel()[:: 1 + channel.size // SAMPLED_VOXELS]
        # Over all voxels, the levels would tell how much air is in view.
        body = sample[sample >= min(sample.mean(), sample.max())]
        levels = np.percentile(body, [50, 95])
        appearance.append([round(float(value), 4) for value in (*levels, np.log(sum(steps) + 1e-3))])
    return appearance


def sample_appearances(data: PreprocessedData) -> list[Appearance]:
    """Of cases from all over the dataset, but for its test set.

    A model from someone else names this folder, so the pickles that nnU-Net's loader would open are left alone.
    """
    held_out = held_out_cases(data.dataset)
    files = [data.folder / f"{name}.b2nd" for name in data.names if name not in held_out]
    images = (blosc2.open(str(path), mode="r") for path in evenly_spaced(files, MAX_CASES) if path.exists())
    return sorted(appearance_of(middle_slices(image)) for image in images)
