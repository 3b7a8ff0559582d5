"""Dice against minutes of training, one panel per study."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.ndimage import uniform_filter1d

from nnunet_ext.core.files import read_json
from nnunet_ext.evaluation import figures

from .contenders import KINDS
from .study import results_in
from .table import in_order, mean_dice

# Stock is black. The last of each is the ensemble's.
COLOURS = ("black", *figures.COLOURS)
MARKERS = "soo^DDP"
SMOOTHED_SHARE = 0.15


def _draw(axes: Axes, study: Path) -> None:
    results = [result for result in in_order(results_in(study)) if result["seconds"]]
    for result in results:
        kind = result["contender"].partition("+")[0]
        style, minutes, curve = [*KINDS, kind].index(kind), result["seconds"] / 60, result["patch_dice"]
        if curve:
            smooth = uniform_filter1d(curve, max(1, round(SMOOTHED_SHARE * len(curve))))
            axes.plot(np.linspace(0, minutes, len(curve) + 1)[1:], smooth, color=COLOURS[style], alpha=0.45, lw=1)
        axes.plot(minutes, mean_dice(result), MARKERS[style], color=COLOURS[style], label=kind, zorder=3, mec="white")
    lowest = min((mean_dice(result) for result in results), default=0)
    axes.set(xlabel="Minutes of training", xlim=(0, None), ylim=(max(0, lowest - 0.12), None))
    axes.set_title(read_json(study / "study.json")["dataset"], parse_math=False)
    axes.grid(alpha=0.2)


def plot(studies: Sequence[Path], path: Path) -> None:
    figure = Figure(figsize=(1.5 + 4 * len(studies), 4.2), layout="constrained")
    panels = figure.subplots(1, len(studies), squeeze=False)[0]
    legend = {}
    for axes, study in zip(panels, studies, strict=True):
        _draw(axes, study)
        legend |= {label: handle for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    panels[0].set_ylabel("Dice: whole cases (points), patches (lines)")
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=1 + 2 * len(studies), frameon=False)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="+", type=Path)
    parser.add_argument("-o", dest="output", type=Path, required=True)
    arguments = parser.parse_args()
    plot(arguments.studies, arguments.output)
