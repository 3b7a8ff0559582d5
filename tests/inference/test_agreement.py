"""`nnunet-ext predict` against nnU-Net's own predictor, with the same weights."""

import json

import numpy as np
import pytest
import torch
from nnunetv2.ensembling.ensemble import merge_files
from nnunetv2.evaluation.evaluate_predictions import load_summary_json
from nnunetv2.postprocessing.remove_connected_components import remove_all_but_largest_component_from_segmentation
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from nnunet_ext.compat.preprocessed_files import read_case_properties
from nnunet_ext.inference import Predictor
from nnunet_ext.inference.output_folder import RECORDS
from nnunet_ext.scans.geometry import get_reader_turn
from support.models import REGIONS, predict_with_stock, read, write_model, write_scan
from support.workspace import SHORT, call

TORCH_RESAMPLING = {
    f"resampling_fn_{of}{part}": value
    for of in ("data", "probabilities")
    for part, value in (("", "resample_torch_fornnunet"), ("_kwargs", {"is_seg": False, "force_separate_z": False}))
}
TRANSPOSED = {"transpose_forward": [1, 2, 0], "transpose_backward": [2, 0, 1], "plans_name": "transposed"}
MODELS = {
    "two folds": {"folds": (0, 3)},
    "2d": {"name": "2d"},
    "regions": {"dataset": REGIONS},
    "transposed": {"plans": TRANSPOSED},
    "coarse axis": {"spacing": [4, 1, 1]},
    "smaller than the patch": {"spacing": [3, 3, 3]},
    "masked normalisation": {"use_mask_for_norm": [True]},
    "ct": {"normalization_schemes": ["CTNormalization"]},
    "other resampling": TORCH_RESAMPLING,
    "nibabel": {"plans": {"image_reader_writer": "NibabelIO"}},
    "reoriented": {"plans": {"image_reader_writer": "NibabelIOWithReorient"}},
    "scanext": {"network": "scanext"},
    "3dtu": {"network": "3dtu"},
}


@pytest.fixture
def source(tmp_path):
    return write_scan(tmp_path / "in/case_0000.nii.gz").parent


def predict(source, target, *options):
    call("nnunet-ext", "predict", "-i", source, "-o", target, "-device", "cpu", *options)
    return target


def assert_same_prediction(ours, stock, name="case"):
    """nnU-Net sums in fp16, which leaves it few digits in an image's corners, where its weights are smallest."""
    assert (read(ours / f"{name}.nii.gz") == read(stock / f"{name}.nii.gz")).mean() > 0.995
    if (ours / f"{name}.npz").exists():
        found, expected = (np.load(folder / f"{name}.npz")["probabilities"] for folder in (ours, stock))
        assert np.quantile(np.abs(found - expected), 0.95) < 2e-3


@pytest.mark.parametrize("kind", MODELS)
def test_any_model_gives_nnunets_files(preprocessed, tmp_path, source, kind):
    model = write_model(preprocessed, tmp_path, **MODELS[kind])
    stock = predict_with_stock(model, source, tmp_path / "stock")
    assert np.bincount(read(stock / "case.nii.gz").ravel()).max() < 0.98 * read(stock / "case.nii.gz").size
    assert_same_prediction(predict(source, tmp_path / "labels", "-m", model), stock)
    ours = predict(source, tmp_path / "ours", "-m", model, "--save_probabilities")
    assert_same_prediction(ours, stock)
    assert {path.name for path in ours.iterdir()} == {RECORDS, "cases.csv", *(path.name for path in stock.iterdir())}
    found, expected = (read_case_properties(folder, "case") for folder in (ours, stock))
    assert found.pop("sitk_stuff", None) == expected.pop("sitk_stuff", None)
    np.testing.assert_equal(found, expected)


def test_a_cascade_takes_its_first_stage_from_files_or_runs_it(preprocessed, tmp_path, source):
    lowres = write_model(preprocessed, tmp_path, name="3d_lowres", spacing=[2, 2, 2])
    cascade = write_model(preprocessed, tmp_path, name="3d_cascade_fullres", previous_stage="3d_lowres")
    first = predict(source, tmp_path / "first", "-m", lowres)
    stock = predict_with_stock(cascade, source, tmp_path / "stock", first)
    assert_same_prediction(predict(source, tmp_path / "given", "-m", cascade, "-prev_stage_predictions", first), stock)
    assert_same_prediction(predict(source, tmp_path / "both", "-m", cascade, "--save_probabilities"), stock)


@pytest.mark.parametrize("dataset", [{}, REGIONS], ids=["labels", "regions"])
def test_models_with_different_plans_ensemble_as_in_nnunet(preprocessed, tmp_path, source, dataset):
    models = [
        write_model(preprocessed, tmp_path, "scanext", dataset=dataset, plans=TRANSPOSED, spacing=[1, 1.5, 1]),
        write_model(preprocessed, tmp_path, "3dtu", dataset=dataset, folds=(0, 1)),
        write_model(preprocessed, tmp_path, name="2d", dataset=dataset),
    ]
    files = [str(predict_with_stock(model, source, tmp_path / str(i)) / "case.npz") for i, model in enumerate(models)]
    first = Predictor(models[0]).models[0]
    merge_files(files, str(tmp_path / "case"), ".nii.gz", first.plans.image_reader_writer_class(), first.labels, True)
    assert_same_prediction(predict(source, tmp_path / "ours", "-m", *models, "--save_probabilities"), tmp_path)


