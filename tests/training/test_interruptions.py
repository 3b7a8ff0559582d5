import json
import os
import shlex
import signal
import subprocess
import sys
import time
from multiprocessing import active_children
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from filelock import FileLock

from nnunet_ext.compat.checkpoint_names import list_checkpoints
from nnunet_ext.core import locks
from nnunet_ext.core.errors import InputError
from nnunet_ext.store import fold_folder
from nnunet_ext.store.checkpoint_file import read_checkpoint
from nnunet_ext.store.fold_folder import LATEST, PREVIOUS
from nnunet_ext.store.provenance import record_in
from nnunet_ext.training import checkpoints, data, divergence
from support.workspace import call, edit_json, load_checkpoint

TRAINER = "nnUNetTrainer3DTUMasked"
SETTINGS = ("epochs=3", "iterations_per_epoch=3", "val_iterations_per_epoch=2", "batch_size=2", "patch_size=8,16,8")


@pytest.fixture
def fold(workspace):
    # As nnUNetv2_train does. Another number of threads would sum in another order.
    torch.set_num_threads(os.cpu_count())
    workspace.plan("3dtu", *SETTINGS)
    return workspace.model(TRAINER) / "fold_0"


def start(workspace, at=None, do=None, hook="train_step", **attributes):
    """Trains, and calls `do` with the trainer and the batch before each call of `hook` whose number is in `at`."""
    trainer, calls = workspace.trainer(TRAINER, "short", **attributes), []
    step = getattr(trainer, hook)

    def hooked(batch):
        if len(calls) in (at or ()):
            do(trainer, batch)
        calls.append(None)
        return step(batch)

    setattr(trainer, hook, hooked)
    trainer.run_training()
    return trainer


def send(number):
    return lambda *_: os.kill(os.getpid(), number)


def resume():
    return call("nnUNetv2_train", 1, "3d_fullres", 0, "-tr", TRAINER, "-p", "short", "-device", "cpu", "--c")


def outcome(fold):
    checkpoint = load_checkpoint(fold / fold_folder.FINAL)
    logged = {key: values for key, values in checkpoint["logging"].items() if "timestamps" not in key}
    return {name: weight.numpy() for name, weight in checkpoint["network_weights"].items()}, logged


@pytest.mark.parametrize(
    ("number", "hook", "at"),
    [(signal.SIGTERM, "train_step", 0), (signal.SIGINT, "train_step", 4), (signal.SIGTERM, "validation_step", 3)],
)
def test_a_run_stopped_within_an_epoch_ends_as_one_left_alone(workspace, fold, number, hook, at):
    start(workspace)
    expected, handler = outcome(fold), signal.getsignal(number)
    with pytest.raises(SystemExit) as stop:
        start(workspace, [at], send(number), hook)
    assert (stop.value.code, signal.getsignal(number)) == (128 + number, handler)
    assert f"Going on from {LATEST}" in resume()
    np.testing.assert_equal(outcome(fold), expected)


def test_sigusr1_and_the_clock_save_without_stopping(workspace, fold, monkeypatch):
    places = []

    def act(trainer, _):
        if (fold / fold_folder.LATEST).exists():
            checkpoint = read_checkpoint(fold / fold_folder.LATEST)
            places.append((checkpoint["current_epoch"], len(record_in(checkpoint)["epoch_losses"])))
        if trainer.state.step == 1:
            os.kill(os.getpid(), signal.SIGUSR1)
        if trainer.state.step == 3:
            monkeypatch.setattr(checkpoints, "monotonic", lambda: time.monotonic() + 599)

    start(workspace, range(6), act)
    assert places == [(0, 2), (0, 2), (1, 1), (1, 1)]


