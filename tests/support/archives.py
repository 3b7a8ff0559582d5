"""The files that released versions stored, as `tests/released/make_archive.py` packed them."""

import shutil
import tarfile
from functools import cache
from pathlib import Path

import numpy as np

from nnunet_ext.inference import Predictor

from .models import predict_with_stock, read

CASE = "phantom_006"
ARCHIVE_DIRECTORY = Path(__file__).parents[1] / "released"


@cache
def _extract(format_version, parent_directory):
    directory = parent_directory / f"format_{format_version}"
    with tarfile.open(ARCHIVE_DIRECTORY / f"format_{format_version}.tar.xz") as packed:
        packed.extractall(directory, filter="data")
    return directory


def restore_preprocessed_data(workspace, tmp_path):
    """Put the phantoms into `workspace` as nnU-Net 2.8.1 preprocessed them for every archive: in their files' order."""
    shutil.rmtree(workspace.preprocessed)
    shutil.copytree(_extract(3, tmp_path.parent) / "preprocessed", workspace.preprocessed)


def restore_archive(format_version, workspace, tmp_path):
    """Put the archive's plans and models into `workspace`, and return a private copy of all its files."""
    directory = shutil.copytree(_extract(format_version, tmp_path.parent), tmp_path / "archive")
    restore_preprocessed_data(workspace, tmp_path)
    shutil.copytree(directory / "preprocessed", workspace.preprocessed, dirs_exist_ok=True)
    shutil.copytree(directory / "results", workspace.results)
    return directory


def predict_with_ours(model, source, target):
    assert not Predictor(model, device="cpu").predict_folder(source, target, save_probabilities=True)


PREDICTORS = {"stock": predict_with_stock, "ours": predict_with_ours}


def assert_predicts_as_released(predictor, model, archive):
    found, expected = archive / predictor, np.load(archive / f"{predictor}_{model.name}.npz")
    PREDICTORS[predictor](model, archive / "scans", found)
    probabilities = np.load(found / f"{CASE}.npz")["probabilities"][:, ::2, ::2]
    if predictor == "ours":
        np.testing.assert_allclose(probabilities, expected["probabilities"], atol=1e-4)
    # nnU-Net's sums in fp16 have so few digits at a tile's corners that the last bit of a logit can show there.
    assert np.abs(probabilities - expected["probabilities"]).mean() < 1e-4
    assert (read(found / f"{CASE}.nii.gz") == expected["labels"]).mean() > 0.999
