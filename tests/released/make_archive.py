"""Stores what a release writes, for later releases to open:  python make_archive.py format_N.tar.xz

Run it with that release installed and with its `tests` folder on PYTHONPATH. Never make a stored archive again.
"""

import os
import shutil
import signal
import sys
import tarfile
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from nnunet_ext.data.phantoms import write_phantom_dataset
from support.models import read
from support.workspace import Workspace, call, load_checkpoint

SMALL_3DTU = ("3dtu", "width=4", "token_width=30", "cells=1")
FINISHED = {
    "nnUNetTrainerSCANeXt": ("scanext", "stem_width=4", "embedding_stride=2,2,2"),
    "nnUNetTrainer3DTU": SMALL_3DTU,
    "nnUNetTrainer3DTUMasked": SMALL_3DTU,
    "nnUNetTrainerExt": ("unet", "width=4", "patch_size=8,16,8"),
}
# Without dropout, since a release may draw its random numbers in another way.
STOPPED = {
    "nnUNetTrainerSCANeXt": ("scanext", "stem_width=4", "width=8", "depths=1", "dropout=0"),
    "nnUNetTrainerExt": ("unet", "width=4", "patch_size=8,8,8", "optimizer=sgd"),
}
TIME_BUDGET_SETTINGS = (*SMALL_3DTU, "dropout=0", "patch_size=8,16,16")
REMAINING_STEP_COUNT = 4
IMPORTED_CASE_COUNT = 10


def train(trainer, plans, *flags):
    call("nnUNetv2_train", 1, "3d_fullres", 0, "-tr", trainer, "-p", plans, "-device", "cpu", *flags)


def store_model(model, checkpoint, archive):
    target = archive / "results" / model.name
    (target / "fold_0").mkdir(parents=True)
    for path in (*model.glob("*.json"), model / "fold_0" / checkpoint):
        shutil.copy(path, target / path.relative_to(model))
    return target / "fold_0" / checkpoint


def store_prediction(workspace, model, archive):
    """Each predictor's own, since nnU-Net's sums its tiles in fp16. Of the probabilities, every other row will do."""
    commands = {"stock": ["nnUNetv2_predict_from_modelfolder"], "ours": ["nnunet-ext", "predict"]}
    for predictor, command in commands.items():
        output = workspace.root / f"{predictor}_{model.name}"
        flags = "-f", 0, "-device", "cpu", "-npp", 1, "-nps", 1, "--save_probabilities"
        workspace.run(*command, "-i", archive / "scans", "-o", output, "-m", model, *flags)
        (labels,), (probabilities,) = output.glob("*.nii.gz"), output.glob("*.npz")
        sample = np.load(probabilities)["probabilities"][:, ::2, ::2]
        np.savez(archive / f"{predictor}_{model.name}.npz", labels=read(labels), probabilities=sample)


def store_finished(workspace, trainer, archive):
    network, *settings = FINISHED[trainer]
    plans = f"finished_{network}"
    workspace.plan(network, *settings, "epochs=1", "iterations_per_epoch=80", "batch_size=2", "lr=0.01", name=plans)
    train(trainer, plans)
    path = store_model(workspace.model(trainer, plans), "checkpoint_final.pth", archive)
    # The optimiser's state would triple the size, and only the stopped folds need it.
    torch.save({**load_checkpoint(path), "optimizer_state": None}, path)
    store_prediction(workspace, workspace.model(trainer, plans), archive)


def store_stopped(workspace, name, plans, archive):
    trainer = workspace.trainer(name, plans)
    train_step = trainer.train_step
    assert trainer.num_iterations_per_epoch > REMAINING_STEP_COUNT

    def step_and_stop(batch):
        if trainer.state.step + 1 == trainer.settings.training.steps - REMAINING_STEP_COUNT:
            os.kill(os.getpid(), signal.SIGTERM)
        return train_step(batch)

    trainer.train_step = step_and_stop
    with suppress(SystemExit):
        trainer.run_training()
    store_model(workspace.model(name, plans), "checkpoint_latest.pth", archive)
    train(name, plans, "--c")
    store_prediction(workspace, workspace.model(name, plans), archive)


def store_bundle_and_prediction_directory(workspace, archive):
    # A prediction's record identifies the checkpoint file, so it is made from the stored copy.
    model = archive / "results" / workspace.model("nnUNetTrainerExt", "finished_unet").name
    model = shutil.copytree(model, workspace.root / "stored" / workspace.dataset / model.name)
    call("nnunet-ext", "export", "--bundle", "-m", model, "-o", archive / "bundle.zip")
    call("nnunet-ext", "predict", "-i", archive / "scans", "-o", archive / "predictions", "-m", model, "-device", "cpu")


def store_imported_dataset(workspace, archive):
    """Store the source files with their table, the raw dataset, and a split with a test set."""
    source = archive / "import_source"
    write_phantom_dataset(source, IMPORTED_CASE_COUNT, 1, shape=(8, 8, 8))
    (source / "dataset.json").unlink()
    rows = ["case,patient,image:MR,labels"]
    for index in range(IMPORTED_CASE_COUNT):
        name = f"phantom_{index:03d}"
        rows.append(f"{name},{index},imagesTr/{name}_0000.nii.gz,labelsTr/{name}.nii.gz")
    (source / "cases.csv").write_text("\n".join([*rows, ""]))
    call("nnunet-ext", "import", source / "cases.csv", "-d", 2, "--name", "Imported")
    call("nnunet-ext", "split", "-d", 2, "--test-share", 0.2)
    for root in (workspace.raw.parent, workspace.preprocessed.parent):
        shutil.copytree(root / "Dataset002_Imported", archive / "imported" / root.name / "Dataset002_Imported")


def main(target):
    with TemporaryDirectory() as scratch:
        workspace = Workspace.create(Path(scratch))
        archive = Path(scratch, "archive")
        os.environ.update(workspace.variables)
        (archive / "scans").mkdir(parents=True)
        shutil.copy(min((workspace.raw / "imagesTs").iterdir()), archive / "scans")
        for trainer in FINISHED:
            store_finished(workspace, trainer, archive)
        for trainer, settings in STOPPED.items():
            plans = f"stopped_{settings[0]}"
            workspace.plan(*settings, "epochs=2", "iterations_per_epoch=6", "batch_size=2", name=plans)
            store_stopped(workspace, trainer, plans, archive)
        workspace.plan(*TIME_BUDGET_SETTINGS, name="stopped_time_budget", options=["--minutes", 0.5])
        store_stopped(workspace, "nnUNetTrainer3DTU", "stopped_time_budget", archive)
        store_bundle_and_prediction_directory(workspace, archive)
        store_imported_dataset(workspace, archive)
        excluded = shutil.ignore_patterns("nnUNetPlans_2d", "made_from")
        shutil.copytree(workspace.preprocessed, archive / "preprocessed", ignore=excluded)
        with tarfile.open(target, "w:xz") as packed:
            packed.add(archive, ".")


if __name__ == "__main__":
    main(sys.argv[1])
