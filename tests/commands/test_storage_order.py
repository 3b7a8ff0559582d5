"""The same anatomy gives the same labels, however it is stored."""

import json
import shutil

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from nnunetv2.ensembling.ensemble import merge_files
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_ext.compat.release import IS_NNUNET_2_8
from nnunet_ext.core.errors import InputError
from nnunet_ext.inference import Predictor
from nnunet_ext.store.preprocessed import PreprocessedData
from support.anatomy import ORDERS, in_lps, store_as, write_paired_dataset
from support.models import predict_with_stock, read, write_model
from support.workspace import Workspace, edit_json

TRAINER = "nnUNetTrainerExt"
MIXED = ["LPS", "RAS", "PIR", "LPS", "RAI", "LPS"]
SETTINGS = "epochs=1", "iterations_per_epoch=100", "val_iterations_per_epoch=1", "batch_size=2", "lr=0.01"


def use_reader(workspace, name):
    edit_json(workspace.raw / "dataset.json", lambda content: content.update(overwrite_image_reader_writer=name))


@pytest.fixture(scope="module", params=["SimpleITKIO", "SimpleITKIOWithReorient"])
def mixed(tmp_path_factory, request):
    """A model that was trained on scans in several orders, with the default reader of either nnU-Net release."""
    workspace = Workspace(tmp_path_factory.mktemp("mixed"))
    write_paired_dataset(workspace.raw, orders=MIXED)
    use_reader(workspace, request.param)
    workspace.preprocess("3d_fullres")
    with pytest.MonkeyPatch.context() as monkeypatch:
        workspace.activate(monkeypatch)
        raw = workspace.raw.rename(workspace.root / "raw")
        # Without the raw data the planner has to take nnU-Net's, and the trainer to turn every case.
        workspace.plan("unet", *SETTINGS, "patch_size=16,16,24")
        raw.rename(workspace.raw)
        trainer = workspace.trainer(TRAINER, "short", fold="all")
        trainer.run_training()
        trainer.perform_actual_validation(save_probabilities=True)
    return workspace


def in_orders(workspace, folder, orders):
    folder.mkdir()
    for order in orders:
        store_as(workspace.raw / "imagesTs/phantom_006_0000.nii.gz", order, folder / f"{order}_0000.nii.gz")
    return folder


def dice(found, truth):
    return min(2 * np.sum((found == c) & (truth == c)) / (np.sum(found == c) + np.sum(truth == c)) for c in (1, 2))


def test_a_dataset_of_mixed_orders_learns_the_sides_and_is_validated_on_each_cases_grid(mixed):
    for truth in mixed.raw.glob("labelsTr/*"):
        assert dice(read(mixed.model(TRAINER) / "fold_all/validation" / truth.name), read(truth)) > 0.85


def test_all_48_orders_give_the_same_labels_on_their_own_grids(mixed, tmp_path):
    source = in_orders(mixed, tmp_path / "in", ORDERS)
    assert not Predictor(mixed.model(TRAINER), device="cpu", mirroring=False).predict_folder(source, tmp_path / "out")
    expected = read(tmp_path / "out/LPS.nii.gz")
    assert dice(expected, read(mixed.raw / "labelsTs/phantom_006.nii.gz")) > 0.85
    for order in ORDERS:
        given, made = sitk.ReadImage(source / f"{order}_0000.nii.gz"), sitk.ReadImage(tmp_path / f"out/{order}.nii.gz")
        assert made.IsSameImageGeometryAs(given)
        np.testing.assert_array_equal(in_lps(tmp_path / f"out/{order}.nii.gz"), expected)


def test_nnunets_own_predictor_gives_them_too(mixed, tmp_path):
    shutil.copytree(mixed.model(TRAINER), model := tmp_path / mixed.model(TRAINER).name)
    (model / "fold_all").rename(model / "fold_0")
    predict_with_stock(model, in_orders(mixed, tmp_path / "in", ["LPS", "RAS", "SAL"]), tmp_path / "out")
    for path in tmp_path.glob("out/*.nii.gz"):
        assert dice(in_lps(path), read(mixed.raw / "labelsTs/phantom_006.nii.gz")) > 0.85


def test_nnunet_can_ensemble_the_validations_probabilities(mixed, tmp_path):
    model = mixed.model(TRAINER)
    plans, description = PlansManager(str(model / "plans.json")), json.loads((model / "dataset.json").read_text())
    for path in model.glob("fold_all/validation/*.npz"):
        writer, labels = plans.image_reader_writer_class(), plans.get_label_manager(description)
        merge_files([str(path)], str(tmp_path / "merged"), ".nii.gz", writer, labels)
        np.testing.assert_array_equal(read(tmp_path / "merged.nii.gz"), read(path.with_suffix(".nii.gz")))


