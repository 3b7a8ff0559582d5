"""`review -d`: the training cases whose labels look wrong, by the held-out predictions of a dataset's models."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...core.errors import InputError, some
from ...core.files import read_json
from ...core.threads import map_in_threads
from ...scans.cases import list_cases
from ...scans.meanings import moved_name
from ...scans.reading import reader_for
from ...store import folders
from ..case_scans import raw_scans
from ..cross_validations import find_runs, require_same_labels
from ..folder_scores import Pair, Scorer
from ..report.pictures import CasePicture, Painter
from ..tables import Cell, Table
from ..trained_runs import TrainedRun
from .label_faults import HARD, LabelledCase, Sign
from .listing import Review
from .ranking import SUSPECT, Verdict, judge

COLUMNS = ("case", "suspicion", "cause", "detail", "dice")


@dataclass(frozen=True)
class _Opinion:
    """One model's, of one case."""

    verdict: Verdict
    dice: float
    files: Pair


def _label_names(scorer: Scorer) -> dict[int, str]:
    """Of each foreground value: the smallest structure that has it."""
    by_size = sorted(scorer.structures.items(), key=lambda structure: -len(structure[1]))
    return dict(sorted({value: name for name, values in by_size for value in values if value}.items()))


def _opinions(run: TrainedRun, labels: Mapping[str, Path], scorer: Scorer) -> dict[str, _Opinion]:
    if moved := moved_name(run.folder.dataset_json(), scorer.dataset_json):
        raise InputError(f"{run.name} was trained before dataset.json changed ({moved}); pick others with -m.")
    pairs = {case: (labels[case], path) for case, path in sorted(run.predictions.items()) if case in labels}
    if not pairs:
        return {}
    names, ignore_label = _label_names(scorer), scorer.labels.ignore_label
    findings = scorer.of_each(
        pairs, lambda labels, found, grid: LabelledCase(labels, found, grid, ignore_label).examine(names)
    )
    return {
        case: _Opinion(verdict, float(np.mean(list(findings[case].dice.values()) or [np.nan])), pairs[case])
        for case, verdict in judge(findings).items()
    }


def _cause(sign: Sign | None, suspicion: float) -> tuple[str, str]:
    """A case that is like the others has none."""
    if sign is None or (sign.cause == HARD and suspicion < 1):
        return "", sign.detail if sign else ""
    return sign.cause, sign.detail


def review_labels(dataset: str, names: Sequence[str], pictured: int) -> Review:
    """Against the raw labels as they are now, so that a corrected case leaves the list without any training."""
    raw = folders.root(folders.RAW) / dataset
    runs, notes = find_runs(dataset, names, None)
    scorer = Scorer(read_json(raw / "dataset.json"))
    require_same_labels(runs, scorer)
    labels = {name: case.label for name, case in list_cases(raw, scorer.dataset_json).items()}
    by_model = list(filter(None, (_opinions(run, labels, scorer) for run in runs)))
    if not by_model:
        raise InputError(f"None of the validated cases is in {raw} any more.")
    by_model.sort(key=lambda opinions: -np.nanmean([0, *(each.dice for each in opinions.values())]))
    by_case = {case: own for case in labels if (own := [each[case] for each in by_model if case in each])}
    suspicion = {case: float(np.mean([each.verdict.suspicion for each in own])) for case, own in by_case.items()}
    ranked = sorted(by_case, key=lambda case: (-suspicion[case], np.nan_to_num(by_case[case][0].dice, nan=1)))
    causes = {case: _cause(by_case[case][0].verdict.sign, suspicion[case]) for case in ranked}
    rows: list[list[Cell]] = [
        [case, round(suspicion[case], 2), *causes[case], round(by_case[case][0].dice, 4)] for case in ranked
    ]
    painter = Painter(
        scorer, reader_for(scorer.dataset_json, labels[ranked[0]]), raw_scans(dataset, scorer.dataset_json)
    )

    def paint(case: str) -> CasePicture:
        opinion, (cause, detail) = by_case[case][0], causes[case]
        maps, grid = painter.read(dict(zip(("labels", "prediction"), opinion.files, strict=True)))
        labelled = LabelledCase(maps["labels"], maps["prediction"], grid, scorer.labels.ignore_label)
        title = f"{ranked.index(case) + 1}. {case}" + (f": {cause}" if cause else "")
        remark = f"Suspicion {suspicion[case]:.1f}" + (f": {detail}" if detail else "")
        return painter.paint(case, title, [remark], maps, grid, labelled.place(opinion.verdict.sign))

    if unseen := [case for case in labels if case not in by_case]:
        notes.append(f"{len(unseen)} cases have no held-out prediction, so they are not ranked: {some(unseen)}.")
    notes.append(f"These are the suspicions of {some(run.name for run in runs)}. Only a person can confirm them.")
    suspects = sum(value >= SUSPECT for value in suspicion.values())
    return Review(
        f"Labels to check in {dataset}",
        f"{suspects} of {len(ranked)} cases stand out, with a suspicion of {SUSPECT} or more.",
        Table(COLUMNS, rows),
        suspects,
        notes,
        "The labels are solid and the held-out prediction dashed.",
        map_in_threads(paint, ranked[:pictured]),
    )
