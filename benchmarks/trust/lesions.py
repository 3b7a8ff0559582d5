"""Our lesion-wise results beside panoptica's, on a folder of predictions."""

from pathlib import Path

import numpy as np
from panoptica import (
    CCABackend,
    ConnectedComponentsInstanceApproximator,
    InputType,
    Metric,
    NaiveThresholdMatching,
    Panoptica_Evaluator,
)

from nnunet_ext.core.files import read_json
from nnunet_ext.evaluation.folder_scores import Scorer
from nnunet_ext.evaluation.lesions import MATCH_IOU
from nnunet_ext.evaluation.metrics import structure_mask

from ..report import against, print_header, print_row


def _of_panoptica(reference: np.ndarray, prediction: np.ndarray) -> list[float]:
    evaluator = Panoptica_Evaluator(
        InputType.SEMANTIC,
        # This backend connects voxels that touch at a corner.
        ConnectedComponentsInstanceApproximator(CCABackend.cc3d),
        NaiveThresholdMatching(Metric.IOU, MATCH_IOU),
        instance_metrics=[Metric.DSC, Metric.IOU],
    )
    result = evaluator.evaluate(prediction.astype(np.uint8), reference.astype(np.uint8), verbose=False)["ungrouped"]
    dice = result.sq_dsc * result.tp / (result.tp + result.fn + result.fp) if result.tp else 0
    return [result.tp, result.fn, result.fp, result.rq if result.tp else 0, dice]


def lesions(references: Path, predictions: Path) -> None:
    scorer, ours, theirs = Scorer(read_json(predictions / "dataset.json"), min_lesion=0), [], []
    pairs = scorer.pair_folders(references, predictions)
    scores = scorer.score_files(pairs)
    for case, sides in scorer.of_each(pairs, lambda reference, prediction, grid: (reference, prediction)).items():
        for name, values in scorer.structures.items():
            if not np.isnan((own := scores[case][name]).lesion_f1):
                ours.append([own.lesions_found, own.lesions_missed, own.lesions_false, own.lesion_f1, own.lesion_dice])
                theirs.append(_of_panoptica(*(structure_mask(side, values) for side in sides)))
    print_header(f"{len(ours)} structures", ["Found, missed and false lesions", "Largest difference from panoptica"])
    print_row(np.sum(ours, 0)[:3].astype(int).tolist(), against(np.abs(np.subtract(ours, theirs)).max(), 1e-6, 9))
