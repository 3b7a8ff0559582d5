"""nnU-Net 2.9's default reader reorients every scan to RAS. The same anatomy must still get the same labels."""

import json
import shutil

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from nnunetv2.imageio.nibabel_reader_writer import NibabelIO, NibabelIOWithReorient
from nnunetv2.imageio.simpleitk_reader_writer import SimpleITKIOWithReorient
from scipy.spatial.transform import Rotation

from nnunet_ext.core.errors import InputError
from nnunet_ext.inference import Predictor
from nnunet_ext.scans import reading
from nnunet_ext.scans.reorientation import reorient_properties_to_ras
from nnunet_ext.scans.writing import write_labels_file
from support.anatomy import ORDERS, store_as, write_paired_dataset
from support.marks import needs_nnunet_2_9
from support.models import predict_with_stock, read, write_model, write_scan
from support.workspace import SHORT, call, edit_json

RAS_PLANS = {"image_reader_writer": "SimpleITKIOWithReorient"}


def write_oblique_scan(path, order):
    image = sitk.GetImageFromArray(np.arange(60, dtype=np.uint8).reshape(3, 4, 5))
    image.SetSpacing((0.7, 1.1, 3.0))
    image.SetOrigin((5, -7, 11))
    image.SetDirection(Rotation.from_euler("xyz", (10, -15, 20), degrees=True).as_matrix().ravel())
    sitk.WriteImage(sitk.DICOMOrient(image, order), path)
    return path


def remove_orientation(path):
    image = nibabel.load(path)
    stripped = nibabel.Nifti1Image(np.asarray(image.dataobj), None)
    stripped.header.set_zooms(image.header.get_zooms())
    nibabel.save(stripped, path)


def test_one_read_gives_what_nnunets_reorienting_readers_give_in_all_48_orientations(tmp_path, monkeypatch):
    monkeypatch.delattr(reading, "_read_with")
    for order in ORDERS:
        path = write_oblique_scan(tmp_path / f"{order}.nii.gz", order)
        expected_voxels, expected = SimpleITKIOWithReorient().read_images([str(path)])
        scan = reading.read_scan([path], SimpleITKIOWithReorient)
        np.testing.assert_array_equal(scan.voxels, expected_voxels)
        assert scan.properties["spacing"] == pytest.approx(expected["spacing"])
        for key, value in expected["sitk_stuff"].items():
            assert scan.properties["sitk_stuff"][key] == pytest.approx(value)
        write_labels_file(scan.voxels[0], scan.properties, SimpleITKIOWithReorient, path, tmp_path / "labels.nii.gz")
        np.testing.assert_array_equal(read(tmp_path / "labels.nii.gz"), read(path))

        voxels, properties = NibabelIO().read_images([str(path)])
        actual = reorient_properties_to_ras(properties, voxels.shape[1:])["nibabel_stuff"]["reoriented_affine"]
        expected = NibabelIOWithReorient().read_images([str(path)])[1]["nibabel_stuff"]["reoriented_affine"]
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_a_sheared_file_still_gets_the_nibabel_reader(tmp_path):
    affine = np.eye(4)
    affine[0, 1] = 0.3
    nibabel.save(nibabel.Nifti1Image(np.ones((4, 4, 4), np.float32), affine), tmp_path / "sheared.nii.gz")
    assert reading.reader_for({"file_ending": ".nii.gz"}, tmp_path / "sheared.nii.gz") is NibabelIO


@pytest.mark.parametrize("order", ["LPS", "PIR"])
def test_scans_without_an_orientation_count_as_stored_like_the_training_files(preprocessed, tmp_path, order):
    model = write_model(preprocessed, tmp_path, plans=RAS_PLANS)
    path = write_scan(tmp_path / "in/valid_0000.nii.gz", spacing=(1, 1, 1))
    store_as(path, order)
    (model / "storage_order.json").unlink()
    with pytest.raises(InputError, match="Pass direction="):
        Predictor(model, device="cpu").predict(read(path), (1, 1, 1))
    (model / "fold_0/validation").mkdir()
    shutil.copy(path, model / "fold_0/validation/case.nii.gz")
    remove_orientation(shutil.copy(path, tmp_path / "in/stripped_0000.nii.gz"))
    predictor = Predictor(model, device="cpu", mirroring=False)
    assert not predictor.predict_folder(tmp_path / "in", tmp_path / "out")
    expected = read(tmp_path / "out/valid.nii.gz")
    assert len(np.unique(expected)) > 1
    np.testing.assert_array_equal(read(tmp_path / "out/stripped.nii.gz"), expected)
    np.testing.assert_array_equal(predictor.predict(read(path), (1, 1, 1)), expected)