@pytest.mark.parametrize("damage", ["cut short", "one byte", "gone"])
def test_a_damaged_checkpoint_is_named_and_the_one_before_it_is_used(workspace, fold, damage):
    start(workspace)
    expected = outcome(fold)
    with pytest.raises(SystemExit):
        start(
            workspace,
            [3, 4],
            lambda t, _: os.kill(os.getpid(), signal.SIGTERM if t.state.step == 4 else signal.SIGUSR1),
        )
    latest = fold / fold_folder.LATEST
    content = bytearray(latest.read_bytes())
    content[content.index(read_checkpoint(latest)["network_weights"]["extractor.tokenise.bias"].numpy().tobytes())] ^= 1
    latest.write_bytes(content[:5000] if damage == "cut short" else content)
    if damage == "gone":
        latest.unlink()
        (fold / fold_folder.BEST).unlink()
    output = resume()
    assert (f"{LATEST} is damaged" in output) == (damage != "gone")
    assert f"Going on from {PREVIOUS}" in output
    np.testing.assert_equal(outcome(fold), expected)


def test_resuming_on_another_split_is_refused_with_the_difference(workspace, fold):
    start(workspace)
    moved = json.loads((workspace.preprocessed / "splits_final.json").read_text())[0]["train"][-1]
    edit_json(
        workspace.preprocessed / "splits_final.json", lambda split: split[0]["val"].append(split[0]["train"].pop())
    )
    with pytest.raises(InputError, match=f"train lost {moved}; val gained {moved}"):
        resume()


def test_a_fold_that_another_process_trains_is_left_alone(workspace, fold, monkeypatch):
    start(workspace)
    monkeypatch.setattr(locks, "LOCK_WAIT_SECONDS", 0)
    with FileLock(fold / ".training.lock"), pytest.raises(InputError, match="Another process is working on"):
        start(workspace)
    assert (fold / fold_folder.FINAL).exists()


def spoil(_, batch):
    batch["data"][0, 0, 0, 0, 0] = torch.nan


@pytest.mark.parametrize("settings", [["norm=batch"], ["optimizer=sgd"]])
def test_a_step_that_is_not_finite_is_skipped_and_counted(workspace, fold, settings):
    workspace.plan("3dtu", *SETTINGS, *settings)
    start(workspace, [1, 5], spoil)
    weights, logged = outcome(fold)
    assert all(
        np.isfinite(values).all() for values in (*weights.values(), logged["train_losses"], logged["val_losses"])
    )
    assert record_in(read_checkpoint(fold / fold_folder.FINAL))["skipped_steps"] == 2


def test_a_run_of_such_steps_stops_with_the_cause_and_the_last_good_checkpoint(workspace, fold, monkeypatch):
    monkeypatch.setattr(divergence, "MAX_SKIPPED_IN_A_ROW", 3)
    monkeypatch.setattr(divergence, "STEPS_PER_CHECK", 4)
    with pytest.raises(InputError, match=r"images were not finite.* last good checkpoint is .*checkpoint_best\."):
        start(workspace, range(3, 9), spoil)


def test_weights_that_are_not_finite_are_never_saved(workspace, fold):
    with pytest.raises(InputError, match="is no longer finite"):
        start(workspace, [4], lambda trainer, _: next(trainer.network.parameters()).data.fill_(torch.inf))
    weights = [w for path in list_checkpoints(fold) for w in read_checkpoint(path)["network_weights"].values()]
    assert weights
    assert all(weight.isfinite().all() for weight in weights)


def test_out_of_memory_ends_with_a_plan_command_that_fits(workspace):
    def run_out(*_):
        raise torch.OutOfMemoryError

    workspace.plan("3dtu", "epochs=7", "batch_size=500")
    trainer = workspace.trainer(TRAINER, "short")
    trainer.on_train_epoch_start = run_out
    with pytest.raises(InputError, match="Out of memory") as error:
        trainer.run_training()
    command = shlex.split(str(error.value).splitlines()[-1])
    call(*command)
    configuration = workspace.plans(command[command.index("--name") + 1])["configurations"]["3d_fullres"]
    assert configuration["batch_size"] < 500
    assert configuration["nnunet_ext"]["training"]["epochs"] == 7


