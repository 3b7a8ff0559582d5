"""Predicts the fold's validation cases from their raw files, with nnU-Net's predictor, and scores them."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import torch
from nnunetv2.ensembling.ensemble import merge_files
from nnunetv2.evaluation.evaluate_predictions import compute_metrics
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_ext.core.device import reuse_freed_memory
from nnunet_ext.core.files import read_json
from nnunet_ext.scans.cases import list_cases
from nnunet_ext.store import folders

from .study import Study

# The Dice of each class in each case. It is NaN where neither side has the class.
Scores = dict[str, list[float]]


class HeldOutCases:
    def __init__(self, study: Study) -> None:
        raw, plans = folders.root(folders.RAW) / study.dataset, PlansManager(study.stock_plans())
        dataset_json = read_json(raw / "dataset.json")
        every_case = list_cases(raw, dataset_json)
        self.cases = {name: every_case[name] for name in study.test_cases}
        self.ending, self.labels = dataset_json["file_ending"], plans.get_label_manager(dataset_json)
        self.reader = plans.image_reader_writer_class()

    def predict(self, predictor: nnUNetPredictor, folder: Path, keep_probabilities: bool) -> None:
        folder.mkdir(exist_ok=True)
        images = [[str(path) for _, path in sorted(case.images.items())] for case in self.cases.values()]
        with redirect_stdout(sys.stderr):
            predictor.predict_from_files_sequential(
                images, [str(folder / name) for name in self.cases], keep_probabilities
            )

    def score(self, predictions: Path) -> Scores:
        labels = self.labels
        classes = labels.foreground_regions if labels.has_regions else labels.foreground_labels

        def metrics(name: str) -> dict[Any, Any]:
            files = str(self.cases[name].label), str(predictions / f"{name}{self.ending}")
            return compute_metrics(*files, self.reader, classes, labels.ignore_label)["metrics"]

        return {name: [float(of_class["Dice"]) for of_class in metrics(name).values()] for name in self.cases}


def load_predictor(study: Study, run: str, model: str) -> nnUNetPredictor:
    reuse_freed_memory()
    predictor = nnUNetPredictor(use_mirroring=study.mirroring, device=torch.device(study.device), allow_tqdm=False)
    folder = study.run_folder(run) / "results" / study.dataset / model
    predictor.initialize_from_trained_model_folder(str(folder), [study.fold])
    return predictor


def predict(study: Study, run: str, model: str, keep_probabilities: bool) -> Scores:
    test_set, predictions = HeldOutCases(study), study.run_folder(run) / "predictions"
    test_set.predict(load_predictor(study, run, model), predictions, keep_probabilities)
    return test_set.score(predictions)


def ensemble(study: Study, run: str, members: list[str]) -> Scores:
    test_set, predictions = HeldOutCases(study), study.run_folder(run) / "predictions"
    predictions.mkdir(exist_ok=True)
    for name in test_set.cases:
        probabilities = [str(study.run_folder(member) / "predictions" / f"{name}.npz") for member in members]
        merge_files(probabilities, str(predictions / name), test_set.ending, test_set.reader, test_set.labels)
    return test_set.score(predictions)
