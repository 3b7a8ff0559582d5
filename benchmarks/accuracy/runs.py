"""Takes scheduled runs through training, prediction and ensembling. Each finished stage is kept."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from nnunet_ext.core.files import write_json

from .schedule import Run
from .study import Study

ENSEMBLED = ("scanext", "3dtu")
ENSEMBLE = "scanext and 3dtu ensembled"


def _finish(study: Study, run: Run) -> dict[str, Any]:
    folder, steps = study.run_folder(run.name), run.steps_per_epoch * run.epochs
    schedule = {"steps_per_epoch": run.steps_per_epoch, "epochs": run.epochs}
    trained = study.once("train", folder / "train.json", contender=str(run.in_full), **schedule)
    keep = str(run.contender) in ENSEMBLED
    dice = study.once("predict", folder / "predict.json", run=run.name, model=trained["model"], keep_probabilities=keep)
    seconds = trained["seconds"] or (run.pace and run.pace * steps)
    result = {**trained, "contender": str(run.contender), "length": run.length, "steps": steps, "seconds": seconds}
    write_json(folder / "result.json", {**result, "dice": dice})
    return result


def _ensemble(study: Study, members: Sequence[tuple[Run, dict[str, Any]]]) -> None:
    names, results = [run.name for run, _ in members], [result for _, result in members]
    name = "ensemble@" + names[0].partition("@")[2]
    dice = study.once("ensemble", study.run_folder(name) / "predict.json", run=name, members=names)
    sums = {key: results[0][key] and sum(result[key] for result in results) for key in ("parameters", "seconds")}
    result = {**results[0], **sums, "contender": ENSEMBLE, "steps": None, "patch_dice": [], "dice": dice}
    write_json(study.run_folder(name) / "result.json", result)


def finish_runs(study: Study, runs: Sequence[Run]) -> None:
    """A run that fails lets the others finish, and is then raised."""
    pool = ThreadPoolExecutor(study.jobs)
    try:
        futures = [pool.submit(_finish, study, run) for run in runs]
        for future in futures:
            future.exception()
    finally:
        pool.shutdown(cancel_futures=True)
    finished = [(run, future.result()) for run, future in zip(runs, futures, strict=True)]
    members = [(run, result) for run, result in finished if result["contender"] in ENSEMBLED]
    if len(members) == len(ENSEMBLED):
        _ensemble(study, members)
