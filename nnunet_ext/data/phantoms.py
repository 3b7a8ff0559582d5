"""Synthetic 3D scans for the demo and the tests: an organ with a lesion, beside a decoy of the same brightness."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from ..core.files import write_json

LABELS = {"background": 0, "organ": 1, "lesion": 2}


def make_phantom(rng: np.random.Generator, shape: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    position = np.stack(np.meshgrid(*(np.linspace(-1, 1, n) for n in shape), indexing="ij"), axis=-1)

    def ellipsoid(centre: np.ndarray, radii: np.ndarray) -> np.ndarray:
        return np.linalg.norm((position - centre) / radii, axis=-1) < 1

    centre = rng.uniform(-0.25, 0.25, 3)
    organ = ellipsoid(centre, rng.uniform(0.5, 0.7, 3))
    lesion = ellipsoid(centre + rng.uniform(-0.2, 0.2, 3), rng.uniform(0.22, 0.32, 3)) & organ
    decoy = ellipsoid(rng.choice([-0.7, 0.7], 3), rng.uniform(0.22, 0.32, 3)) & ~organ
    shading = position @ rng.uniform(-0.2, 0.2, 3)
    image = 2 + organ + lesion + 2 * decoy + shading + rng.normal(0, 0.35, shape)
    return (100 * image).astype(np.float32), organ.astype(np.uint8) + lesion


def write_phantom_dataset(
    folder: Path,
    training_cases: int,
    test_cases: int,
    shape: Sequence[int] = (32, 32, 32),
    spacing: Sequence[float] = (1, 1, 1),
    make: Callable[[np.random.Generator, Sequence[int]], tuple[np.ndarray, np.ndarray]] = make_phantom,
    labels: Mapping[str, int] = LABELS,
) -> None:
    """In nnU-Net's raw layout, with the test cases in `imagesTs` and `labelsTs`. The same on every call."""
    rng = np.random.default_rng(0)
    for index in range(training_cases + test_cases):
        part, name = "Tr" if index < training_cases else "Ts", f"phantom_{index:03d}"
        paths = folder / f"images{part}" / f"{name}_0000.nii.gz", folder / f"labels{part}" / f"{name}.nii.gz"
        for voxels, path in zip(make(rng, shape), paths, strict=True):
            image = sitk.GetImageFromArray(voxels)
            image.SetSpacing([float(mm) for mm in reversed(spacing)])
            path.parent.mkdir(parents=True, exist_ok=True)
            sitk.WriteImage(image, path)
    description = {"channel_names": {"0": "MR"}, "labels": labels, "numTraining": training_cases}
    write_json(folder / "dataset.json", {**description, "file_ending": ".nii.gz"})