def test_an_array_counts_as_stored_like_most_training_scans_unless_it_has_a_direction(mixed):
    predictor = Predictor(mixed.model(TRAINER), device="cpu")
    image, truth = (
        sitk.ReadImage(mixed.raw / "imagesTs/phantom_006_0000.nii.gz"),
        mixed.raw / "labelsTs/phantom_006.nii.gz",
    )
    assert dice(predictor.predict(sitk.GetArrayFromImage(image), (1, 1, 1)), read(truth)) > 0.85
    image, truth = sitk.DICOMOrient(image, "AIR"), sitk.DICOMOrient(sitk.ReadImage(truth), "AIR")
    labels = predictor.predict(sitk.GetArrayFromImage(image), (1, 1, 1), direction=image.GetDirection())
    assert dice(labels, sitk.GetArrayFromImage(truth)) > 0.85


def test_stock_models_of_different_orders_are_found_out_from_their_validation_and_ensembled(mixed, tmp_path):
    plans = {"image_reader_writer": "SimpleITKIO"}
    models = [write_model(mixed, tmp_path / order, plans=plans) for order in ("RAS", "PIL")]
    for model in models:
        (model / "fold_0/validation").mkdir()
        store_as(mixed.raw / "labelsTs/phantom_006.nii.gz", model.parent.name, model / "fold_0/validation/a.nii.gz")
    # One tile, since tiles do not lie quite symmetrically.
    image = sitk.GetImageFromArray(torch.randn(8, 8, 8).numpy())

    def probabilities(model, order):
        stored = sitk.DICOMOrient(image, order)
        predictor = Predictor(model, device="cpu", mirroring=False, reorient=order == "LPS")
        found = predictor.predict_probabilities(
            sitk.GetArrayFromImage(stored), (1, 1, 1), direction=stored.GetDirection()
        )
        (result := sitk.GetImageFromArray(found[1])).CopyInformation(stored)
        return sitk.GetArrayFromImage(sitk.DICOMOrient(result, "LPS"))

    as_trained = [probabilities(model, model.parent.name) for model in models]
    np.testing.assert_allclose(probabilities(models, "LPS"), np.mean(as_trained, axis=0), atol=1e-5)


def test_thick_slices_in_mixed_orders_are_turned_before_they_are_resampled(empty_workspace):
    workspace = empty_workspace
    write_paired_dataset(workspace.raw, spacing=(4, 1, 1), orders=MIXED)
    use_reader(workspace, "SimpleITKIO")
    workspace.preprocess("3d_fullres")
    with pytest.raises(InputError, match=r"phantom_002 .* resampled them along the wrong axes.*nnunet-ext plan"):
        workspace.trainer(TRAINER)
    workspace.plan("unet", *SETTINGS, "patch_size=4,16,24", "mirror_axes=all", "max_rotation=180")
    configuration = workspace.plans()["configurations"]["3d_fullres"]
    assert configuration["spacing"] == [4, 1, 1]
    data = PreprocessedData(workspace.plans(), "3d_fullres")
    assert [tuple(data.properties(case)["shape_before_cropping"]) for case in data.names] == [(13, 18, 25)] * 6

    # nnU-Net would turn these slices by up to half a turn.
    angles, planar, _, mirrored = workspace.trainer(
        TRAINER, "short"
    ).configure_rotation_dummyDA_mirroring_and_inital_patch_size()
    assert (np.degrees(angles).round().tolist(), planar, mirrored) == ([-30, 30], True, (0, 1))


def test_a_model_under_nnunets_plans_keeps_the_reader_that_stock_models_have(workspace):
    edit_json(workspace.preprocessed / "nnUNetPlans.json", lambda plans: plans["configurations"].pop("2d"))
    trainer = workspace.train_briefly("nnUNetTrainer3DTU")
    saved = json.loads((trainer.model_folder.path / "plans.json").read_text())
    assert saved["image_reader_writer"] == ("SimpleITKIO" if IS_NNUNET_2_8 else "SimpleITKIOWithReorient")
    order = Predictor(trainer.model_folder.path, device="cpu").ensemble.training_scans[0].order
    assert (order.usual, order.targets) == ("LPS", ("LPS" if IS_NNUNET_2_8 else "RAS",))
