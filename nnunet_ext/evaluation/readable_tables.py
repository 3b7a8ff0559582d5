"""A comparison's tables for people: with worded headings, and each interval beside its mean."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..core.csv_file import is_blank
from .tables import Cell, Table, shown

HEADINGS = {
    "p_holm": "p (Holm)",
    "iou": "IoU",
    "hd95": "HD95 mm",
    "nsd": "NSD",
    "assd": "ASSD mm",
    "hours_per_fold": "Hours a fold",
    "gpu_gib_estimate": "GPU GiB",
    "million_parameters": "Parameters, M",
    "missed": "Wholly missed",
    "spurious": "Wholly spurious",
    "lesions_found": "Found lesions",
    "lesions_missed": "Missed lesions",
    "lesions_false": "False lesions",
    "false_volume_ml": "False mL",
    "lesion_f1": "Lesion F1",
    "lesion_dice": "Lesion-wise Dice",
    "volume_bias_ml": "Bias mL",
    "volume_lower_limit_ml": "Lower limit mL",
    "volume_upper_limit_ml": "Upper limit mL",
}
WITH_INTERVALS = {"dice": "Dice (95%)", "difference": "Over the baseline (95%)"}
MODELS = ("model", "cases", "dice", "difference", "p_holm", "hd95", "nsd", "assd")
COSTS = ("hours_per_fold", "gpu_gib_estimate", "million_parameters")
# What each model is, which its trainer's name does not tell.
SETUPS = ("model", "network", "plans", "steps", "patch")


def _cell(row: Mapping[str, Any], column: str) -> Cell:
    if is_blank(row[column]):
        return None
    if f"{column}_low" in row:
        sign = "+" if column == "difference" else ""
        mean, low, high = (f"{row[column + end]:{sign}.3f}" for end in ("", "_low", "_high"))
        return f"{mean} ({low} to {high})"
    return f"{row[column]:.2g}" if column == "p_holm" else row[column]


def for_reading(table: Table, columns: Sequence[str]) -> Table:
    """Those of `columns` that the table has, and that are not empty."""
    rows = [dict(zip(table.columns, row, strict=True)) for row in table.rows]
    kept = [column for column in columns if any(shown(row.get(column)) for row in rows)]
    headings = [
        WITH_INTERVALS[column] if f"{column}_low" in table.columns else HEADINGS.get(column, column.capitalize())
        for column in kept
    ]
    return Table(headings, [[_cell(row, column) for column in kept] for row in rows])
