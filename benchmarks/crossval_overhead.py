"""Five folds of both networks through `nnunet-ext crossval`, then the ensemble's prediction.

Reports the share of the time that is spent outside the folds' own processes.
"""

import argparse
import os
import re
import shlex
import subprocess
import time
from pathlib import Path

import psutil

from nnunet_ext.core.files import read_json, write_json
from nnunet_ext.store import folders

from .report import against, default_device, hardware, print_header, print_row

PLANS = "crossvalBenchmark"


def _seconds_in_folds(command: list[str]) -> tuple[float, str]:
    """During which a fold's process was there, and the command's output."""
    process, busy, last = psutil.Popen(command, stdout=subprocess.PIPE, text=True), 0.0, time.perf_counter()
    while process.poll() is None:
        time.sleep(0.1)
        try:
            is_busy = any(child.status() != psutil.STATUS_ZOMBIE for child in process.children())
        except psutil.NoSuchProcess:
            is_busy = False
        busy += is_busy * (time.perf_counter() - last)
        last = time.perf_counter()
    output = process.stdout.read()
    if process.returncode:
        raise RuntimeError(output)
    return busy, output


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-d", dest="dataset", required=True, help="a dataset that nnU-Net has preprocessed")
    parser.add_argument("-i", dest="images", required=True, help="what the ensemble predicts")
    parser.add_argument("-o", dest="output", type=Path, required=True, help="a new folder, for results and predictions")
    parser.add_argument("--steps", type=int, default=500, help="for each fold")
    parser.add_argument("--disable_tta", action="store_true", help="no mirroring, in training or after")
    parser.add_argument("-device", default=default_device())
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True)
    os.environ[folders.RESULTS] = str(arguments.output.resolve())
    preprocessed = folders.root(folders.PREPROCESSED) / folders.dataset_name(arguments.dataset)
    plans = {**read_json(preprocessed / "nnUNetPlans.json"), "plans_name": PLANS}
    training = {"epochs": 10, "iterations_per_epoch": arguments.steps // 10, "val_iterations_per_epoch": 1}
    training |= {"mirror_axes": []} if arguments.disable_tta else {}
    plans["configurations"]["3d_fullres"] |= {"batch_size": 2, "nnunet_ext": {"training": training}}
    write_json(preprocessed / f"{PLANS}.json", plans)

    command = ["nnunet-ext", "crossval", "-d", arguments.dataset, "-c", "3d_fullres", "-p", PLANS]
    command += ["-tr", "nnUNetTrainerSCANeXt", "nnUNetTrainer3DTU", "-device", arguments.device]
    start = time.perf_counter()
    in_folds, output = _seconds_in_folds(command)
    validated, places = time.perf_counter() - start, {"IN": arguments.images, "OUT": arguments.output / "predictions"}
    predict = [str(places.get(word, word)) for word in shlex.split(output.splitlines()[-1])]
    subprocess.run([*predict, "-device", arguments.device], check=True, stdout=subprocess.DEVNULL)
    total = time.perf_counter() - start
    print_header(hardware(arguments.device), ["Measure", "Result"])
    for trainer, dice in re.findall(r"(\w+?)__\S+: cross-validation Dice (\S+)", output):
        print_row(f"{trainer}, Dice", dice)
    print_row(
        "Seconds in folds, between them, and predicting",
        f"{in_folds:.0f}, {validated - in_folds:.1f}, {total - validated:.1f}",
    )
    print_row("Share outside the folds, %", against(100 * (1 - in_folds / total), 5, 1))


if __name__ == "__main__":
    main()
