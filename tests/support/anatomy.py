"""Phantoms with a left and a right organ, and ways to store them in any order."""

from itertools import permutations, product

import numpy as np
import SimpleITK as sitk

from nnunet_ext.data.phantoms import write_phantom_dataset

ORDERS = ["".join(letters) for axes in permutations(("LR", "PA", "SI")) for letters in product(*axes)]
PAIRED_LABELS = {"background": 0, "Niere_links": 1, "Niere_rechts": 2}


def make_pair(rng, shape):
    """Two equal organs at the back, in LPS. Only their side tells them apart."""
    position = np.stack(np.meshgrid(*(np.linspace(-1, 1, n) for n in shape), indexing="ij"), axis=-1)
    labels = np.zeros(shape, np.uint8)
    for value, side in ((1, 0.5), (2, -0.5)):
        centre = np.array([0.2, 0.3, side]) + rng.uniform(-0.08, 0.08, 3)
        labels[np.linalg.norm((position - centre) / [0.6, 0.45, 0.35], axis=-1) < 1] = value
    image = 200 + 200 * (labels > 0) + rng.normal(0, 20, shape)
    # Unequal margins, for the crop to find.
    image[:1], image[:, -2:], image[:, :, :1] = 0, 0, 0
    return image.astype(np.float32), labels


def write_paired_dataset(folder, spacing=(1, 1, 1), orders=()):
    write_phantom_dataset(folder, 6, 1, (13, 18, 25), spacing, make_pair, PAIRED_LABELS)
    for case, order in enumerate(orders):
        for path in folder.glob(f"*Tr/phantom_{case:03d}*"):
            store_as(path, order)


def store_as(path, order, target=None):
    sitk.WriteImage(sitk.DICOMOrient(sitk.ReadImage(path), order), target or path)


def in_lps(path):
    return sitk.GetArrayFromImage(sitk.DICOMOrient(sitk.ReadImage(path), "LPS"))
