"""A preprocessed dataset of any geometry, with the plans that nnU-Net would make for its patch."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from nnunetv2.training.dataloading.nnunet_dataset import comp_blosc2_params, nnUNetDatasetBlosc2

from nnunet_ext.core.files import write_json
from nnunet_ext.planning.networks import UNET
from nnunet_ext.planning.shared_data import CONFIGURATION_KEYS
from nnunet_ext.store import folders
from nnunet_ext.store.preprocessed import CROPPED_SHAPE

DATASET = "Dataset901_Synthetic"
ORGAN_SIZE = 16


@dataclass(frozen=True)
class Geometry:
    patch: Sequence[int]
    spacing: Sequence[float]
    channels: int
    classes: int
    batch_size: int = 2


GEOMETRIES = {
    "abdomen": Geometry((64, 128, 128), (2, 1, 1), channels=1, classes=9),
    "brain": Geometry((128, 128, 128), (1, 1, 1), channels=4, classes=4),
    # nnU-Net's default plans for ACDC and for the Decathlon's hippocampus task.
    "heart": Geometry((14, 256, 224), (6, 1.5, 1.5), channels=1, classes=4, batch_size=5),
    "hippocampus": Geometry((40, 56, 40), (1, 1, 1), channels=1, classes=3, batch_size=7),
}


def _get_image_shape(geometry: Geometry) -> list[int]:
    return [3 * side // 2 for side in geometry.patch]


def _write_case(path: Path, geometry: Geometry, rng: np.random.Generator) -> None:
    shape = _get_image_shape(geometry)
    coarse = rng.integers(-2 * geometry.classes, geometry.classes, size=[-(-n // ORGAN_SIZE) for n in shape]).clip(0)
    labels = coarse.astype(np.int8)[np.ix_(*(np.arange(n) // ORGAN_SIZE for n in shape))][None]
    image = rng.standard_normal((geometry.channels, *shape), np.float32) + labels
    locations = {label: rng.permutation(np.argwhere(labels == label))[:10_000] for label in range(1, geometry.classes)}
    blocks, chunks = comp_blosc2_params(image.shape, geometry.patch)
    properties = {"class_locations": locations, "spacing": list(geometry.spacing), CROPPED_SHAPE: shape}
    nnUNetDatasetBlosc2.save_case(image, labels, properties, str(path), chunks, blocks)


@contextmanager
def synthetic_dataset(geometry: Geometry, batch_size: int) -> Iterator[str]:
    """Points `nnUNet_preprocessed` at a temporary folder that holds it."""
    with TemporaryDirectory() as root:
        os.environ[folders.PREPROCESSED] = root
        folder, rng = Path(root, DATASET), np.random.default_rng(0)
        (folder / "nnUNetPlans_3d_fullres").mkdir(parents=True)
        for case in ("a", "b"):
            _write_case(folder / "nnUNetPlans_3d_fullres" / case, geometry, rng)
        configuration = {
            **dict.fromkeys(CONFIGURATION_KEYS),
            "data_identifier": "nnUNetPlans_3d_fullres",
            "batch_size": batch_size,
            "patch_size": geometry.patch,
            "spacing": geometry.spacing,
            "median_image_size_in_voxels": _get_image_shape(geometry),
            "use_mask_for_norm": [False] * geometry.channels,
            "batch_dice": False,
            "architecture": UNET.architecture(UNET.options(), geometry.patch, geometry.spacing),
        }
        plans = {"dataset_name": DATASET, "plans_name": "nnUNetPlans", "transpose_forward": [0, 1, 2]}
        write_json(folder / "nnUNetPlans.json", {**plans, "configurations": {"3d_fullres": configuration}})
        labels = {"background": 0, **{f"class_{label}": label for label in range(1, geometry.classes)}}
        channels = dict.fromkeys(map(str, range(geometry.channels)), "MR")
        write_json(folder / "dataset.json", {"labels": labels, "channel_names": channels})
        write_json(folder / "dataset_fingerprint.json", {})
        write_json(folder / "splits_final.json", [{"train": ["a"], "val": ["b"]}])
        yield DATASET
