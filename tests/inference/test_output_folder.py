"""An output folder loses nothing of the user's, and keeps nothing stale."""

import json
import shutil
import time

import numpy as np
import pytest
import torch

from nnunet_ext.core.errors import InputError
from nnunet_ext.inference import Predictor
from nnunet_ext.inference.output_folder import ARGUMENTS, RECORDS
from support.models import predict_with_stock, read, write_model, write_scan
from support.workspace import call, edit_json, load_checkpoint


@pytest.fixture
def model(preprocessed, tmp_path):
    return write_model(preprocessed, tmp_path)


@pytest.fixture
def source(tmp_path):
    for name in "ab":
        write_scan(tmp_path / f"in/{name}_0000.nii.gz", shape=(8, 12, 10))
    return tmp_path / "in"


@pytest.fixture
def target(tmp_path):
    return tmp_path / "out"


def predict(model, source, target, **options):
    """The cases that it worked on."""
    done, predictor = [], Predictor(model, device="cpu", mirroring=False)
    predictor.predict_folder(source, target, report=lambda name, *_: done.append(name), **options)
    return sorted(done)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_refused(message, model, source, target, **options):
    before = contents(target)
    with pytest.raises(InputError, match=message):
        predict(model, source, target, **options)
    assert contents(target) == before


def retrain(model):
    path = model / "fold_0/checkpoint_final.pth"
    checkpoint = load_checkpoint(path)
    next(iter(checkpoint["network_weights"].values())).neg_()
    torch.save(checkpoint, path)


@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize("name", ["b.nii.gz", "b.npz", "dataset.json", "plans.json"])
def test_a_users_file_is_never_replaced(model, source, target, name, resume):
    target.mkdir()
    (target / name).write_text("drawn by hand")
    assert_refused(f"would replace {name}", model, source, target, resume=resume)


def test_an_input_is_never_replaced(model, source):
    shutil.copy(source / "a_0000.nii.gz", source / "a_0000_0000.nii.gz")
    assert_refused("would replace the input a_0000.nii.gz", model, source, source)


def test_a_corrected_prediction_is_never_replaced(model, source, target):
    predict(model, source, target)
    write_scan(target / "a.nii.gz")
    assert_refused("would replace a.nii.gz", model, source, target)
    assert predict(model, source, target, resume=True) == []


def test_continuing_predicts_again_a_case_whose_scan_is_another(model, source, target):
    predict(model, source, target)
    scan = write_scan(source / "b_0000.nii.gz", shape=(9, 11, 12))
    assert predict(model, source, target, resume=True) == ["b"]
    assert read(target / "b.nii.gz").shape == read(scan).shape


def test_continuing_with_other_weights_is_refused(model, source, target):
    predict(model, source, target)
    retrain(model)
    assert_refused(r"other settings \(weights", model, source, target, resume=True)


def test_a_rerun_leaves_no_old_probabilities_and_no_old_mask_of_a_failed_case(model, source, target):
    predict(model, source, target, save_probabilities=True)
    old = read(target / "a.nii.gz")
    retrain(model)
    (source / "b_0000.nii.gz").write_text("cut short")
    predict(model, source, target)
    assert [path.name for path in target.glob("[ab].*")] == ["a.nii.gz"]
    assert not np.array_equal(read(target / "a.nii.gz"), old)


def test_other_cases_may_stay_only_if_the_same_model_made_them(model, source, target):
    predict(model, source, target)
    (source / "a_0000.nii.gz").unlink()
    assert predict(model, source, target) == ["b"]
    assert (target / "a.nii.gz").exists()
    retrain(model)
    assert_refused("holds predictions of a from other models", model, source, target)


def test_nnunets_predictions_are_continued_with_a_word_and_never_replaced(model, source, target, caplog):
    predict_with_stock(model, source, target)
    assert_refused("would replace a.nii.gz", model, source, target)
    for path in target.glob("b[._]*"):
        path.unlink()
    assert predict(model, source, target, resume=True) == ["b"]
    assert caplog.text.count("Keeping a, with no record") == 1
    assert predict(model, source, target, resume=True) == []


def test_a_folder_of_format_1_is_continued_and_its_labels_are_never_replaced(model, source, target):
    start = time.time() - 1
    predict(model, source, target)
    shutil.rmtree(target / RECORDS)
    (target / "cases.csv").unlink()
    settings = json.loads((target / ARGUMENTS).read_text())["nnunet_ext"]["settings"]
    then = {key: settings[key] for key in ("models", "postprocessing", "checkpoint", "step_size", "mirroring")}
    edit_json(target / ARGUMENTS, lambda content: content.update(nnunet_ext={"settings": then, "since": start}))
    (target / "b.nii.gz").unlink()
    assert predict(model, source, target, resume=True) == ["b"]
    with pytest.raises(InputError, match=r"would replace a\.nii\.gz"):
        predict(model, source, target)


def test_the_command_takes_nnunets_short_flag_and_variables(model, source, target, monkeypatch):
    predict(model, source, target)
    command = "nnunet-ext", "predict", "-i", source, "-o", target, "-m", model, "-device", "cpu", "--c", "--disable_tta"
    assert "done with" not in call(*command)
    monkeypatch.setenv("nnUNet_npp", "-1")
    with pytest.raises(SystemExit):
        call(*command)