def test_a_model_in_file_order_is_ensembled_with_one_in_ras_whichever_comes_first(preprocessed, tmp_path):
    models = [
        write_model(preprocessed, tmp_path / "ras", plans=RAS_PLANS),
        write_model(preprocessed, tmp_path / "file_order", plans={"image_reader_writer": "SimpleITKIO"}),
    ]
    source = write_scan(tmp_path / "in/case_0000.nii.gz", shape=(8, 16, 16), spacing=(1, 1, 1)).parent
    for name, ordered in (("forward", models), ("backward", models[::-1])):
        assert not Predictor(ordered, device="cpu", mirroring=False).predict_folder(source, tmp_path / name)
    assert (read(tmp_path / "forward/case.nii.gz") == read(tmp_path / "backward/case.nii.gz")).mean() > 0.999


@pytest.mark.parametrize("dataset", ["reorient=false", "no orientation", "several planes"])
def test_our_plans_keep_the_file_order_where_ras_does_not_suit(empty_workspace, dataset):
    workspace = empty_workspace
    write_paired_dataset(workspace.raw, spacing=(4, 1, 1))
    for path in workspace.raw.glob("*Tr/*") if dataset == "no orientation" else ():
        remove_orientation(path)
    for path in workspace.raw.glob("*Tr/phantom_00[01]*") if dataset == "several planes" else ():
        image = sitk.ReadImage(path)
        image.SetDirection(sitk.DICOMOrientImageFilter_GetDirectionCosinesFromOrientation("PIR"))
        sitk.WriteImage(image, path)
    workspace.preprocess("3d_fullres")
    workspace.plan("unet", *SHORT, "patch_size=4,16,24", *["reorient=false"] * (dataset == "reorient=false"))
    plans = workspace.plans()
    assert plans["image_reader_writer"] == "SimpleITKIO"
    assert plans["configurations"]["3d_fullres"]["spacing"] == [4, 1, 1]


@needs_nnunet_2_9
def test_validation_probabilities_are_in_the_orientation_of_the_saved_reader(empty_workspace, tmp_path):
    workspace = empty_workspace
    write_paired_dataset(workspace.raw, orders=["PIR"] * 6)
    reader = {"overwrite_image_reader_writer": "SimpleITKIO"}
    edit_json(workspace.raw / "dataset.json", lambda description: description.update(reader))
    workspace.plan("unet", *SHORT, "patch_size=32,16,32", "mirror_axes=none")
    trainer = workspace.train_briefly("nnUNetTrainerExt", "short")
    trainer.perform_actual_validation(save_probabilities=True)
    model = trainer.model_folder.path
    assert json.loads((model / "plans.json").read_text())["image_reader_writer"] == "SimpleITKIOWithReorient"
    validated = min(model.glob("fold_0/validation/*.npz"))
    (tmp_path / "in").mkdir()
    shutil.copy(workspace.raw / f"imagesTr/{validated.stem}_0000.nii.gz", tmp_path / "in")
    expected = np.load(predict_with_stock(model, tmp_path / "in", tmp_path / "out") / validated.name)["probabilities"]
    assert np.abs(np.load(validated)["probabilities"] - expected).mean() < 1e-3


@needs_nnunet_2_9
def test_a_model_without_a_planned_spacing_predicts_as_nnunet_does(preprocessed, tmp_path):
    model = write_model(preprocessed, tmp_path, spacing=[None, 1, None])
    source = write_scan(tmp_path / "in/case_0000.nii.gz").parent
    call("nnunet-ext", "predict", "-i", source, "-o", tmp_path / "ours", "-m", model, "-device", "cpu")
    call("nnunet-ext", "export", "--bundle", "-m", model, "-o", tmp_path / "model.zip")
    expected = read(predict_with_stock(model, source, tmp_path / "stock") / "case.nii.gz")
    assert (read(tmp_path / "ours/case.nii.gz") == expected).mean() > 0.995
