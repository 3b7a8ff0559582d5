"""The report's plots."""

from collections.abc import Sequence
from itertools import cycle

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from scipy.ndimage import uniform_filter1d

from .comparison import Comparison, Entry
from .folder_scores import as_array
from .statistics import limits_of_agreement
from .study_tables import volumes_ml

# Okabe and Ito's colours, which stay apart under colour blindness.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#F0E442", "#777777")
WIDTH = 5.6
MAX_VOLUME_PLOTS = 4


def _figure(entries: Sequence[Entry], height: float) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(WIDTH, height + 0.22 * len(entries)), layout="constrained")
    handles = [Patch(color=colour) for _, colour in zip(entries, cycle(COLOURS))]
    figure.legend(handles, [entry.title for entry in entries], loc="outside lower left", frameon=False)
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.2)
    return figure, axes


def per_class(comparison: Comparison, measure: str, title: str) -> Figure:
    entries, labels = comparison.entries, list(comparison.scorer.structures)
    figure, axes = _figure(entries, max(2.6, 1 + 0.16 * len(labels) * (len(entries) + 1)))
    step = 0.8 / len(entries)
    for index, (entry, colour) in enumerate(zip(entries, cycle(COLOURS))):
        axes.boxplot(
            [column[np.isfinite(column)] for column in as_array(entry.scores, measure).T],
            positions=np.arange(len(labels)) - 0.4 + step * (index + 0.5),
            widths=0.8 * step,
            orientation="horizontal",
            patch_artist=True,
            manage_ticks=False,
            boxprops={"facecolor": colour},
            medianprops={"color": "black"},
            flierprops={"marker": ".", "markersize": 4, "markeredgecolor": colour},
        )
    axes.set_yticks(range(len(labels)), labels)
    axes.set(xlabel=title, ylim=(len(labels) - 0.5, -0.5))
    return figure


def _time_unit(comparison: Comparison) -> tuple[str, float]:
    return ("Hours", 1) if max(run.hours_per_fold for run in comparison.runs.values()) > 2 else ("Minutes", 60)


def learning_curves(comparison: Comparison) -> Figure:
    (figure, axes), (unit, scale) = _figure(comparison.entries, 3.2), _time_unit(comparison)
    for run, colour in zip(comparison.runs.values(), cycle(COLOURS)):
        for fold in run.folds.values():
            smooth = uniform_filter1d(np.nan_to_num(fold.pseudo_dice), 1 + len(fold.hours) // 50)
            axes.plot(scale * fold.hours, smooth, color=colour, linewidth=1, marker="." if len(smooth) < 20 else "")
    axes.set(xlabel=f"{unit} of training, a line for each fold", ylabel="Pseudo Dice", xlim=(0, None))
    return figure


def dice_against_cost(comparison: Comparison) -> Figure:
    (figure, axes), (unit, scale) = _figure(comparison.entries, 3.2), _time_unit(comparison)
    for entry, colour in zip(comparison.entries, cycle(COLOURS)):
        time = scale * comparison.runs[entry.title].hours_per_fold
        axes.plot([time] * 2, entry.dice_interval, color=colour)
        axes.plot(time, entry.mean("dice"), "o", color=colour, markerfacecolor=colour if entry.is_paired else "white")
    axes.set(xlabel=f"{unit} of training per fold", ylabel="Dice, with its 95% interval")
    axes.set_xlim(0, 1.1 * axes.get_xlim()[1])
    return figure


def _volume_error(entry: Entry, structure: str) -> float:
    true, found = volumes_ml(entry.scores, structure)
    return float(np.abs(found - true).sum() / (found + true).sum()) if len(true) else -1


def bland_altman(comparison: Comparison) -> dict[str, Figure]:
    """By structure: of all, or of those whose volumes the baseline gets most wrong."""
    entries, structures = comparison.entries, list(comparison.scorer.structures)
    worst, plots = sorted(structures, key=lambda name: -_volume_error(entries[0], name))[:MAX_VOLUME_PLOTS], {}
    for name in (name for name in structures if name in worst):
        plots[name], axes = _figure(entries, 2.8)
        axes.axhline(0, color="black", linewidth=0.6)
        for entry, colour in zip(entries, cycle(COLOURS)):
            true, found = volumes_ml(entry.scores, name)
            axes.plot((true + found) / 2, found - true, ".", color=colour, alpha=0.7)
            for level, style in zip(limits_of_agreement(found - true), ("-", "--", "--"), strict=True):
                axes.axhline(level, color=colour, linestyle=style, linewidth=1)
        axes.set(xlabel="Mean of both volumes, mL", ylabel="Prediction − reference, mL")
    return plots
