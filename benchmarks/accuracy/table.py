"""A study's results as a Markdown table, with the targets that they meet or miss."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nnunet_ext.evaluation.statistics import Patients, foreground_mean

from .contenders import KINDS, STOCK

Result = Mapping[str, Any]
COLUMNS = ("Contender", "Given", "Minutes", "Steps", "Batch", "Parameters", "Dice", "Over stock (95%)", "Target")
MASKED_ALLOWANCE = 0.01
EQUAL_STEPS_ALLOWANCE = 0.02
CLOSE_GAP = 0.005


def _dice(result: Result) -> np.ndarray:
    return np.array([scores for _, scores in sorted(result["dice"].items())])


def mean_dice(result: Result) -> float:
    return foreground_mean(_dice(result))


def _gain(result: Result, stock: Result, patients: Mapping[str, str]) -> str:
    """With a bootstrap interval over the test patients. It leaves out what another seed would change."""
    low, high = Patients([patients.get(case, case) for case in sorted(result["dice"])]).interval(
        _dice(result), _dice(stock)
    )
    return f"{mean_dice(result) - mean_dice(stock):+.3f} ({low:+.3f} to {high:+.3f})"


def _amount(result: Result) -> tuple[str, float]:
    amount, unit = result["length"].split()
    return unit, float(amount)


def _rival(result: Result, results: Sequence[Result], contender: str) -> Result | None:
    """The run of `contender` that `result` is measured against: in time, stock has twice as much."""
    unit, amount = _amount(result)
    wanted = unit, amount * (2 if contender == STOCK and unit == "min" else 1)
    candidates = (other for other in results if other["contender"] == contender and _amount(other) == wanted)
    return next((other for other in candidates if other["batch_size"] == result["batch_size"]), None)


def verdict(result: Result, results: Sequence[Result]) -> str:
    if result["contender"] == "3dtu-masked":
        rival, allowance = _rival(result, results, "3dtu"), MASKED_ALLOWANCE
    elif result["contender"] in ("scanext", "3dtu"):
        rival, allowance = _rival(result, results, STOCK), 0 if _amount(result)[0] == "min" else EQUAL_STEPS_ALLOWANCE
    else:
        return ""
    if rival is None:
        return ""
    margin = mean_dice(result) - mean_dice(rival) + allowance
    return ("met" if margin >= 0 else "MISSED") + (", close: add a seed" if abs(margin) < CLOSE_GAP else "")


def in_order(results: Sequence[Result]) -> list[Result]:
    def place(result: Result) -> tuple:
        kind = result["contender"].partition("+")[0]
        return _amount(result)[0], [*KINDS, kind].index(kind), result["contender"], _amount(result)[1]

    return sorted(results, key=place)


def markdown_table(results: Sequence[Result], patients: Mapping[str, str]) -> str:
    rows: list[Sequence[object]] = [COLUMNS, ["---"] * len(COLUMNS)]
    for result in in_order(results):
        stock = None if result["contender"].startswith(STOCK) else _rival(result, results, STOCK)
        rows.append(
            [
                result["contender"],
                result["length"],
                f"{result['seconds'] / 60:.1f}" if result["seconds"] else "",
                result["steps"] or "",
                result["batch_size"],
                f"{result['parameters'] / 1e6:.1f}M",
                f"{mean_dice(result):.3f}",
                _gain(result, stock, patients) if stock else "",
                verdict(result, results),
            ]
        )
    return "".join(f"| {' | '.join(map(str, row))} |\n" for row in rows)
