"""Trains one fold within a time budget through the real commands, and tables and plots all such runs so far."""

import argparse
import re
import subprocess
import sys
import time
from pathlib import Path
from statistics import mean
from typing import Any

from matplotlib.figure import Figure

from nnunet_ext.core.files import read_json, write_json
from nnunet_ext.evaluation.figures import COLOURS
from nnunet_ext.store import folders
from nnunet_ext.store.model_folder import ModelFolder

from .report import at_least, default_device, hardware, print_header, print_row

# Each with its network and its trainer.
CONTENDERS = {
    "3dtu": ("3dtu", "nnUNetTrainer3DTU"),
    "scanext": ("scanext", "nnUNetTrainerSCANeXt"),
    "3dtu-masked": ("3dtu", "nnUNetTrainer3DTUMasked"),
    "unet": ("unet", "nnUNetTrainerExt"),
    "resenc": ("resenc", "nnUNetTrainerExt"),
}
BASELINES = ("unet", "resenc")
# By dataset, device and minutes: the Dice for the better of our networks, and how far the others may be behind it.
# Ours are also to be 0.01 ahead of both baselines on ACDC and on the abdomen. The CPU is one of two cores.
TARGETS = {
    ("Dataset004_Hippocampus", "cpu", 10): (0.89, 0.01),
    ("Dataset302_AbdomenMR", "cpu", 10): (0.91, 0.01),
    ("Dataset027_ACDC", "cpu", 30): (0.905, 0.015),
    ("Dataset027_ACDC", "cuda", 8): (0.92, 0.01),
}
TIME_TOLERANCE = 0.1
# Isensee et al., "nnU-Net Revisited", MICCAI 2024: five folds of their own split, 9 hours each on an A100.
PUBLISHED = {"Dataset027_ACDC": 0.9154}
Run = dict[str, Any]


def _command(name: str, *arguments: object) -> str:
    line = [str(Path(sys.executable).with_name(name)), *map(str, arguments)]
    return subprocess.run(line, check=True, stdout=subprocess.PIPE, text=True).stdout


def train(dataset: str, contender: str, minutes: float, fold: int, seed: int, device: str) -> Run:
    network, trainer = CONTENDERS[contender]
    plans = f"{contender}_{minutes:g}min_seed{seed}"
    model, common = ModelFolder.of(dataset, trainer, plans, "3d_fullres"), ("-d", dataset, "-c", "3d_fullres")
    if model.fold(fold).exists():
        sys.exit(f"{model.fold(fold)} exists, so its time could not be taken. Remove it, or use another seed.")
    _command(
        "nnunet-ext",
        "plan",
        *common,
        "--network",
        network,
        "--minutes",
        minutes,
        "--name",
        plans,
        "--set",
        f"seed={seed}",
    )
    start = time.perf_counter()
    _command("nnUNetv2_train", dataset, "3d_fullres", fold, "-tr", trainer, "-p", plans, "-device", device)
    taken = (time.perf_counter() - start) / 60
    closing = _command("nnunet-ext", "crossval", *common, "-tr", trainer, "-p", plans, "-f", fold, "-device", device)
    dice = float(re.findall(r"cross-validation Dice ([\d.]+)", closing)[0])
    configuration = model.plans()["configurations"]["3d_fullres"]
    training = configuration["nnunet_ext"]["training"]
    return {
        **{
            "dataset": dataset,
            "contender": contender,
            "minutes": minutes,
            "fold": fold,
            "seed": seed,
            "device": device,
        },
        "hardware": hardware(device),
        "taken": taken,
        "patch": configuration["patch_size"],
        "widths": configuration["architecture"]["arch_kwargs"]["features_per_stage"],
        "steps": training["epochs"] * training["iterations_per_epoch"],
        "dice": dice,
        "postprocessed": float([dice, *re.findall(r"([\d.]+) with the post-processing", closing)][-1]),
    }


def print_table(runs: list[Run]) -> None:
    columns = [
        "Data",
        "Network",
        "Fold",
        "Seed",
        "Minutes",
        "Taken",
        "Patch",
        "Widths",
        "Steps",
        "Dice",
        "Post-processed",
    ]
    print_header("; ".join(sorted({run["hardware"] for run in runs})), columns)
    for run in runs:
        goal, allowance = TARGETS.get((run["dataset"], run["device"], run["minutes"]), (None, 0))
        target = (
            None if goal is None or run["contender"] in BASELINES else goal - allowance * (run["contender"] != "3dtu")
        )
        is_late = abs(run["taken"] / run["minutes"] - 1) > TIME_TOLERANCE
        print_row(
            *(run[key] for key in ("dataset", "contender", "fold", "seed", "minutes")),
            f"{run['taken']:.1f}" + " MISSED" * is_late,
            "×".join(map(str, run["patch"])),
            ", ".join(map(str, run["widths"])),
            run["steps"],
            f"{run['dice']:.3f}",
            at_least(run["postprocessed"], target, 3),
        )


def plot(runs: list[Run], path: Path) -> None:
    datasets = sorted({run["dataset"] for run in runs})
    figure = Figure(figsize=(1 + 3.4 * len(datasets), 3.8), layout="constrained")
    for axes, dataset in zip(figure.subplots(1, len(datasets), squeeze=False)[0], datasets, strict=True):
        for contender, colour, marker in zip(CONTENDERS, COLOURS, "osD^v", strict=False):
            own = [run for run in runs if (run["dataset"], run["contender"]) == (dataset, contender)]
            budgets = [[run for run in own if run["minutes"] == each] for each in sorted({r["minutes"] for r in own})]
            points = [[mean(run[key] for run in alike) for alike in budgets] for key in ("taken", "postprocessed")]
            if own:
                axes.plot(*points, marker=marker, color=colour, label=contender)
        if dataset in PUBLISHED:
            axes.axhline(
                PUBLISHED[dataset], color="grey", ls="--", label="nnU-Net, 9 GPU hours:\nits authors' figure and split"
            )
            axes.set_ylim(top=PUBLISHED[dataset] + 0.015)
        axes.set(xlabel="Minutes for the fold", ylabel="Dice, post-processed", xlim=(0, None))
        axes.set_title(dataset, parse_math=False)
        axes.grid(alpha=0.2)
        axes.legend(frameon=False, fontsize="small")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.time_budget", description=__doc__)
    parser.add_argument(
        "-o", dest="output", type=Path, required=True, help="the folder that keeps the runs and the plot"
    )
    parser.add_argument("-d", dest="dataset", help="without it, nothing new is trained")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("-f", dest="fold", type=int, default=1, help="the recipe was tuned on fold 0")
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2])
    parser.add_argument("-device", choices=["cpu", "cuda"], default=default_device())
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    for seed in arguments.seeds if arguments.dataset else ():
        for contender in arguments.contenders:
            what = (
                folders.dataset_name(arguments.dataset),
                contender,
                arguments.minutes,
                arguments.fold,
                seed,
                arguments.device,
            )
            write_json(arguments.output / f"{'_'.join(map(str, what))}.json", train(*what))
    if runs := [read_json(path) for path in sorted(arguments.output.glob("Dataset*.json"))]:
        print_table(runs)
        plot(runs, arguments.output / "plot.png")


if __name__ == "__main__":
    main()
