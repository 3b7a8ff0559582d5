import gzip
import json
import tracemalloc

import nibabel
import numpy as np
import pytest
import tifffile
from nnunetv2.imageio.nibabel_reader_writer import NibabelIO, NibabelIOWithReorient
from nnunetv2.imageio.simpleitk_reader_writer import SimpleITKIO, SimpleITKIOWithReorient

from nnunet_ext.core.errors import InputError
from nnunet_ext.inference import Predictor
from nnunet_ext.scans.nifti import GRID_FIELDS
from nnunet_ext.scans.reading import read_scan
from support.models import write_model
from support.workspace import call

VOXELS = np.random.default_rng(0).integers(1, 900, (10, 12, 9)).astype(np.int16)
AFFINE = np.diag([0.9, 0.8, 1.7, 1])
SHEARED = AFFINE + 0.15 * np.eye(4, k=1) * [0, 0, 1, 0]


def content(voxels=VOXELS, affine=AFFINE, kind=nibabel.Nifti1Image, **fields):
    """The bytes of a file, with header fields that nibabel would correct."""
    whole = kind(voxels, affine).to_bytes()
    header = kind.header_class(whole[: kind.header_class.sizeof_hdr], check=False)
    for name, value in fields.items():
        header[name] = value
    return header.binaryblock + whole[header.sizeof_hdr :]


ODD_FILES = {
    "negative spacing": gzip.compress(content(pixdim=[1, -0.9, 0.8, 1.7, 1, 1, 1, 1])),
    "zero spacing": gzip.compress(content(pixdim=[1, 0.9, 0.8, 0, 1, 1, 1, 1])),
    "zero slope": gzip.compress(content(scl_slope=0, scl_inter=-200)),
    "scaled": gzip.compress(content(scl_slope=0.37, scl_inter=-1024)),
    "not gzipped": content(),
    "metres": gzip.compress(content(affine=AFFINE / [1000, 1000, 1000, 1], xyzt_units=1)),
    "no orientation": gzip.compress(content(sform_code=0)),
    "sheared": gzip.compress(content(affine=SHEARED)),
    "NIfTI-2": gzip.compress(content(kind=nibabel.Nifti2Image)),
    "one time point": gzip.compress(content(VOXELS[..., None])),
    "2D": gzip.compress(content(VOXELS[..., 0])),
    "two gzip members": gzip.compress(content()[:999]) + gzip.compress(content()[999:]),
    "text behind the gzip": gzip.compress(content()) + b"copied",
}


@pytest.mark.parametrize("kind", ODD_FILES)
def test_what_nnunet_reads_is_read_alike(tmp_path, kind):
    (path := tmp_path / "scan.nii.gz").write_bytes(ODD_FILES[kind])
    compared = 0
    for reader in (SimpleITKIO, NibabelIO, SimpleITKIOWithReorient, NibabelIOWithReorient):
        try:
            voxels, properties = reader().read_images([str(path)])
        except Exception:
            continue
        scan, compared = read_scan([path], reader), compared + 1
        np.testing.assert_allclose(scan.voxels, voxels, rtol=1e-6, atol=1e-4)
        np.testing.assert_allclose(scan.properties["spacing"], properties["spacing"], rtol=1e-6)
        if len(direction := properties.get("sitk_stuff", {}).get("direction", ())) == 9:
            np.testing.assert_allclose(scan.properties["sitk_stuff"]["direction"], direction, atol=1e-6)
    assert compared


