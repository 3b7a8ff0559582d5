"""Results without the work: label files that are changed copies, and cross-validations made of them."""

import csv
import json

import numpy as np
import SimpleITK as sitk
import torch
from nnunetv2.evaluation.evaluate_predictions import compute_metrics
from nnunetv2.imageio.simpleitk_reader_writer import SimpleITKIO
from nnunetv2.utilities.json_export import recursive_fix_for_json_export

from .models import read, write_model
from .workspace import load_checkpoint


def rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def rewrite(source, target, change):
    image = sitk.GetImageFromArray(change(read(source)))
    image.CopyInformation(sitk.ReadImage(source))
    target.parent.mkdir(parents=True, exist_ok=True)
    sitk.WriteImage(image, target)


def _summarised(truth, prediction):
    case = compute_metrics(str(truth), str(prediction), SimpleITKIO(), [1, 2])
    recursive_fix_for_json_export(case)
    return {**case, "prediction_file": f"/elsewhere/{prediction.name}"}


def add_run(workspace, network, shift, folds=((0, 1, 2), (3, 4, 5)), name="3d_fullres", **changes):
    """A cross-validation whose predictions are the truth, moved by `shift` voxels."""
    model = write_model(workspace, workspace.results, network, name, folds=range(len(folds)), **changes)
    for fold, cases in enumerate(folds):
        folder, files = model / f"fold_{fold}", [f"phantom_00{case}.nii.gz" for case in cases]
        for file in files:
            rewrite(workspace.raw / "labelsTr" / file, folder / "validation" / file, lambda x: np.roll(x, shift, 1))
        truths = [workspace.raw / "labelsTr" / file for file in files]
        summary = {"metric_per_case": [_summarised(path, folder / "validation" / path.name) for path in truths]}
        (folder / "validation/summary.json").write_text(json.dumps(summary))
        log = {"epoch_start_timestamps": [0, 9000], "epoch_end_timestamps": [1800, 12600], "mean_fg_dice": [0.4, 0.7]}
        torch.save(
            {**load_checkpoint(folder / "checkpoint_final.pth"), "logging": log}, folder / "checkpoint_final.pth"
        )
    return model
