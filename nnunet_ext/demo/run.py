"""Makes phantoms, plans, trains two folds of each network, predicts with their ensemble and reports."""

import os
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

import torch
from nnunetv2.run.run_training import get_trainer_from_args

from ..core.errors import InputError
from ..core.files import read_json
from ..data.phantoms import write_phantom_dataset
from ..evaluation.cross_validations import compare_models
from ..evaluation.folder_scores import Scorer, as_array
from ..evaluation.study_report import StudyReport
from ..inference import Predictor
from ..planning.planner import ASSUMED_GIB, FULLRES, plan
from ..planning.request import make_request
from ..store import folders

DATASET = "Dataset900_Phantoms"
FOLDS = (0, 1)
NSD_TOLERANCE = 1.0
TRAINING_CASES, TEST_CASES = 20, 4
SETTINGS = ["epochs=4", "iterations_per_epoch=40", "val_iterations_per_epoch=4", "batch_size=2"]
Report = Callable[[str], None]


class EpochReporter:
    """Joins nnU-Net's loggers, to show each epoch's Dice."""

    def __init__(self, report: Report, prefix: str) -> None:
        self.report, self.prefix = report, prefix

    def log(self, key: str, value: Any, step: int) -> None:
        if key == "mean_fg_dice":
            self.report(f"{self.prefix}, epoch {step}: pseudo Dice {value:.2f}")

    def update_config(self, config: dict) -> None:
        pass

    def log_summary(self, key: str, value: Any) -> None:
        pass


def _train(network: str, device: torch.device, report: Report) -> tuple[str, str]:
    """The network's title and its results folder."""
    request = make_request(network, "tiny", SETTINGS)
    title = request.family.title
    report(f"Planning {title}")
    plans = plan(DATASET, request, ASSUMED_GIB).path.stem
    for fold in FOLDS:
        trainer = get_trainer_from_args(DATASET, FULLRES, fold, request.family.trainer, plans, device=device)
        trainer.logger.loggers.append(EpochReporter(report, f"  {title} fold {fold}"))
        trainer.run_training()
        trainer.perform_actual_validation()
    return title, trainer.output_folder_base


def _predict(model_folder: str, raw: Path, target: Path, device: torch.device) -> dict[str, float]:
    """Mean Dice per label on the test cases."""
    if failures := Predictor(model_folder, FOLDS, device=device).predict_folder(raw / "imagesTs", target):
        raise InputError(f"Prediction failed: {failures}")
    scorer = Scorer(read_json(raw / "dataset.json"), NSD_TOLERANCE)
    dice = as_array(scorer.score_folders(raw / "labelsTs", target), "dice")
    return dict(zip(scorer.structures, dice.mean(0).tolist(), strict=True))


def run_demo(output: Path, device: torch.device, report: Report) -> None:
    """Points nnU-Net's three variables into `output` for the rest of the process."""
    raw = output / folders.RAW / DATASET
    if output.exists() and not raw.is_dir() and (output.is_file() or any(output.iterdir())):
        raise InputError(f"{output} holds other files; give -o a new or empty folder.")
    for variable in (folders.RAW, folders.PREPROCESSED, folders.RESULTS):
        os.environ[variable] = str(output.resolve() / variable)
    # Compiling would take longer than this much training.
    os.environ["nnUNet_compile"] = "false"  # noqa: SIM112
    report(f"Making {TRAINING_CASES + TEST_CASES} phantoms. Device: {device}. nnU-Net's log: {output / 'demo.log'}")
    write_phantom_dataset(raw, TRAINING_CASES, TEST_CASES)
    scores = {}
    with (output / "demo.log").open("w") as log, redirect_stdout(log), redirect_stderr(log):
        for network in ("scanext", "3dtu"):
            title, model_folder = _train(network, device, report)
            report(f"Predicting with both folds of {title}")
            scores[title] = _predict(model_folder, raw, output / "predictions" / title, device)
    report(f"Dice on {TEST_CASES} phantoms that no fold has seen:")
    for title, dice in scores.items():
        report(f"  {title:8}" + "".join(f"  {name} {value:.3f}" for name, value in dice.items()))
    comparison = compare_models(DATASET, (), None, NSD_TOLERANCE)
    report(f"Cross-validation: {comparison.verdict}")
    report(f"Open the report: {StudyReport.of(comparison).write_cross_validation(output / 'report')}")