@pytest.mark.parametrize("reader", ["SimpleITKIO", "SimpleITKIOWithReorient"])
def test_files_that_itk_refuses_are_predicted_on_their_own_grid(preprocessed, tmp_path, reader):
    kinds, source = ["sheared", "NIfTI-2", "negative spacing"], tmp_path / "in"
    source.mkdir()
    for kind in kinds:
        (source / f"{kind}_0000.nii.gz").write_bytes(ODD_FILES[kind])
    model = write_model(preprocessed, tmp_path, plans={"image_reader_writer": reader})
    assert Predictor(model, device="cpu").predict_folder(source, tmp_path / "out") == {}
    for kind in kinds:
        given, made = (
            nibabel.load(tmp_path / name).header for name in (f"in/{kind}_0000.nii.gz", f"out/{kind}.nii.gz")
        )
        np.testing.assert_equal(*([header[field] for field in ("dim", *GRID_FIELDS)] for header in (given, made)))


@pytest.fixture
def peak_megabytes():
    tracemalloc.start()
    yield lambda: tracemalloc.get_traced_memory()[1] / 2**20
    tracemalloc.stop()


def test_a_header_that_claims_gigabytes_takes_no_memory(tmp_path, peak_megabytes):
    (path := tmp_path / "scan.nii.gz").write_bytes(gzip.compress(content(dim=[3, 1400, 1400, 1400, 1, 1, 1, 1])))
    with pytest.raises(InputError, match="cut short"):
        read_scan([path], SimpleITKIO)
    assert peak_megabytes() < 30


def test_zeros_behind_the_voxels_take_no_memory(tmp_path, peak_megabytes):
    (path := tmp_path / "scan.nii.gz").write_bytes(gzip.compress(content()) + 2000 * gzip.compress(bytes(2**20)))
    np.testing.assert_array_equal(read_scan([path], SimpleITKIO).voxels[0], VOXELS.T)
    assert peak_megabytes() < 30


def test_a_wrong_checksum_is_refused(tmp_path):
    packed = gzip.compress(content())
    (path := tmp_path / "scan.nii.gz").write_bytes(packed[:-8] + bytes(4) + packed[-4:])
    with pytest.raises(InputError, match="CRC"):
        read_scan([path], SimpleITKIO)


def write_tiff(stem, voxels):
    tifffile.imwrite(f"{stem}.tif", voxels)
    stem.with_suffix(".json").write_text('{"spacing": [3, 1, 1]}')


def write_in_metres(stem, voxels):
    stem.with_suffix(".nii").write_bytes(content(voxels.T, np.diag([0.001, 0.001, 0.003, 1]), xyzt_units=1))


@pytest.mark.parametrize(("write", "ending"), [(write_tiff, ".tif"), (write_in_metres, ".nii")])
def test_distances_are_in_millimetres(tmp_path, write, ending):
    for folder, start in (("truth", 2), ("found", 3)):
        voxels = np.zeros((8, 30, 30), np.uint8)
        voxels[start : start + 3, 2:28, 2:28] = 1
        (tmp_path / folder).mkdir()
        write(tmp_path / folder / "case", voxels)
    (tmp_path / "found/dataset.json").write_text(
        json.dumps({"labels": {"background": 0, "a": 1}, "file_ending": ending})
    )
    call("nnunet-ext", "evaluate", tmp_path / "truth", tmp_path / "found", "-o", tmp_path)
    header, row = (line.split(",") for line in (tmp_path / "metrics.csv").read_text().splitlines())
    assert float(row[header.index("hd95")]) == pytest.approx(3)


def test_a_dataset_of_tiff_stacks_passes_the_check(empty_workspace):
    raw = empty_workspace.raw
    for folder, voxels in (("imagesTr", VOXELS), ("labelsTr", (VOXELS > 800).astype(np.uint8))):
        (raw / folder).mkdir(parents=True)
        write_tiff(raw / folder / "case", voxels)
    (raw / "imagesTr/case.tif").rename(raw / "imagesTr/case_0000.tif")
    description = {"labels": {"background": 0, "a": 1}, "channel_names": {"0": "EM"}, "numTraining": 1}
    (raw / "dataset.json").write_text(json.dumps({**description, "file_ending": ".tif"}))
    assert "0 errors, 0 notes" in call("nnunet-ext", "check", "-d", 1)
