"""Turns the public downloads of two of the papers' datasets into nnU-Net's raw layout."""

import re
import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nibabel
import numpy as np

from ..core.errors import InputError, some
from ..core.files import write_json
from ..core.threads import map_in_threads
from ..store import folders


@dataclass(frozen=True)
class Source:
    title: str
    # Patterns for the end of a file's path. Their group pairs an image with its label.
    image_pattern: str
    label_pattern: str
    case_prefix: str
    channel: str
    # Our label names in order, with their values in the download. Other values become background.
    labels: Mapping[str, int]
    expected: str


SOURCES = {
    "synapse": Source(
        "Synapse",
        r"/Training/img/img(\d{4})\.nii\.gz",
        r"/Training/label/label(\d{4})\.nii\.gz",
        "img",
        "CT",
        {
            "spleen": 1,
            "right_kidney": 2,
            "left_kidney": 3,
            "gallbladder": 4,
            "liver": 6,
            "stomach": 7,
            "aorta": 8,
            "pancreas": 11,
        },
        "Training/img/img0001.nii.gz and Training/label/label0001.nii.gz",
    ),
    "covid20": Source(
        "Covid20",
        r"/COVID-19-CT-Seg_20cases/(\w+)\.nii\.gz",
        r"/Infection_Mask/(\w+)\.nii\.gz",
        "",
        # The paper normalises each scan to zero mean and unit variance.
        "zscore",
        {"infection": 1},
        "COVID-19-CT-Seg_20cases/coronacases_001.nii.gz and Infection_Mask/coronacases_001.nii.gz",
    ),
}


def _pair_files(source: Source, download: Path) -> dict[str, tuple[Path, Path]]:
    files = sorted(download.absolute().rglob("*.nii.gz"))
    images, labels = (
        {match[1]: path for path in files if (match := re.search(f"{pattern}$", path.as_posix(), re.IGNORECASE))}
        for pattern in (source.image_pattern, source.label_pattern)
    )
    if not images or not labels:
        raise InputError(f"{download} does not hold the unpacked download, with files such as {source.expected}.")
    if unpaired := sorted(images.keys() ^ labels.keys()):
        raise InputError(f"{download} lacks the image or the label of {some(unpaired)}.")
    return {source.case_prefix + key: (images[key], labels[key]) for key in images}


def _write_label(source: Source, path: Path, target: Path) -> None:
    try:
        image: Any = nibabel.load(path)
        original = np.rint(np.asanyarray(image.dataobj))
    except Exception as error:
        raise InputError(f"Cannot read {path}: {error}") from error
    converted = np.zeros(original.shape, np.uint8)
    for new, old in enumerate(source.labels.values(), start=1):
        converted[original == old] = new
    nibabel.save(nibabel.Nifti1Image(converted, image.affine, image.header, dtype=np.uint8), target)


def convert(source_name: str, download: Path, dataset_id: int) -> tuple[Path, int]:
    """The new dataset's folder, which appears whole or not at all, and its number of cases."""
    if (source := SOURCES.get(source_name.lower())) is None:
        raise InputError(f"Unknown dataset {source_name!r}; use {' or '.join(SOURCES)}.")
    raw = folders.root(folders.RAW)
    if taken := folders.datasets_matching(str(dataset_id)):
        raise InputError(f"ID {dataset_id} is taken by {taken[0]}; choose another -d.")
    pairs, target = _pair_files(source, download), raw / f"Dataset{dataset_id:03d}_{source.title}"
    raw.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=raw) as scratch:
        folder = Path(scratch, "dataset")
        for subfolder in ("imagesTr", "labelsTr"):
            (folder / subfolder).mkdir(parents=True)

        def convert_case(name: str) -> None:
            shutil.copyfile(pairs[name][0], folder / "imagesTr" / f"{name}_0000.nii.gz")
            _write_label(source, pairs[name][1], folder / "labelsTr" / f"{name}.nii.gz")

        map_in_threads(convert_case, pairs)
        labels = {name: value for value, name in enumerate(["background", *source.labels])}
        description = {"channel_names": {"0": source.channel}, "labels": labels, "numTraining": len(pairs)}
        write_json(folder / "dataset.json", {**description, "file_ending": ".nii.gz"})
        folder.rename(target)
    return target, len(pairs)
