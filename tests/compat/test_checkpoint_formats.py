"""Checkpoints of either nnU-Net release keep their guarantees under both."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from nnunet_ext.compat.checkpoint_names import list_checkpoints
from nnunet_ext.compat.safetensors_checkpoints import copy_with_checksum
from nnunet_ext.core.errors import InputError
from nnunet_ext.crossval import train_fold
from nnunet_ext.inference import Predictor
from nnunet_ext.store.checkpoint_file import compute_weights_digest, read_checkpoint
from nnunet_ext.store.checksums import is_valid_checkpoint
from nnunet_ext.store.fold_folder import BEST, FINAL, LATEST, PREVIOUS
from support.archives import ARCHIVE_DIRECTORY, restore_archive
from support.marks import needs_nnunet_2_8, needs_nnunet_2_9
from support.workspace import SHORT, call, load_checkpoint

TRAINER = "nnUNetTrainerExt"
CROSSVAL = ("nnunet-ext", "crossval", "-d", 1, "-c", "3d_fullres", "-tr", TRAINER, "-f", 0, "-device", "cpu", "-p")
# What nnUNetv2_convert_checkpoints_to_safetensors of nnU-Net 2.9.2 made of the U-Net in format 3's archive.
CONVERTED = ARCHIVE_DIRECTORY / "format_3_unet.safetensors"


@pytest.fixture
def model(workspace, tmp_path):
    """A U-Net that was trained under nnU-Net 2.8.1."""
    restore_archive(3, workspace, tmp_path)
    return workspace.model(TRAINER, "finished_unet")


def convert_to_safetensors(model):
    shutil.copy(CONVERTED, model / "fold_0/checkpoint_final.safetensors")
    (model / "fold_0/checkpoint_final.pth").unlink()


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_training_writes_checkpoints_that_nnunet_loads(workspace):
    workspace.plan("unet", *SHORT)
    trainer = workspace.train_briefly(TRAINER, "short")
    fold = Path(trainer.output_folder)
    assert sorted(path.name for path in fold.glob("checkpoint*")) == [BEST, FINAL]
    torch.testing.assert_close(load_checkpoint(fold / FINAL)["network_weights"], trainer.network.state_dict())


def test_a_save_that_writes_no_file_is_an_error(workspace, monkeypatch):
    workspace.plan("unet", *SHORT)
    monkeypatch.setattr(nnUNetTrainer, "save_checkpoint", lambda self, filename: None)
    with pytest.raises(OSError, match=r"could not be written \(nnU-Net wrote 0 files"):
        workspace.train_briefly(TRAINER, "short")


def test_a_converted_model_predicts_and_exports_the_same(model, tmp_path):
    image = np.random.default_rng(0).normal(300, 80, (16, 24, 16))
    expected = Predictor(model, device="cpu").predict_probabilities(image, (1, 1, 1))
    convert_to_safetensors(model)
    call("nnunet-ext", "export", "--bundle", "-m", model, "-o", tmp_path / "converted.zip")
    for source in (model, tmp_path / "converted.zip"):
        for name in ("checkpoint_final.pth", "checkpoint_final.safetensors"):
            actual = Predictor(source, checkpoint=name, device="cpu").predict_probabilities(image, (1, 1, 1))
            np.testing.assert_array_equal(actual, expected)


def test_crossval_keeps_a_finished_fold_after_its_conversion(workspace, model):
    trainer = workspace.trainer(TRAINER, "finished_unet")
    trainer.initialize()
    trainer.network.load_state_dict(read_checkpoint(model / "fold_0/checkpoint_final.pth")["network_weights"])
    trainer.perform_actual_validation()
    convert_to_safetensors(model)
    expected = read_files(model / "fold_0")
    assert "cross-validation Dice" in call(*CROSSVAL, "finished_unet")
    assert read_files(model / "fold_0") == expected


def test_fine_tuning_finds_its_initial_weights_after_their_conversion(workspace, model):
    call("nnunet-ext", "plan", "-d", 1, "--like", model, "--name", "tuned", "--set", "patch_size=8,16,8")
    convert_to_safetensors(model)
    trainer = workspace.train_briefly(TRAINER, "tuned")
    assert "Starting from the weights" in Path(trainer.log_file).read_text()


@needs_nnunet_2_9
def test_nnunets_converter_keeps_the_weights_and_our_record(model):
    expected = read_checkpoint(model / "fold_0/checkpoint_final.pth")
    call("nnUNetv2_convert_checkpoints_to_safetensors", "-i", model)
    for path in (*list_checkpoints(model / "fold_0"), CONVERTED):
        actual = read_checkpoint(path)
        assert path.suffix == ".safetensors"
        assert compute_weights_digest(actual) == compute_weights_digest(expected)
        assert actual["init_args"]["plans"] == expected["init_args"]["plans"]


@needs_nnunet_2_8
def test_nnunet_2_8_does_not_retrain_a_fold_that_it_cannot_load(workspace, model, monkeypatch):
    convert_to_safetensors(model)
    monkeypatch.setattr("sys.argv", ["train_fold", str(model / "fold_0"), "-device", "cpu"])
    with pytest.raises(InputError, match=r"written by nnU-Net 2\.9.*Upgrade"):
        train_fold.main()
    with pytest.raises(InputError, match=r"written by nnU-Net 2\.9.*Upgrade"):
        call("nnUNetv2_train", 1, "3d_fullres", 0, "-tr", TRAINER, "-p", "finished_unet", "-device", "cpu", "--c")
    assert [path.name for path in list_checkpoints(model / "fold_0")] == ["checkpoint_final.safetensors"]


def test_a_new_latest_checkpoint_keeps_the_old_one_in_either_format(workspace, model):
    trainer = workspace.trainer(TRAINER, "stopped_unet")
    fold = Path(trainer.output_folder)
    expected = (fold / "checkpoint_latest.pth").read_bytes()
    trainer.load_checkpoint(str(fold / LATEST))
    trainer.on_epoch_start()
    trainer.save_checkpoint(str(fold / LATEST))
    assert [path.name for path in list_checkpoints(fold)] == [LATEST, "checkpoint_previous.pth"]
    assert (fold / PREVIOUS).with_suffix(".pth").read_bytes() == expected


@given(st.data())
def test_any_corruption_of_the_tensor_data_or_truncation_is_detected(tmp_path_factory, data):
    path = tmp_path_factory.getbasetemp() / "corrupted.safetensors"
    copy_with_checksum(CONVERTED, path)
    assert is_valid_checkpoint(path)
    content = bytearray(path.read_bytes())
    data_offset = 8 + int.from_bytes(content[:8], "little")
    if data.draw(st.booleans()):
        content[data.draw(st.integers(data_offset, len(content) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    else:
        del content[data.draw(st.integers(0, len(content) - 1)) :]
    path.write_bytes(content)
    assert not is_valid_checkpoint(path)
