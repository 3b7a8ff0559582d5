from collections.abc import Mapping
from pathlib import Path
from typing import Any

import nibabel
import numpy as np

from . import nifti
from .geometry import get_reader_turn
from .reading import REORIENTING


def write_labels_file(labels: np.ndarray, properties: Mapping[str, Any], reader: Any, like: Path, path: Path) -> None:
    """`labels` and `properties` are in the order in which `reader` gave the file `like`, whose grid they get."""
    as_nifti = nifti.is_nifti(like) and nifti.is_nifti(path) and like.exists()
    if as_nifti and reader in (*REORIENTING, *REORIENTING.values()):
        in_file_order = labels if reader in REORIENTING else get_reader_turn(properties).inverse.apply(labels)
        nifti.write_like(in_file_order.T, like, path)
        return
    reader().write_seg(labels, str(path), properties)
    if as_nifti:
        written: Any = nibabel.load(path, mmap=False)
        nifti.write_like(np.asarray(written.dataobj), like, path)


def for_reorienting_writers(properties: Mapping[str, Any], order: str | None) -> dict[str, Any]:
    """With these, nnU-Net's reorienting writers leave an array that is in the file's order as it is.

    They are given such arrays when nnU-Net 2.8 ensembles the validation's probabilities.
    """
    if itk := properties.get("sitk_stuff"):
        return {**properties, "sitk_stuff": {"original_orientation": order, **itk}}
    affine = properties["nibabel_stuff"]["original_affine"]
    return {**properties, "nibabel_stuff": {"original_affine": np.eye(4), "reoriented_affine": affine}}