def test_arrays_and_postprocessing_give_what_files_give(preprocessed, tmp_path, source):
    model, image = write_model(preprocessed, tmp_path), read(source / "case_0000.nii.gz")
    files, untouched = predict(source, tmp_path / "out", "-m", model, "--save_probabilities"), image.copy()
    predictor, spacing = Predictor(model, device="cpu"), (1.3, 0.7, 0.8)
    labels = predictor.predict(image, spacing)
    assert (labels == read(files / "case.nii.gz")).mean() > 0.9999
    found = predictor.predict_probabilities(image[None], spacing)
    # The file has them in the orientation of the model's reader.
    to_file_order = get_reader_turn(read_case_properties(files, "case")).inverse
    saved = to_file_order.apply(np.load(files / "case.npz")["probabilities"])
    np.testing.assert_allclose(found, saved, atol=1e-5)
    np.testing.assert_array_equal(image, untouched)

    keep_largest = remove_all_but_largest_component_from_segmentation
    steps = {"postprocessing_fns": [keep_largest.__name__], "postprocessing_kwargs": [{"labels_or_regions": 1}]}
    (tmp_path / "postprocessing.json").write_text(json.dumps(steps))
    cleaned = predict(source, tmp_path / "clean", "-m", model, "--postprocessing", tmp_path / "postprocessing.pkl")
    assert (keep_largest(labels, 1) != labels).mean() > 0.001
    assert (read(cleaned / "case.nii.gz") == keep_largest(labels, 1)).mean() > 0.9999


def test_batches_and_compilation_change_nothing(preprocessed, tmp_path, source, monkeypatch):
    model, image, spacing = write_model(preprocessed, tmp_path), read(source / "case_0000.nii.gz"), (1, 1, 1)
    monkeypatch.setattr("nnunet_ext.inference.placement.BATCH_VOXELS", 1)
    expected = Predictor(model, device="cpu").predict_probabilities(image, spacing)
    batches, compile_ = [], torch.compile

    def backend(graph, inputs):
        batches.append(max(len(x) for x in inputs if x.shape[2:] == (8, 16, 16)))
        return graph.forward

    monkeypatch.setattr("nnunet_ext.inference.placement.BATCH_VOXELS", 7 * 8 * 16 * 16)
    monkeypatch.setattr(
        torch, "compile", lambda network, dynamic, **_: compile_(network, backend=backend, dynamic=dynamic)
    )
    monkeypatch.setenv("nnUNet_compile", "true")
    np.testing.assert_allclose(
        Predictor(model, device="cpu").predict_probabilities(image, spacing), expected, atol=1e-4
    )
    assert set(batches) == {7}


@pytest.mark.cuda
@pytest.mark.parametrize("network", ["unet", "scanext", "3dtu"])
@pytest.mark.parametrize("volumes_on_device", [True, False])
def test_cuda_agrees_with_the_cpu(preprocessed, tmp_path, source, network, volumes_on_device):
    model, scan = write_model(preprocessed, tmp_path, network), (read(source / "case_0000.nii.gz"), (1.3, 0.7, 0.8))
    gpu, cpu = Predictor(model, device="cuda", volumes_on_device=volumes_on_device), Predictor(model, device="cpu")
    assert (gpu.predict(*scan) == cpu.predict(*scan)).mean() > 0.99
    np.testing.assert_allclose(gpu.predict_probabilities(*scan), cpu.predict_probabilities(*scan), atol=0.02)


def test_the_end_of_a_fold_writes_what_nnunets_validation_writes(workspace):
    workspace.plan("3dtu", *SHORT, "reorient=false")
    trainer = workspace.train_briefly("nnUNetTrainer3DTU", "short", num_iterations_per_epoch=30, initial_lr=0.02)
    folder = workspace.model("nnUNetTrainer3DTU") / "fold_0/validation"
    nnUNetTrainer.perform_actual_validation(trainer, True)
    stock = folder.rename(folder.with_name("stock"))
    trainer.perform_actual_validation(True)
    assert sorted(path.name for path in folder.iterdir()) == sorted(path.name for path in stock.iterdir())
    assert_same_prediction(folder, stock, next(folder.glob("*.npz")).stem)
    found, expected = (load_summary_json(str(each / "summary.json")) for each in (folder, stock))
    assert expected["mean"][1]["Dice"] > 0.3
    assert found["mean"][1] == pytest.approx(expected["mean"][1], rel=0.02)
    assert found["foreground_mean"]["Dice"] == pytest.approx(expected["foreground_mean"]["Dice"], abs=0.005)
    assert [case["reference_file"] for case in found["metric_per_case"]] == [
        case["reference_file"] for case in expected["metric_per_case"]
    ]
