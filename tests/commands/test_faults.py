"""Kills the real command again and again. `--kills 20` is the full test."""

import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch

from nnunet_ext.store.fold_folder import FINAL
from support.workspace import call, load_checkpoint

TRAINER = "nnUNetTrainer3DTUMasked"


def wait_for(condition, process):
    while process.poll() is None and not condition():
        time.sleep(0.0005)


def test_a_training_killed_at_random_ends_with_the_weights_of_one_left_alone(workspace, tmp_path, request):
    kills, rng, log = request.config.getoption("--kills"), random.Random(0), tmp_path / "log"
    settings = f"epochs={4 * kills}", "iterations_per_epoch=10", "batch_size=2", "patch_size=8,16,8"
    for name in ("alone", "killed"):
        workspace.plan("3dtu", *settings, name=name)
    arguments = ["1", "3d_fullres", "0", "-tr", TRAINER, "-device", "cpu", "--c", "-p"]
    workspace.run("nnUNetv2_train", *arguments, "alone")
    fold = workspace.model(TRAINER, "killed") / "fold_0"
    moments = {
        "training": lambda: ": Epoch " in log.read_text(),
        "checkpoint": lambda: ": Epoch " in log.read_text() and any(fold.glob("checkpoint_*.partial")),
        "validation": lambda: "predicting" in log.read_text(),
    }
    late = max(1, kills // 6)
    early = [("training", signal.SIGKILL), ("training", signal.SIGTERM), ("checkpoint", signal.SIGKILL)] * kills
    for moment, number in [*early[: kills - late], *[("validation", signal.SIGKILL)] * late]:
        with log.open("w") as output:
            command = [sys.executable, "-u", Path(sys.executable).with_name("nnUNetv2_train"), *arguments, "killed"]
            process = subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True)
        wait_for(moments[moment], process)
        time.sleep(rng.uniform(0, {"training": 0.2, "checkpoint": 0.002, "validation": 0.03}[moment]))
        assert process.poll() is None, log.read_text()[-3000:]
        os.killpg(process.pid, number)
        assert process.wait() == (143 if number == signal.SIGTERM else -signal.SIGKILL), log.read_text()[-3000:]
    assert "cross-validation Dice" in call(
        "nnunet-ext", "crossval", "-d", 1, "-c", "3d_fullres", "-tr", TRAINER, "-p", "killed", "-f", 0, "-device", "cpu"
    )
    found, expected = (
        load_checkpoint(workspace.model(TRAINER, name) / f"fold_0/{FINAL}") for name in ("killed", "alone")
    )
    torch.testing.assert_close(found["network_weights"], expected["network_weights"], rtol=0, atol=0)
    assert found["logging"]["train_losses"] == expected["logging"]["train_losses"]
