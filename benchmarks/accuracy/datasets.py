"""Writes the phantoms and the cropped dataset of the accuracy targets into `nnUNet_raw`."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from scipy.interpolate import CubicSpline
from scipy.ndimage import gaussian_filter
from scipy.spatial import KDTree

from nnunet_ext.core.errors import InputError
from nnunet_ext.core.files import read_json, write_json
from nnunet_ext.data.phantoms import write_phantom_dataset
from nnunet_ext.scans.cases import list_cases
from nnunet_ext.store import folders

CROP_EDGE, SPECKS = 128, 24


def make_tubes(rng: np.random.Generator, shape: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """Winding tubes, 1 to 2 voxels wide, in noise and among blobs that are just as bright."""
    voxels = np.indices(shape).reshape(3, -1).T
    tubes = np.zeros(shape, bool)
    for _ in range(6):
        path = CubicSpline(range(4), rng.uniform(0, shape, (4, 3)))(np.linspace(0, 3, 800))
        radius = rng.uniform(0.55, 1.0)
        tubes |= np.isfinite(KDTree(path).query(voxels, distance_upper_bound=radius)[0]).reshape(shape)
    field = gaussian_filter(rng.normal(size=shape), 2.5)
    blobs = field > np.quantile(field, 0.97)
    image = gaussian_filter((tubes | blobs).astype(float), 0.4) + rng.normal(0, 0.25, shape)
    return (100 * (2 + image)).astype(np.float32), tubes.astype(np.uint8)


def _ball(shape: Sequence[int], centre: np.ndarray, radius: float) -> np.ndarray:
    return np.linalg.norm(np.moveaxis(np.indices(shape), 0, -1) - centre, axis=-1) < radius


def make_specks(rng: np.random.Generator, shape: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """Classes of about 30 voxels. Each has its own pair of a core's and a rim's brightness, and lies anywhere."""
    image, labels = rng.normal(0, 0.1, shape), np.zeros(shape, np.uint8)
    cells = rng.permutation(np.indices(np.floor_divide(shape, 10)).reshape(3, -1).T)
    for value, cell in zip(range(1, SPECKS + 1), cells, strict=False):
        centre = 10 * cell + 5 + rng.uniform(-1, 1, 3)
        core = _ball(shape, centre, 1.95)
        image[_ball(shape, centre, 3.2) & ~core] += (-2, -1, 0, 1)[value % 4]
        image[core] += (-4, -3, 2, 3, 4, 5)[(value - 1) // 4]
        labels[core] = value
    return (100 * (9 + image)).astype(np.float32), labels


def make_lesions(rng: np.random.Generator, shape: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """One to three bright spots of 15 to 60 voxels, in uneven tissue."""
    labels = np.zeros(shape, np.uint8)
    for _ in range(rng.integers(1, 4)):
        labels[_ball(shape, rng.uniform(4, np.subtract(shape, 4)), rng.uniform(1.5, 2.5))] = 1
    tissue = gaussian_filter(rng.normal(size=shape), 4)
    return (100 * (9 + tissue / tissue.std() + 2 * labels + rng.normal(0, 0.4, shape))).astype(np.float32), labels


PHANTOMS = {
    "tubes": (make_tubes, 60, (32, 32, 32), ["tube"]),
    "specks": (make_specks, 20, (64, 64, 64), [f"speck{number}" for number in range(1, SPECKS + 1)]),
    "lesions": (make_lesions, 30, (64, 64, 64), ["lesion"]),
}


def crop_around_labels(source: Path, target: Path) -> None:
    """Keeps every slice, and a square around the labelled voxels."""
    sitk.ProcessObject.SetGlobalWarningDisplay(False)
    dataset_json = read_json(source / "dataset.json")
    for case in list_cases(source, dataset_json).values():
        labels = sitk.GetArrayFromImage(sitk.ReadImage(case.label))
        window = []
        for indices, size in zip(np.nonzero(labels)[:0:-1], labels.shape[:0:-1], strict=True):
            start = int(np.clip((indices.min() + indices.max() - CROP_EDGE) // 2, 0, max(0, size - CROP_EDGE)))
            window.append(slice(start, start + CROP_EDGE))
        for subfolder, path in [("labelsTr", case.label), *(("imagesTr", image) for image in case.images.values())]:
            (target / subfolder).mkdir(parents=True, exist_ok=True)
            sitk.WriteImage(sitk.ReadImage(path)[window[0], window[1], :], target / subfolder / path.name)
    write_json(target / "dataset.json", dataset_json)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-d", dest="id", type=int, required=True, help="a free dataset ID")
    parser.add_argument("--crop", metavar="DATASET", help="crop this dataset, in place of writing phantoms")
    parser.add_argument("--phantom", choices=PHANTOMS, default="tubes")
    arguments = parser.parse_args()
    if taken := folders.datasets_matching(str(arguments.id)):
        raise InputError(f"The ID {arguments.id} belongs to {taken[0]}; choose another.")
    raw = folders.root(folders.RAW)
    if arguments.crop:
        crop_around_labels(raw / folders.dataset_name(arguments.crop), raw / f"Dataset{arguments.id:03d}_Cropped")
    else:
        make, cases, shape, names = PHANTOMS[arguments.phantom]
        labels = {name: value for value, name in enumerate(["background", *names])}
        folder = raw / f"Dataset{arguments.id:03d}_{arguments.phantom.title()}"
        write_phantom_dataset(folder, cases, 0, shape, make=make, labels=labels)


if __name__ == "__main__":
    main()
