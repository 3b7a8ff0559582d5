"""Which cases of a comparison to show, and where to cut them."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from ..core.threads import map_in_threads
from ..scans.geometry import Geometry
from ..scans.landmarks import busiest_voxel
from ..scans.reading import reader_for
from .comparison import Comparison
from .folder_scores import AllScores, Scorer, as_array
from .lesions import false_lesions, least_voxels
from .metrics import structure_mask
from .report.pictures import CasePicture, Painter
from .statistics import foreground_mean
from .tables import shown

WORST_CASES, FALSE_LESION_CASES = 5, 2
MAX_MODELS = 4
WORST, FALSE_LESION, MEDIAN = "Among the worst", "Among the largest false lesions", "The median"


def _remark(scores: Mapping[str, AllScores], label: str) -> str:
    parts = [f"{label} has Dice {scores[label].dice:.3f}"] if len(scores) > 1 else []
    if missed := sum(each.lesions_missed for each in scores.values()):
        parts.append(f"missed lesions: {missed}")
    if false := sum(each.lesions_false for each in scores.values()):
        parts.append(
            f"false lesions: {false}, of {shown(sum(each.false_volume for each in scores.values()) / 1000)} mL"
        )
    return "; ".join(parts)


def _trouble(
    kind: str, label: str, reference: np.ndarray, prediction: np.ndarray, scorer: Scorer, grid: Geometry
) -> np.ndarray:
    is_known = reference != scorer.labels.ignore_label
    true, found = (structure_mask(side, scorer.structures[label]) & is_known for side in (reference, prediction))
    if kind == FALSE_LESION:
        spacing = grid.spacing[np.array(grid.shape) > 1].tolist()
        return false_lesions(true, found, least_voxels(scorer.min_lesion, spacing))
    errors = true ^ found
    return errors if kind == WORST and errors.any() else true | found


def worst_cases(comparison: Comparison) -> list[CasePicture]:
    """The best model's lowest Dice, its largest false lesions in other cases, and its median."""
    scorer, paired = comparison.scorer, [entry for entry in comparison.entries if entry.is_paired]
    ranked = sorted(paired, key=lambda entry: -entry.mean("dice"))[:MAX_MODELS]
    scores, labels = ranked[0].scores, list(scorer.structures)
    dice, false = (dict(zip(scores, as_array(scores, measure), strict=True)) for measure in ("dice", "false_volume"))
    means = {case: foreground_mean(row[None]) for case, row in dice.items() if np.isfinite(row).any()}
    by_dice = sorted(means, key=means.__getitem__)
    kinds = dict.fromkeys(by_dice[:WORST_CASES], WORST)
    by_false = sorted(
        (case for case in by_dice[WORST_CASES:] if false[case].any()), key=lambda case: -false[case].max()
    )
    kinds |= dict.fromkeys(by_false[:FALSE_LESION_CASES], FALSE_LESION)
    if by_dice:
        kinds.setdefault(by_dice[len(by_dice) // 2], MEDIAN)
    painter = Painter(
        scorer, reader_for(scorer.dataset_json, next(iter(ranked[0].files.values()))[0]), comparison.scan_of
    )

    def paint(case: str) -> CasePicture:
        kind = kinds[case]
        label = labels[false[case].argmax() if kind == FALSE_LESION else np.nanargmin(dice[case])]
        # The reference has no title, which no model can share.
        files: dict[str, Path] = {"": ranked[0].files[case][0], **{each.title: each.files[case][1] for each in ranked}}
        maps, grid = painter.read(files)
        voxel = busiest_voxel(_trouble(kind, label, maps[""], maps[ranked[0].title], scorer, grid))
        remarks = list(filter(None, [_remark(scores[case], label)]))
        return painter.paint(case, f"{kind}: {case}, Dice {means[case]:.3f}", remarks, maps, grid, voxel)

    return map_in_threads(paint, kinds)
