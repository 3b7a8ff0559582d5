"""In words, how a prediction differs from the training cases."""

from collections.abc import Iterator, Sequence
from math import log, sqrt

import numpy as np
from scipy.special import stdtrit

from ...store.appearance import Appearance
from .training_cases import MIN_CASES, ValidatedStructure

# The share of sound cases that would get a warning of one kind, if the values were normally distributed.
FALSE_ALARMS = 0.005
# However alike the training cases are, a value must lie this far beyond all of them.
VOLUME_MARGIN, ROUGHNESS_MARGIN = log(1.2), log(1.2)
# In normalised intensities, whose standard deviation is about 1.
MIDDLE_MARGIN, BRIGHT_MARGIN = 0.5, 1.0
# Folds agree with each other more than with the truth, so they are in doubt below this percentile of held-out Dice.
DOUBTFUL_PERCENTILE = 25
# Whatever a model's held-out Dice, an agreement below the first is doubtful, and one above the second is not.
AGREEMENT_LIMITS = (0.7, 0.9)


def _side(value: float, known: Sequence[float] | np.ndarray, margin: float, tests: int) -> int:
    """1 if it is unusually high, -1 if unusually low, and otherwise 0. `tests` values share the false alarms."""
    count, mean = len(known), np.mean(known)
    # Student's interval for one more value.
    reach = stdtrit(count - 1, 1 - FALSE_ALARMS / tests / 2) * np.std(known, ddof=1) * sqrt(1 + 1 / count)
    return int(value > max(mean + reach, max(known) + margin)) - int(value < min(mean - reach, min(known) - margin))


def _amount(millilitres: float) -> str:
    return np.format_float_positional(millilitres, 3, fractional=False, trim="-")


def of_structure(
    name: str, is_found: bool, volume_ml: float | None, usual: ValidatedStructure, structures: int
) -> Iterator[str]:
    known = usual.volumes_ml
    if not is_found and usual.cases_with_it == usual.cases:
        yield f"{name} is missing, though all {usual.cases} validated training cases have it"
    elif volume_ml and len(known) >= MIN_CASES:
        side = _side(log(volume_ml), np.log(known), VOLUME_MARGIN, structures)
        if side:
            yield (
                f"{name} has an unusually {'large' if side > 0 else 'small'} volume: {_amount(volume_ml)} mL, against "
                f"{_amount(known[0])} to {_amount(known[-1])} in training"
            )


def of_appearance(found: Appearance, usual: Sequence[Appearance], channels: Sequence[str]) -> Iterator[str]:
    margins = MIDDLE_MARGIN, BRIGHT_MARGIN, ROUGHNESS_MARGIN
    for number, (name, own) in enumerate(zip(channels, found, strict=False)) if usual else ():
        traits = zip(own, np.array(usual)[:, number].T, margins, strict=True)
        *levels, roughness = (_side(*trait, tests=np.size(found)) for trait in traits)
        words = {1: ["noisier"], -1: ["smoother"], 0: []}[roughness]
        if any(levels):
            words += ["brighter" if min(levels) >= 0 else "darker" if max(levels) <= 0 else "of other contrast"]
        if words:
            yield f"channel {number} ({name}) has unusual intensities: {' and '.join(words)} than the training scans"


def doubtful_agreement(usual: ValidatedStructure | None) -> float:
    """The agreement below which a person should look."""
    if usual is None or len(usual.held_out_dice) < MIN_CASES:
        return AGREEMENT_LIMITS[0]
    return float(np.clip(np.percentile(usual.held_out_dice, DOUBTFUL_PERCENTILE), *AGREEMENT_LIMITS))
