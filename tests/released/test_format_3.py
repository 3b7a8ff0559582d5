"""What format 3 stored besides models: a fold under a time budget, a bundle, predictions and an imported dataset."""

import json
import shutil

import numpy as np
import pytest

from nnunet_ext.inference import Predictor
from support.archives import assert_predicts_as_released, restore_archive
from support.models import read
from support.results import rows
from support.workspace import call

IMPORTED = "Dataset002_Imported"


@pytest.fixture
def archive(workspace, tmp_path):
    return restore_archive(3, workspace, tmp_path)


def test_a_fold_stopped_under_a_time_budget_ends_as_it_did_in_its_release(workspace, archive):
    names = "-tr", "nnUNetTrainer3DTU", "-p", "stopped_time_budget"
    output = call("nnUNetv2_train", 1, "3d_fullres", 0, *names, "-device", "cpu", "--c")
    assert "Going on from checkpoint_latest.pth" in output
    assert "Timing this" not in output
    assert_predicts_as_released("ours", workspace.model("nnUNetTrainer3DTU", "stopped_time_budget"), archive)


def test_a_bundle_predicts_the_same(archive, tmp_path):
    assert not Predictor(archive / "bundle.zip", device="cpu").predict_folder(archive / "scans", tmp_path / "out")
    expected = read(archive / "predictions/phantom_006.nii.gz")
    assert (read(tmp_path / "out/phantom_006.nii.gz") == expected).mean() > 0.999


def test_a_prediction_directory_keeps_its_cases_and_takes_more(workspace, archive):
    predictions = archive / "predictions"
    written_at = (predictions / "phantom_006.nii.gz").stat().st_mtime_ns
    expected_rows = rows(predictions / "cases.csv")
    shutil.copy(workspace.raw / "imagesTs/phantom_007_0000.nii.gz", archive / "scans")
    model = workspace.model("nnUNetTrainerExt", "finished_unet")
    call("nnunet-ext", "predict", "-i", archive / "scans", "-o", predictions, "-m", model, "-device", "cpu", "--c")
    assert (predictions / "phantom_006.nii.gz").stat().st_mtime_ns == written_at
    actual_rows = rows(predictions / "cases.csv")
    assert actual_rows[:2] == expected_rows
    assert [row["case"] for row in actual_rows[2:]] == ["phantom_007"] * 2


def test_an_imported_dataset_takes_more_cases_and_keeps_its_test_set(workspace, archive):
    shutil.copytree(archive / "imported", workspace.root, dirs_exist_ok=True)
    raw = workspace.raw.with_name(IMPORTED)
    record_path = workspace.preprocessed.with_name(IMPORTED) / "splits_record.json"
    test_cases = json.loads(record_path.read_text())["held_out"]
    expected_labels = {path.name: read(path) for path in raw.glob("labelsTr/*")}
    table = archive / "import_source/cases.csv"
    table.write_text(table.read_text() + "added,10,imagesTs/phantom_010_0000.nii.gz,labelsTs/phantom_010.nii.gz\n")
    call("nnunet-ext", "import", table, "-d", 2, "--name", "Imported")
    call("nnunet-ext", "split", "-d", 2)
    assert json.loads((raw / "dataset.json").read_text())["numTraining"] == 11
    np.testing.assert_equal({name: read(raw / "labelsTr" / name) for name in expected_labels}, expected_labels)
    assert json.loads(record_path.read_text())["held_out"] == test_cases
    split = json.loads(record_path.with_name("splits_final.json").read_text())
    validated = {case for fold in split for case in fold["val"]}
    assert (len(test_cases), len(validated), validated & set(test_cases)) == (2, 9, set())
