"""nnU-Net's three folders in a temporary directory, and ways to run commands on them."""

import io
import json
import os
import pickle
import shutil
import subprocess
import sys
from contextlib import redirect_stdout
from importlib.metadata import entry_points
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from nnunetv2.run.run_training import get_trainer_from_args

from nnunet_ext.compat.preprocessed_files import iterate_case_records, list_case_names
from nnunet_ext.data.phantoms import write_phantom_dataset

DATASET = "Dataset001_Phantoms"
VARIABLES = ("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results")
SHORT = ("epochs=2", "iterations_per_epoch=2", "batch_size=2")
CPU, CUDA = torch.device("cpu"), torch.device("cuda")
LABEL_FORMS = {
    "plain": {},
    "regions": {"labels": {"background": 0, "whole": [1, 2], "lesion": 2}, "regions_class_order": [1, 2]},
    "ignore": {"labels": {"background": 0, "organ": 1, "ignore": 2}},
    "regions and ignore": {
        "labels": {"background": 0, "all": [0, 1], "organ": 1, "ignore": 2},
        "regions_class_order": [1, 1],
    },
}


def use_labels(workspace, form):
    """Reads the phantoms' labels another way. With an ignore label, nnU-Net's sampler wants annotated voxels."""
    edit_json(workspace.preprocessed / "dataset.json", lambda content: content.update(LABEL_FORMS[form]))
    edit_foreground_samples(workspace, lambda locations: {**locations, (-1, 0, 1): locations[1]})


def edit_foreground_samples(workspace, change):
    """Store the changed samples as nnU-Net 2.8 does, which both releases read."""
    directory = workspace.preprocessed / "nnUNetPlans_3d_fullres"
    cases = list_case_names(directory)
    for case, (properties, locations) in zip(cases, list(iterate_case_records(directory, cases)), strict=True):
        rows = {label: np.pad(voxels, [(0, 0), (1, 0)]) for label, voxels in change(locations).items()}
        (directory / f"{case}.pkl").write_bytes(pickle.dumps({**properties, "class_locations": rows}))
        (directory / f"{case}_properties.json").unlink(missing_ok=True)
    shutil.rmtree(directory / "fg_sampling", ignore_errors=True)


def log_of(trainer):
    return Path(trainer.log_file).read_text()


def call(command, *arguments):
    """Runs an installed command's entry point in this process, which spares the imports. Returns its output."""
    (entry,) = set(entry_points(group="console_scripts", name=command))
    output = io.StringIO()
    with patch.object(sys, "argv", [command, *map(str, arguments)]), redirect_stdout(output):
        try:
            entry.load()()
        except SystemExit as stop:
            if stop.code:
                stop.output = output.getvalue()
                raise
    return output.getvalue()


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def load_checkpoint(path):
    """With nnU-Net's own loader, including the optimiser's state."""
    if Path(path).suffix == ".safetensors":
        from nnunetv2.utilities.checkpoints import load_checkpoint_file

        return load_checkpoint_file(str(path))
    return torch.load(path, map_location="cpu", weights_only=False)


class Workspace:
    def __init__(self, root, dataset=DATASET):
        self.root, self.dataset = root, dataset
        self.variables = {name: str(root / name) for name in VARIABLES}
        self.raw, self.preprocessed, self.results = (root / name / dataset for name in VARIABLES)

    @classmethod
    def create(cls, root):
        workspace = cls(root)
        write_phantom_dataset(workspace.raw, 6, 2, shape=(16, 24, 16))
        workspace.preprocess("3d_fullres", "2d")
        return workspace

    def preprocess(self, *configurations):
        with patch.dict(os.environ, self.variables):
            call("nnUNetv2_plan_and_preprocess", "-d", 1, "-c", *configurations, "-np", 1, "-npfp", 1)

    def copy_to(self, root):
        shutil.copytree(self.root, root)
        return Workspace(root)

    def activate(self, monkeypatch):
        for name, value in self.variables.items():
            monkeypatch.setenv(name, value)
        return self

    def run(self, command, *arguments, check=True):
        """Runs a command as a user would: in a new process, with no variable but nnU-Net's own three."""
        environment = {**os.environ, **self.variables}
        environment.pop("nnUNet_extTrainer", None)
        line = [str(Path(sys.executable).with_name(command)), *map(str, arguments)]
        result = subprocess.run(line, env=environment, capture_output=True, text=True, cwd=self.root)
        assert not check or result.returncode == 0, result.stdout[-2000:] + result.stderr[-4000:]
        return result

    def plan(self, network, *settings, name="short", preset="tiny", options=()):
        assignments = [part for setting in settings for part in ("--set", setting)]
        arguments = ["-d", self.dataset, "--network", network, "--preset", preset, "--name", name, *options]
        return call("nnunet-ext", "plan", *arguments, *assignments)

    def plans(self, name="short"):
        return json.loads((self.preprocessed / f"{name}.json").read_text())

    def trainer(self, name, plans="nnUNetPlans", configuration="3d_fullres", fold=0, device=CPU, **attributes):
        trainer = get_trainer_from_args(self.dataset, configuration, fold, name, plans, device=device)
        for attribute, value in attributes.items():
            setattr(trainer, attribute, value)
        return trainer

    def train_briefly(self, name, *arguments, **options):
        brief = {"num_epochs": 1, "num_iterations_per_epoch": 2, "num_val_iterations_per_epoch": 1}
        trainer = self.trainer(name, *arguments, **{**brief, **options})
        trainer.run_training()
        return trainer

    def model(self, trainer, plans="short", configuration="3d_fullres"):
        return self.results / f"{trainer}__{plans}__{configuration}"
