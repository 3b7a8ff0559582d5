import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

from nnunet_ext.compat.checkpoint_names import list_checkpoints
from nnunet_ext.core.errors import InputError
from nnunet_ext.crossval import train_fold
from nnunet_ext.crossval.inputs import ModelInputs
from nnunet_ext.crossval.jobs import Job, plan_jobs
from nnunet_ext.crossval.local import LocalRunner, gpu_slots
from nnunet_ext.crossval.supervise import DONE, FAILED, SKIPPED, Lines, supervise
from nnunet_ext.store.fold_folder import FINAL, LATEST
from nnunet_ext.store.model_folder import ModelFolder
from support.workspace import DATASET, SHORT, call, edit_json, load_checkpoint

TRAINER = "nnUNetTrainer3DTU"
CROSSVAL = ("crossval", "-d", 1, "-c", "3d_fullres", "-device", "cpu")


def test_folds_are_trained_once_and_a_failure_stops_no_other(workspace, tmp_path):
    workspace.plan("3dtu", *SHORT)
    call("nnunet-ext", "split", "-d", 1, "--group-by", ".+", "--folds", 2)
    workspace.plan("scanext", *SHORT, name="broken")
    edit_json(
        workspace.preprocessed / "broken.json",
        lambda plans: plans["configurations"]["3d_fullres"]["nnunet_ext"].update(
            initial_weights={"path": "gone.pth", "sha256": "", "channels": []}
        ),
    )
    with pytest.raises(InputError, match="1 of 2 folds did not finish") as error:
        call("nnunet-ext", *CROSSVAL, "-p", "broken", "short", "-tr", "nnUNetTrainerSCANeXt", TRAINER, "-f", 1)
    assert "gone.pth, which is missing" in error.value.output
    finished = workspace.model(TRAINER) / f"fold_1/{FINAL}"
    written = finished.stat().st_mtime_ns
    output = call("nnunet-ext", *CROSSVAL, "-p", "short", "-tr", TRAINER)
    assert finished.stat().st_mtime_ns == written

    summaries = [json.loads(path.read_text()) for path in workspace.model(TRAINER).glob("*/validation/summary.json")]
    dice = [each["Dice"] for s in summaries for case in s["metric_per_case"] for each in case["metrics"].values()]
    assert f"Dice {sum(dice) / 12:.4f} on the 6 cases of folds 0 1" in output
    folders = {"IN": workspace.raw / "imagesTs", "OUT": tmp_path / "out"}
    assert "folds 0 1" in call(*(folders.get(word, word) for word in shlex.split(output.splitlines()[-1])))

    settings = workspace.plans()["configurations"]["3d_fullres"]["nnunet_ext"]
    for epochs, outcome in ((3, pytest.raises(InputError, match="epochs 2 -> 3")), (2, nullcontext())):
        settings["training"]["epochs"] = epochs
        edit_json(
            workspace.preprocessed / "short.json",
            lambda plans: plans["configurations"]["3d_fullres"].update(nnunet_ext=settings),
        )
        with outcome:
            call("nnunet-ext", *CROSSVAL, "-p", "short", "-tr", TRAINER)

    edit_json(workspace.preprocessed / "splits_final.json", lambda split: split.reverse())
    with pytest.raises(InputError, match="validated on another split"):
        call("nnunet-ext", *CROSSVAL, "-p", "short", "-tr", TRAINER)


def test_a_stock_fold_killed_while_saving_goes_on_from_its_other_checkpoint(workspace, monkeypatch):
    monkeypatch.setenv("nnUNet_n_proc_DA", "0")
    trainer = workspace.train_briefly("nnUNetTrainer_1epoch")
    os.truncate(Path(trainer.output_folder, FINAL), 1000)
    assert "cross-validation Dice" in call("nnunet-ext", *CROSSVAL, "-tr", "nnUNetTrainer_1epoch", "-f", 0)
    log = Path(trainer.output_folder, "crossval.log").read_text()
    assert f"{FINAL} is damaged" in log
    assert "Epoch 0" not in log


