"""A copy of a raw dataset in which a tenth of the cases have one of four faults in their labels."""

import shutil
from itertools import cycle
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from scipy.ndimage import shift

from nnunet_ext.core.files import write_json

SHARE = 0.1
# In the raw dataset: each faulty case, and its kind of fault.
PLANTED = "planted_faults.json"


def shifted(labels, rng):
    """By 3 to 6 voxels, in any direction within the slices."""
    length, angle = rng.uniform(3, 6), rng.uniform(0, 2 * np.pi)
    return shift(labels, np.round([0, length * np.sin(angle), length * np.cos(angle)]), order=0)


def swapped(labels, rng):
    one, other = rng.choice(np.unique(labels[labels > 0]), 2, replace=False)
    return np.where(labels == one, other, np.where(labels == other, one, labels))


def structure_missing(labels, rng):
    return labels * (labels != rng.choice(np.unique(labels[labels > 0])))


def slices_missing(labels, rng):
    """A run of 20% to 35% of the labelled slices, which may lie at either end."""
    labelled = np.flatnonzero(labels.any((1, 2)))
    count = max(1, round(rng.uniform(0.2, 0.35) * len(labelled)))
    first, damaged = rng.integers(len(labelled) - count + 1), labels.copy()
    damaged[labelled[first : first + count]] = 0
    return damaged


FAULTS = (shifted, swapped, structure_missing, slices_missing)


def plant(source: Path, target: Path, seed: int) -> None:
    shutil.copytree(source, target, copy_function=shutil.copyfile)
    files, rng, planted = sorted((target / "labelsTr").glob("*.nii.gz")), np.random.default_rng(seed), {}
    for index, fault in zip(rng.permutation(len(files))[: round(SHARE * len(files))], cycle(FAULTS)):
        image = sitk.ReadImage(files[index])
        damaged = sitk.GetImageFromArray(fault(sitk.GetArrayFromImage(image).astype(np.uint8), rng))
        damaged.CopyInformation(image)
        sitk.WriteImage(damaged, files[index])
        planted[files[index].name.removesuffix(".nii.gz")] = fault.__name__
    write_json(target / PLANTED, planted)
