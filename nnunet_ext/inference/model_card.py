"""What somebody who is given a model needs to know about it."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ..scans.meanings import channel_names, structure_values
from ..store.fold_folder import FINAL, finished_validation
from .model import Model


def _text(name: object) -> str:
    """Names stay text in Markdown."""
    return re.sub(r"([\\`*_\[\]<>|&!#])", r"\\\1", " ".join(str(name).split()))


def _score_rows(model: Model, checkpoint: str) -> Iterator[str]:
    """Fold `all` is validated on its own training cases, and other checkpoints are not validated."""
    folds = [fold for fold in model.networks if fold != "all" and Path(checkpoint).stem == Path(FINAL).stem]
    summaries = filter(None, (finished_validation(model.folder.fold(fold)) for fold in folds))
    cases = [case["metrics"] for summary in summaries for case in summary["metric_per_case"]]
    by_values: dict[tuple[int, ...], list[float]] = {}
    for key, metrics in (entry for case in cases for entry in case.items()):
        if not np.isnan(metrics["Dice"]):
            by_values.setdefault(tuple(sorted(map(int, re.findall(r"\d+", key)))), []).append(metrics["Dice"])
    for name, values in structure_values(model.dataset_json).items():
        dice = by_values.get(values, [])
        score = f"{np.mean(dice):.3f}" if dice else "not validated"
        yield f"| {_text(name)} | {', '.join(map(str, values))} | {score} | {len(dice)} |"


def model_card(model: Model, is_postprocessed: bool, checkpoint: str) -> str:
    configuration = model.configuration
    channels = zip(channel_names(model.dataset_json), configuration.normalization_schemes, strict=False)
    spacing = " × ".join("unchanged" if mm is None else f"{mm:.3g}" for mm in configuration.spacing)
    lines = [
        f"# {_text(model.plans.dataset_name)}: {_text(model.folder.name)}",
        "",
        "For research only. This is not a medical device.",
        "",
        "```sh",
        "nnunet-ext predict -i SCANS -o PREDICTIONS -m THIS_FILE.zip",
        "```",
        "",
        "| Channel | Name | Normalisation |",
        "| --- | --- | --- |",
        *(f"| {number} | {_text(name)} | {_text(scheme)} |" for number, (name, scheme) in enumerate(channels)),
        "",
        f"Scans are resampled to {spacing} mm, in patches of "
        f"{' × '.join(map(str, configuration.patch_size))} voxels. The dataset had "
        f"{model.dataset_json.get('numTraining', 'an unknown number of')} cases. "
        f"Folds: {', '.join(map(str, model.networks))}.",
        "",
        "| Structure | Values | Cross-validation Dice | Cases |",
        "| --- | --- | --- | --- |",
        *_score_rows(model, checkpoint),
        "",
        "Each case was scored by the fold that had not seen it, without post-processing.",
        "Scans from elsewhere may do worse.",
    ]
    if is_postprocessed:
        lines.append("Given this zip file, `nnunet-ext predict` also keeps only the largest part of some structures.")
    return "\n".join([*lines, ""])