def test_a_stock_folds_validation_goes_on_where_it_was_killed(workspace, monkeypatch):
    monkeypatch.setenv("nnUNet_n_proc_DA", "0")
    folder = Path(workspace.train_briefly("nnUNetTrainer_1epoch").output_folder)
    (job,) = plan_jobs(DATASET, [("nnUNetTrainer_1epoch", "nnUNetPlans")], "3d_fullres", ["0"], ["-device", "cpu"])
    monkeypatch.setattr(sys, "argv", job.command[3:])
    train_fold.main()
    expected, (whole, cut) = job.summary(), sorted(folder.glob("validation/*.nii.gz"))
    written = whole.stat().st_mtime_ns
    (folder / "validation/summary.json").unlink()
    os.truncate(cut, 30)
    train_fold.main()
    assert whole.stat().st_mtime_ns == written
    assert job.summary()["foreground_mean"]["TP"] == expected["foreground_mean"]["TP"]


def started_stock_fold(workspace, monkeypatch):
    monkeypatch.setenv("nnUNet_n_proc_DA", "0")
    folder = Path(workspace.train_briefly("nnUNetTrainer_1epoch").output_folder)
    (folder / FINAL).rename(folder / LATEST)
    return folder


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("nnUNetPlans", lambda plans: plans["configurations"]["3d_fullres"].update(batch_size=9), r"batch_size . -> 9"),
        ("nnUNetPlans", lambda plans: plans.update(transpose_forward=[2, 1, 0]), "transpose_forward"),
        ("dataset", lambda content: content["labels"].update(vessel=3), "labels in dataset.json changed"),
        ("splits_final", lambda split: split[0]["val"].append(split[0]["train"].pop()), "val gained phantom_00"),
    ],
)
def test_a_stock_model_is_not_continued_with_other_inputs(workspace, monkeypatch, file, change, message):
    folder = started_stock_fold(workspace, monkeypatch)
    ModelInputs(ModelFolder(folder.parent)).write_record(folder)
    (job,) = plan_jobs(DATASET, [("nnUNetTrainer_1epoch", "nnUNetPlans")], "3d_fullres", ["1"], [])
    edit_json(workspace.preprocessed / f"{file}.json", change)
    with pytest.raises(InputError, match=message):
        call("nnunet-ext", *CROSSVAL, "-tr", "nnUNetTrainer_1epoch", "-f", 1)
    # As a job that was queued before the change.
    monkeypatch.setattr(sys, "argv", job.command[3:])
    with pytest.raises(InputError, match=message):
        train_fold.main()


def test_a_trainer_that_edits_its_plans_can_be_continued(workspace, monkeypatch):
    folder = started_stock_fold(workspace, monkeypatch)
    edit_json(folder.parent / "plans.json", lambda plans: plans["configurations"]["3d_fullres"].update(batch_size=9))
    ModelInputs(ModelFolder(folder.parent)).write_record(folder)
    assert len(plan_jobs(DATASET, [("nnUNetTrainer_1epoch", "nnUNetPlans")], "3d_fullres", [], [])) == 5


@pytest.mark.parametrize("broken", [None, "3"])
def test_a_cascade_waits_for_its_whole_first_stage_and_folds_share_the_gpus(workspace, tmp_path, monkeypatch, broken):
    stages = {
        "low": {"inherits_from": "3d_fullres"},
        "cascade": {"inherits_from": "3d_fullres", "previous_stage": "low"},
    }
    edit_json(workspace.preprocessed / "nnUNetPlans.json", lambda plans: plans["configurations"].update(stages))
    jobs, events = plan_jobs(DATASET, [(TRAINER, "nnUNetPlans")], "cascade", ["1"], []), tmp_path / "events"

    def command(job):
        note = f"echo {job.configuration} $CUDA_VISIBLE_DEVICES"
        return ["sh", "-c", f"{note} 1 >> {events}; sleep 0.1; {note} -1 >> {events}; touch {job.folder}/ended"]

    def summary(job):
        return {"foreground_mean": {"Dice": 1}} if (job.folder / "ended").exists() and job.fold != broken else None

    monkeypatch.setattr(Job, "command", property(command))
    monkeypatch.setattr(Job, "summary", summary)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,GPU-abc,7")
    states = supervise(jobs, LocalRunner(gpu_slots([2, 1], 3, 1)))
    assert list(states.values()) == ([DONE] * 3 + [FAILED, DONE, SKIPPED] if broken else [DONE] * 6)
    rows = [line.split() for line in events.read_text().splitlines()]
    assert [stage for stage, *_ in rows] == ["low"] * 10 + ["cascade"] * 2 * (not broken)
    assert {gpu for _, gpu, _ in rows} == {"7", "GPU-abc"}
    assert re.fullmatch("(1-1)+", "".join(change for _, gpu, change in rows if gpu == "7"))


