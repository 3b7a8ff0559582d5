"""How well `agreement` follows the true Dice on a test set, how often it warns, and what it costs."""

import shutil
import time
from pathlib import Path
from statistics import median

import numpy as np
from scipy.stats import spearmanr

from nnunet_ext.core.files import read_json
from nnunet_ext.evaluation.folder_scores import Scorer, as_array
from nnunet_ext.inference import Predictor
from nnunet_ext.inference.output_folder import read_predictions
from nnunet_ext.scans.cases import find_scans
from nnunet_ext.scans.meanings import channel_names
from nnunet_ext.scans.reading import read_scan

from ..report import against, at_least, print_header, print_row
from .degrading import DEGRADATIONS, SEVERITIES, degrade

DRAWS, TIMINGS, TIMED_SCANS = 200, 5, 2
WAYS = {"All folds": {}, "`--fast`": {"fast": True}, "One fold": {"folds": [0]}}


def _scans(test_set: Path, model: Path) -> dict[str, list[Path]]:
    return find_scans(test_set / "images", ".nii.gz", channel_names(read_json(model / "dataset.json")))[0]


def _with_degraded_twins(test_set: Path, model: Path, target: Path) -> list[str]:
    """Each case CASE gets a twin of each severity, such as CASE_mild."""
    shutil.copytree(test_set, target)
    cases = _scans(test_set, model)
    for number, (case, channels) in enumerate(cases.items()):
        for twin, severities in SEVERITIES.items():
            files = [target / "images" / f"{case}_{twin}_{channel:04d}.nii.gz" for channel in range(len(channels))]
            degrade(channels, files, number % len(DEGRADATIONS), severities, number)
            shutil.copyfile(target / "labels" / f"{case}.nii.gz", target / "labels" / f"{case}_{twin}.nii.gz")
    return list(cases)


def _spearman(cases: list[str], twin: str, agreement: dict[str, float], dice: dict[str, float]) -> str:
    """The median over draws of the third of the cases that is degraded."""
    rng, found = np.random.default_rng(0), []
    for _ in range(DRAWS):
        is_degraded = rng.permutation(len(cases)) < round(len(cases) / 3)
        drawn = [f"{case}_{twin}" if bad else case for case, bad in zip(cases, is_degraded, strict=True)]
        found.append(spearmanr([agreement[case] for case in drawn], [dice[case] for case in drawn]).statistic)
    return at_least(np.median(found), 0.7)


def correlation(model: Path, test_set: Path, scratch: Path) -> None:
    cases, scorer = _with_degraded_twins(test_set, model, scratch / "set"), Scorer(read_json(model / "dataset.json"))
    title = f"{model.parent.name}: {len(cases)} unseen scans. Lists are for clean, mild and severe"
    print_header(title, ["Passes", "Dice", *(f"Spearman, {twin}" for twin in SEVERITIES), "Warned", "Named"])
    for number, (way, options) in enumerate(WAYS.items()):
        output = scratch / str(number)
        assert not Predictor(model, allow_unusual=True, **options).predict_folder(scratch / "set/images", output)
        trust = {each.case: each.trust for each in read_predictions(output)}
        scores = scorer.score_folders(scratch / "set/labels", output)
        dice = dict(zip(scores, np.nanmean(as_array(scores, "dice"), 1), strict=True))
        # The column's plain mean, with an empty cell as 0.
        agreement = {case: np.mean([row.agreement or 0 for row in own.structures]) for case, own in trust.items()}
        groups = [cases, *([f"{case}_{twin}" for case in cases] for twin in SEVERITIES)]
        warned = [np.mean([any(row.warnings for row in trust[case].structures) for case in group]) for group in groups]
        print_row(
            way,
            ", ".join(f"{np.mean([dice[case] for case in group]):.3f}" for group in groups),
            *(_spearman(cases, twin, agreement, dice) for twin in SEVERITIES),
            ", ".join([against(warned[0], 0.05), *(f"{share:.2f}" for share in warned[1:])]),
            ", ".join(f"{np.mean([bool(trust[case].doubts) for case in group]):.2f}" for group in groups),
        )


def cost(model: Path, test_set: Path) -> None:
    """Without start-up and files, which would only thin the difference out."""
    print_header(f"{model.parent.name}: time with trust over time without", ["Passes", "Ratio", "Seconds a scan"])
    for way, options in WAYS.items():
        predictor, seconds = Predictor(model, **options), {"predict": [], "predict_with_trust": []}
        reader = predictor.models[0].plans.image_reader_writer_class
        scans = [read_scan(paths, reader) for paths in list(_scans(test_set, model).values())[:TIMED_SCANS]]
        for _ in range(TIMINGS):
            for method, timings in seconds.items():
                start = time.perf_counter()
                for scan in scans:
                    getattr(predictor, method)(scan.voxels, scan.properties["spacing"])
                timings.append((time.perf_counter() - start) / len(scans))
        plain, with_trust = map(median, seconds.values())
        print_row(way, against(with_trust / plain, 1.1), f"{plain:.3f}")
