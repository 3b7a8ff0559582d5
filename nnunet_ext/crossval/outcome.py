"""What a cross-validation ends with."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..evaluation.postprocessing_choice import Choice, choose_postprocessing
from ..evaluation.statistics import foreground_mean
from ..inference.postprocessing import Postprocessing
from ..store import folders
from ..store.fold_folder import validated_files
from ..store.preprocessed import TRUTHS
from .fold_progress import log_tail
from .jobs import Job
from .supervise import DONE, FAILED


def _pooled_dice(jobs: Sequence[Job]) -> tuple[float, int]:
    """Over the cases of all folds, as `nnUNetv2_accumulate_crossval_results` has it."""
    cases = [case["metrics"] for job in jobs for case in (job.summary() or {})["metric_per_case"]]
    dice = np.array([[case[label]["Dice"] for label in cases[0]] for case in cases])
    return foreground_mean(dice), len(cases)


def _choose_postprocessing(jobs: Sequence[Job]) -> Choice:
    truths = folders.root(folders.PREPROCESSED) / jobs[0].dataset / TRUTHS
    pairs = [
        (truths / name, job.folder / "validation" / name)
        for job in jobs
        for name in validated_files(job.summary() or {})
    ]
    return choose_postprocessing(pairs, jobs[0].model.dataset_json())


def _shared_steps(choices: Sequence[Choice]) -> list[dict[str, Any]]:
    """An ensemble has no held-out predictions of its own, so it gets what each of its models gained from."""
    first = choices[0].postprocessing.steps if choices else []
    return [step for step in first if all(step in choice.postprocessing.steps for choice in choices)]


def closing_lines(states: Mapping[Job, str], configuration: str) -> Iterator[str]:
    for job, state in states.items():
        if state == FAILED:
            last_lines = log_tail(job.log).strip().splitlines()[-2:]
            yield "\n  ".join([f"{job.model.name} fold {job.fold} failed; see {job.log}", *last_lines])
    finished = [job for job, state in states.items() if state == DONE and job.configuration == configuration]
    is_complete = all(state == DONE for state in states.values())
    models, choices = list(dict.fromkeys(job.model for job in finished)), []
    for model in models:
        # The fold `all` is validated on cases that it was trained on.
        if folds := [job for job in finished if job.model == model and job.fold != "all"]:
            dice, cases = _pooled_dice(folds)
            names = " ".join(job.fold for job in folds)
            yield f"{model.name}: cross-validation Dice {dice:.4f} on the {cases} cases of folds {names}"
            if is_complete:
                choices.append(choice := _choose_postprocessing(folds))
                if choice.postprocessing.steps:
                    yield f"  {choice.dice:.4f} with the post-processing that was chosen on those cases"
    if is_complete:
        command = ["nnunet-ext", "predict", "-i", "IN", "-o", "OUT", "-m", *(str(model.path) for model in models)]
        command += ["-f", *dict.fromkeys(job.fold for job in finished)]
        if steps := _shared_steps(choices):
            command += ["--postprocessing", str(Postprocessing(steps).write_into(models[0].path))]
        yield f"Predict with the ensemble:\n{shlex.join(command)}"