def test_a_fold_can_span_gpus(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert [slot["CUDA_VISIBLE_DEVICES"] for slot in gpu_slots([], 5, 2)] == ["0,1", "2,3"]
    with pytest.raises(InputError, match="There is no GPU 5"):
        gpu_slots([5], 5, 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("-f 7", "no fold 7"),
        ("-c 3d_lowres", "no configuration 3d_lowres"),
        ("-p none", "none.json does not exist; run nnUNetv2_plan_and_preprocess"),
        ("--gpus 0", "--gpus"),
        ("-tr nnUNetTrainerScanext", "nnUNetTrainerScanext is not installed.* nnUNetTrainerSCANeXt"),
    ],
)
def test_mistakes_are_named_before_any_training(workspace, options, message):
    with pytest.raises(InputError, match=message):
        call("nnunet-ext", *CROSSVAL, "-tr", TRAINER, *options.split())
    assert not workspace.results.exists()


@pytest.mark.slurm
@pytest.mark.parametrize(
    "interruption",
    [
        pytest.param(["scancel", "--signal=USR2"], id="as shortly before the time limit"),
        pytest.param(["scontrol", "requeue"], id="as on pre-emption"),
    ],
)
def test_a_slurm_job_is_requeued_and_finishes(workspace, interruption):
    for name in ("alone", "short"):
        workspace.plan("3dtu", "epochs=10", "iterations_per_epoch=20", "batch_size=2", "patch_size=8,16,8", name=name)
    options = "-p", "short", "-tr", TRAINER, "-f", 0, "--slurm", "--sbatch", "cpus-per-task=1", "mem=2G", "time=10"
    command = [shutil.which("nnunet-ext", path=Path(sys.executable).parent), *map(str, (*CROSSVAL, *options))]
    fold = workspace.model(TRAINER) / "fold_0"
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not list_checkpoints(fold):
            time.sleep(0.05)
        (script,) = fold.glob("slurm/*_submission.sh")
        subprocess.run([*interruption, script.name.partition("_")[0]], check=True)
        output, _ = process.communicate(timeout=400)
    assert process.returncode == 0, output
    assert re.search(r"(?s)Stopped after step.*Going on from checkpoint_latest", (fold / "crossval.log").read_text())
    workspace.run("nnUNetv2_train", 1, "3d_fullres", 0, "-tr", TRAINER, "-p", "alone", "-device", "cpu")
    weights = (
        load_checkpoint(workspace.model(TRAINER, name) / f"fold_0/{FINAL}")["network_weights"]
        for name in ("short", "alone")
    )
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_a_pipe_gets_each_running_folds_epoch_dice_and_time_left(workspace, monkeypatch, capsys):
    (job,) = plan_jobs(DATASET, [(TRAINER, "nnUNetPlans")], "3d_fullres", ["0"], [])
    job.folder.mkdir(parents=True)
    (job.folder / "debug.json").write_text('{"num_epochs": "100"}')
    epoch = "12:00: Epoch {}\n12:01: Pseudo dice [np.float32(0.5), np.float32(0.75)]\n12:01: Epoch time: 61.0 s\n"
    monkeypatch.setattr("nnunet_ext.crossval.supervise.MIN_SECONDS_PER_LINE", 0)
    lines = Lines({job: "running"})
    for text in ("12:00: Epoch 0\n", epoch.format(39) + "12:01: Epoch 40\n", None, "12:02: predicting a\n"):
        if text:
            job.log.write_text(text)
        lines.update(job, "running")
    assert [line.partition(": running, ")[2] for line in capsys.readouterr().out.splitlines()] == [
        "epoch 1 of 100",
        "epoch 41 of 100, pseudo Dice 0.625, 1:01:00 left",
        "predicting a",
    ]
