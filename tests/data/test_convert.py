"""On stand-in files with the downloads' names and layout."""

import json

import nibabel
import numpy as np
import pytest

from nnunet_ext.core.errors import InputError
from support.workspace import call

LAYOUTS = {
    "synapse": ("RawData/Training/img/img0001", "RawData/Training/label/label0001"),
    "covid20": ("COVID-19-CT-Seg_20cases/radiopaedia_4_85506_1", "Infection_Mask/radiopaedia_4_85506_1"),
}


def write_download(folder, source):
    for name in LAYOUTS[source]:
        (folder / name).parent.mkdir(parents=True)
        voxels = np.arange(14, dtype=np.int16).reshape(14, 1, 1).repeat(2, 1).repeat(2, 2)
        nibabel.save(nibabel.Nifti1Image(voxels, np.diag([-0.7, 0.7, 3, 1])), folder / f"{name}.nii.gz")
    return folder


@pytest.mark.parametrize(
    ("source", "case", "expected"),
    [
        ("synapse", "img0001", [0, 1, 2, 3, 4, 0, 5, 6, 7, 0, 0, 8, 0, 0]),
        ("covid20", "radiopaedia_4_85506_1", [0, 1] + [0] * 12),
    ],
)
def test_a_download_becomes_a_dataset_that_passes_the_check(empty_workspace, tmp_path, source, case, expected):
    call("nnunet-ext", "convert", source, "-i", write_download(tmp_path / "download", source), "-d", 17)
    (folder,) = empty_workspace.raw.parent.iterdir()
    assert nibabel.load(folder / "labelsTr" / f"{case}.nii.gz").get_fdata()[:, 0, 0].tolist() == expected
    assert len(json.loads((folder / "dataset.json").read_text())["labels"]) == max(expected) + 1
    assert "0 errors" in call("nnunet-ext", "check", "-d", 17)
    with pytest.raises(InputError, match="ID 17 is taken"):
        call("nnunet-ext", "convert", source, "-i", tmp_path / "download", "-d", 17)


def test_a_wrong_or_damaged_download_leaves_nothing(empty_workspace, tmp_path):
    download = write_download(tmp_path / "download", "synapse")
    with pytest.raises(InputError, match="does not hold the unpacked download"):
        call("nnunet-ext", "convert", "covid20", "-i", download, "-d", 17)
    (download / f"{LAYOUTS['synapse'][1]}.nii.gz").write_bytes(b"cut")
    with pytest.raises(InputError, match="Cannot read"):
        call("nnunet-ext", "convert", "synapse", "-i", download, "-d", 17)
    assert not list(empty_workspace.raw.parent.iterdir())
