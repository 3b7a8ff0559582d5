"""Means, intervals and tests of a score that each case has for each class, or lacks as NaN.

Scans of one patient are not independent, so whole patients are resampled.
"""

from collections.abc import Sequence

import numpy as np

RESAMPLES = 10_000
LEVEL = 0.05
# Below this many, a percentile bootstrap covers the true mean clearly less often than it says.
FEW_PATIENTS = 20


def _mean_of_classes(sums: np.ndarray, counts: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return np.nan_to_num(sums / counts).sum(-1) / (counts > 0).sum(-1)


def foreground_mean(scores: np.ndarray) -> float:
    """Of (cases, classes), as in nnU-Net: over the cases, then over the classes that any case has."""
    return float(_mean_of_classes(np.nansum(scores, 0), np.isfinite(scores).sum(0)))


class Patients:
    def __init__(self, patient_of_each_case: Sequence[str], resamples: int = RESAMPLES) -> None:
        names, self._index = np.unique(patient_of_each_case, return_inverse=True)
        self.count, rng = len(names), np.random.default_rng(0)
        self._draws = rng.multinomial(self.count, np.full(self.count, 1 / self.count), resamples).astype(float)
        self._swaps = rng.integers(2, size=(resamples, self.count)).astype(float)

    def _totals(self, scores: np.ndarray) -> np.ndarray:
        """Sums and counts, (2, patients, classes)."""
        totals = np.zeros((2, self.count, scores.shape[1]))
        np.add.at(totals[0], self._index, np.nan_to_num(scores))
        np.add.at(totals[1], self._index, np.isfinite(scores))
        return totals

    def interval(self, scores: np.ndarray, baseline: np.ndarray | None = None) -> tuple[float, float]:
        """The 95% percentile bootstrap interval of the mean, or of its paired difference from `baseline`."""
        means = _mean_of_classes(*self._draws @ self._totals(scores))
        if baseline is not None:
            means = means - _mean_of_classes(*self._draws @ self._totals(baseline))
        low, high = np.nanquantile(means, [LEVEL / 2, 1 - LEVEL / 2])
        return float(low), float(high)

    def p_value(self, scores: np.ndarray, baseline: np.ndarray) -> float:
        """Two-sided. If two models are alike, swapping their scores for any patient is as likely as not."""
        first, second = self._totals(scores), self._totals(baseline)
        moved = self._swaps @ (second - first)
        swapped = _mean_of_classes(*first.sum(1, keepdims=True) + moved)
        swapped -= _mean_of_classes(*second.sum(1, keepdims=True) - moved)
        observed = abs(foreground_mean(scores) - foreground_mean(baseline))
        # Ties and undefined means count as no less extreme, which errs towards claiming nothing.
        return float((1 + np.sum(~(np.abs(swapped) < observed - 1e-12))) / (1 + len(swapped)))


def limits_of_agreement(differences: np.ndarray) -> tuple[float, float, float]:
    """Bland and Altman's: the mean, and 1.96 standard deviations below and above it."""
    bias = float(differences.mean()) if len(differences) else np.nan
    reach = 1.96 * float(differences.std(ddof=1)) if len(differences) > 1 else np.nan
    return bias, bias - reach, bias + reach


def holm(p_values: Sequence[float]) -> list[float]:
    order = np.argsort(p_values)
    adjusted = np.maximum.accumulate(np.asarray(p_values)[order] * np.arange(len(order), 0, -1)).clip(max=1)
    return adjusted[np.argsort(order)].tolist()
