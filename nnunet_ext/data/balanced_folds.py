"""Deals whole patients to folds, evenly in the number of cases and in each class."""

from collections.abc import Collection, Mapping
from fractions import Fraction
from typing import Any

import numpy as np

from ..core.errors import InputError

# With more patients than this, dealing alone is as even as exchanging could make it, and much quicker.
MAX_PATIENTS_TO_EXCHANGE = 2000
# A share is made up of even parts, which are at most this many.
MAX_PARTS = 20


def _exchange(profiles: np.ndarray, assignment: np.ndarray, folds: int) -> np.ndarray:
    """Swaps patients while that lowers the sum of the folds' squared totals."""
    # Swapping with a fold's empty stand-in is a move.
    profiles = np.vstack([profiles, np.zeros((folds, profiles.shape[1]))])
    assignment, patients = np.append(assignment, np.arange(folds)), len(assignment)
    totals = np.eye(folds)[assignment].T @ profiles
    improved = True
    while improved:
        improved = False
        for patient in range(patients):
            own, moved = assignment[patient], profiles[patient] - profiles
            change = np.einsum("pc,pc->p", moved, totals[assignment] - totals[own] + moved)
            if change[other := change.argmin()] < -1e-9:
                totals[own] -= moved[other]
                totals[assignment[other]] += moved[other]
                assignment[patient], improved = assignment[other], True
                if other < patients:
                    assignment[other] = own
    return assignment[:patients]


def balanced_folds(
    patients: Mapping[str, str], classes: Mapping[str, Collection[Any]], folds: int, seed: int
) -> list[list[str]]:
    """Each fold's validation cases. They depend on who shares a patient, not on the patients' names or order."""
    by_patient: dict[str, list[str]] = {}
    for case in sorted(patients):
        by_patient.setdefault(patients[case], []).append(case)
    if len(by_patient) < folds:
        raise InputError(f"{len(by_patient)} patients cannot fill {folds} folds; check the grouping, or lower --folds.")
    groups = list(by_patient.values())
    groups = [groups[i] for i in np.random.default_rng(seed).permutation(len(groups))]
    labels = sorted({label for case in patients for label in classes[case]})
    counts = np.array([[sum(label in classes[case] for case in group) for label in labels] for group in groups], float)
    # One case of a rare class weighs more than one of a common class, and the size of a fold weighs most.
    class_profiles = counts / np.sqrt(counts.sum(0))
    profiles = np.column_stack([[len(group) for group in groups], class_profiles])
    totals, assignment = np.zeros((folds, profiles.shape[1])), np.zeros(len(groups), int)
    for patient in np.lexsort((-class_profiles.sum(1), -profiles[:, 0])):
        assignment[patient] = np.argmin(totals @ profiles[patient])
        totals[assignment[patient]] += profiles[patient]
    if len(groups) <= MAX_PATIENTS_TO_EXCHANGE:
        assignment = _exchange(profiles, assignment, folds)
    return [sorted(case for i in np.flatnonzero(assignment == fold) for case in groups[i]) for fold in range(folds)]


def balanced_share(
    patients: Mapping[str, str], classes: Mapping[str, Collection[Any]], share: float, seed: int
) -> list[str]:
    """The cases of whole patients, at least one, who make up about `share` of the cases and of each class."""
    most_parts = max(2, min(MAX_PARTS, len(set(patients.values()))))
    fraction = max(Fraction(share).limit_denominator(most_parts), Fraction(1, most_parts))
    parts = balanced_folds(patients, classes, fraction.denominator, seed)
    # The first parts get the patients that are left over, so the choice is spread over all.
    chosen = [parts[-1 - int(number / fraction)] for number in range(fraction.numerator)]
    return sorted(case for part in chosen for case in part)