@pytest.mark.parametrize(("number", "ending"), [(signal.SIGKILL, RuntimeError), (signal.SIGTERM, SystemExit)])
def test_a_dead_worker_is_an_error_and_a_signal_to_all_is_a_clean_stop(workspace, fold, monkeypatch, number, ending):
    def signal_the_workers(trainer, _):
        for worker in trainer.dataloader_train._crops._workers:
            os.kill(worker.pid, number)
        if number == signal.SIGTERM:
            os.kill(os.getpid(), number)

    monkeypatch.setattr(data, "data_workers", lambda device: 1)
    with pytest.raises(ending, match=r"DataLoader worker|143"):
        start(workspace, [1], signal_the_workers)
    assert not active_children()


@pytest.mark.parametrize("loader", ["dataloader_train", "dataloader_val"])
def test_an_error_while_one_loader_closes_leaves_no_worker_of_the_other(workspace, fold, monkeypatch, loader):
    def fail_now_and_when_closing(trainer, _):
        getattr(trainer, loader)._crops._workers_done_event.set = Mock(side_effect=RuntimeError("second"))
        raise RuntimeError("first")

    monkeypatch.setattr(data, "data_workers", lambda device: 1)
    with pytest.raises(RuntimeError, match="second") as error:
        start(workspace, [1], fail_now_and_when_closing)
    # The traceback keeps the trainer alive, as it does when the error ends the program.
    assert error.tb
    assert not active_children()


def test_a_script_that_fails_with_its_workers_running_still_ends(workspace, fold):
    script = (
        "import torch; from nnunetv2.run.run_training import get_trainer_from_args as get; "
        "from nnunet_ext.training import data; data.data_workers = lambda device: 1; "
        f"trainer = get('1', '3d_fullres', 0, '{TRAINER}', 'short', device=torch.device('cpu')); "
        "trainer.on_train_start(); next(trainer.dataloader_train); next(trainer.dataloader_val); raise SystemExit(7)"
    )
    assert subprocess.run([sys.executable, "-c", script], cwd=workspace.root, timeout=120).returncode == 7


def test_a_checkpoint_records_where_it_came_from(workspace, fold):
    first, second = (
        record_in(
            read_checkpoint(Path(workspace.train_briefly(TRAINER, "short", fold=f).output_folder, fold_folder.FINAL))
        )
        for f in (0, 1)
    )
    assert first["split"] == json.loads((workspace.preprocessed / "splits_final.json").read_text())[0]
    assert first["split_sha256"] != second["split_sha256"]
    assert (first["seed"], first["hardware"]["device"]) == (12345, "cpu")
    assert torch.__version__.startswith(first["versions"]["torch"])


def test_a_resumed_epoch_counts_the_time_that_it_had_before(workspace, fold):
    def wait_and_stop(*_):
        time.sleep(1)
        os.kill(os.getpid(), signal.SIGTERM)

    with pytest.raises(SystemExit):
        start(workspace, [4], wait_and_stop)
    resume()
    log = load_checkpoint(fold / fold_folder.FINAL)["logging"]
    assert log["epoch_end_timestamps"][1] - log["epoch_start_timestamps"][1] > 1


def test_a_checkpoint_that_does_not_fit_on_the_disk_is_reported_with_that_cause(tmp_path):
    def save_to_a_full_disk(path):
        Path(path).symlink_to("/dev/full")
        torch.save(torch.zeros(10**6), path)

    with pytest.raises(OSError, match=r"could not be written \(No space left on device\)"):
        checkpoints.CheckpointWriter().write(tmp_path / fold_folder.LATEST, save_to_a_full_disk)


def test_the_cpu_gets_no_more_threads_than_omp_num_threads_allows(workspace, fold, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    resume()
    torch.set_num_threads(os.cpu_count())
    assert record_in(read_checkpoint(fold / fold_folder.FINAL))["hardware"]["threads"] == 1
