"""The defaults on CUDA: compiled, in fp16, replayed. Under the dry run these have no values, and need none."""

import re
from pathlib import Path

import pytest
import torch
from torch._dynamo.utils import counters

from nnunet_ext.inference import Predictor
from nnunet_ext.store.fold_folder import FINAL
from support.workspace import CUDA, call, log_of

pytestmark = [pytest.mark.cuda, pytest.mark.inductor]
SCHEDULE = ("epochs=1", "iterations_per_epoch=20", "val_iterations_per_epoch=6", "batch_size=2")


@pytest.fixture(autouse=True)
def defaults(monkeypatch):
    monkeypatch.delenv("nnUNet_compile", raising=False)
    monkeypatch.setenv("nnUNet_n_proc_DA", "1")
    torch.compiler.reset()
    counters.clear()


@pytest.mark.parametrize(
    ("name", "network", "settings", "graphs"),
    [
        # A graph for each kind of block, however many there are of it, and one for the loss.
        ("nnUNetTrainerSCANeXt", "scanext", ["depths=2"], 3),
        ("nnUNetTrainer3DTU", "3dtu", [], 4),
        ("nnUNetTrainer3DTUMasked", "3dtu", [], 4),
        ("nnUNetTrainerExt", "unet", ["patch_size=8,16,16"], 2),
    ],
)
def test_trains_validates_saves_resumes_and_predicts(workspace, tmp_path, name, network, settings, graphs):
    workspace.plan(network, *SCHEDULE, *settings)
    first = workspace.trainer(name, "short", device=CUDA)
    first.run_training()
    resumed = workspace.trainer(name, "short", device=CUDA, num_epochs=2)
    resumed.load_checkpoint(str(Path(first.output_folder, FINAL)))
    resumed.run_training()
    resumed.perform_actual_validation()
    assert not resumed.compilation.has_failed
    assert not counters["graph_break"]
    # Validation compiles each again, and its counts of overlap.
    assert counters["stats"]["unique_graphs"] == 2 * graphs + 1
    for line in ("Epoch 1", "Replaying the training step", "Replaying the validation step", "Validation complete"):
        assert line in log_of(resumed)
    # A Triton kernel may lose its timing on some GPU, but it must run and give the right values.
    assert set(re.findall(r"is not used, as (.*)\.", log_of(resumed))) <= {"it was no faster"}
    predictor = Predictor(workspace.model(name), device="cuda")
    assert not predictor.predict_folder(workspace.raw / "imagesTs", tmp_path / "out")
    assert len(list((tmp_path / "out").glob("*.nii.gz"))) == 2


def test_a_compiler_that_fails_ends_neither_training_nor_validation(workspace, monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setenv("nnUNet_compile", "true")
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", fail)
    workspace.plan("3dtu", *SCHEDULE)
    output = call("nnUNetv2_train", 1, "3d_fullres", 0, "-tr", "nnUNetTrainer3DTU", "-p", "short")
    assert "Compilation failed, so the work goes on uncompiled. RuntimeError: Failed to find C compiler" in output
    assert "Replaying the training step" in output
    assert "Validation complete" in output
