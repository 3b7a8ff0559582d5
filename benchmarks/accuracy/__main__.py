"""Trains each contender on one fold for its share of a time budget, and scores its predictions of that fold.

Run it again to go on after an interruption, or with other lengths and contenders to add them to the table.
"""

import argparse
import os
import sys
from pathlib import Path

from nnunet_ext.core.errors import InputError
from nnunet_ext.core.files import read_json
from nnunet_ext.data.default_split import ensure_split
from nnunet_ext.store import folders
from nnunet_ext.store.preprocessed import PreprocessedData
from nnunet_ext.store.split_file import record_path, require_fold

from ..report import default_device, hardware
from .contenders import CONFIGURATION, KINDS, Contender
from .plot import plot
from .runs import finish_runs
from .schedule import Scheduler
from .study import Study, results_in
from .table import markdown_table, mean_dice


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.accuracy", description=__doc__)
    add, length = parser.add_argument, parser.add_mutually_exclusive_group(required=True)
    add("-d", dest="dataset", required=True, help="preprocessed by nnU-Net, and split by `nnunet-ext split`")
    add("-o", dest="output", type=Path, required=True, help="the folder that keeps the runs, table and plot")
    length.add_argument("--minutes", type=float, help="stock's time; the others get half")
    length.add_argument("--steps", type=int, help="the same number of steps for all")
    add("--contenders", nargs="+", default=list(KINDS), help=f"{', '.join(KINDS)}, each with any +KEY=VALUE")
    add("-f", dest="fold", type=int, default=0)
    add("--patch-size", help="such as 10,128,128; default: nnU-Net's")
    add("--batch-size", type=int, help="default: nnU-Net's, or less if stock would get under 10,000 steps")
    add("--disable_tta", action="store_true", help="predict without mirroring")
    add("--one-scan-per-patient", action="store_true", help="accept nnU-Net's split, which ignores patients")
    add("--jobs", type=int, default=1, help="CPU runs side by side; their time is then steps × pace")
    add("--pace-seconds", type=float, default=30, help="how long to time each contender for its pace")
    add("--pace-only", action="store_true", help="take the paces, print the steps and stop")
    add("--reach", type=float, help="a Dice that the better of our two networks must reach")
    add("-device", choices=["cpu", "cuda"], default=default_device())
    arguments = parser.parse_args()
    if not 0 < (arguments.steps if arguments.minutes is None else arguments.minutes) <= 10**6:
        parser.error("--minutes and --steps take a number above 0, up to 1000000")
    if not 1 <= arguments.jobs <= (1 if arguments.device == "cuda" else os.cpu_count()):
        parser.error("--jobs takes 1 on a GPU, and up to the number of cores on the CPU")
    return arguments


def _patients(study: Study, one_scan_each: bool) -> dict[str, str]:
    data = study.preprocessed / f"nnUNetPlans_{CONFIGURATION}"
    if not data.is_dir():
        raise InputError(f"{data} is missing; run nnUNetv2_plan_and_preprocess -c {CONFIGURATION} first.")
    if record_path(study.dataset).exists():
        return read_json(record_path(study.dataset))["patients"]
    if not one_scan_each:
        raise InputError(
            f"{study.dataset} has no split by patient: make one with `nnunet-ext split`, or give "
            "--one-scan-per-patient if that is so."
        )
    ensure_split(PreprocessedData(read_json(study.preprocessed / "nnUNetPlans.json"), CONFIGURATION), print)
    return {}


def main() -> None:
    arguments = _arguments()
    contenders = list(dict.fromkeys(map(Contender.parse, arguments.contenders)))
    folder, dataset, device = arguments.output.resolve(), folders.dataset_name(arguments.dataset), arguments.device
    patch, mirroring = arguments.patch_size, not arguments.disable_tta
    Contender.parse(f"stock+patch_size={patch}" if patch else "stock")
    study = Study(str(folder), dataset, arguments.fold, patch, mirroring, device, arguments.jobs)
    patients = _patients(study, arguments.one_scan_per_patient)
    require_fold(dataset, study.fold)
    study.open()
    scheduler = Scheduler(study, arguments.pace_seconds)
    runs = scheduler.runs(contenders, arguments.minutes, arguments.steps, arguments.batch_size)
    for run in runs:
        print(f"{run.name}: {run.epochs} epochs of {run.steps_per_epoch} steps", file=sys.stderr)
    if arguments.pace_only:
        return
    finish_runs(study, runs)
    results, cores = results_in(folder), f" Each run had {study.threads} of the cores." * (study.jobs > 1)
    table = f"{dataset}, {len(study.test_cases)} cases of fold {study.fold}. {hardware(device)}.{cores}\n\n"
    table += markdown_table(results, patients)
    if arguments.reach:
        best = max((mean_dice(result) for result in results if result["contender"] in ("scanext", "3dtu")), default=0)
        table += f"\nThe better network has {best:.3f}: {'met' if best >= arguments.reach else 'MISSED'}.\n"
    (folder / "table.md").write_text(table, encoding="utf-8")
    if any(result["seconds"] for result in results):
        plot([folder], folder / "plot.png")
    print(table)


if __name__ == "__main__":
    main()
