import numpy as np
import pytest
from scipy import stats

from nnunet_ext.evaluation.statistics import Patients, holm


def test_holm_multiplies_the_smallest_most_and_keeps_the_order():
    assert holm([0.03, 0.01, 0.04, 0.6]) == pytest.approx([0.09, 0.04, 0.09, 0.6])
    assert holm([]) == []


def test_a_model_that_wins_on_six_patients_has_two_chances_in_64_however_many_scans_they_have():
    better = np.random.default_rng(0).uniform(0.7, 0.9, (30, 2))
    assert Patients([str(case // 5) for case in range(30)]).p_value(better, better - 0.05) == pytest.approx(
        2 / 64, abs=0.005
    )
    assert Patients(list(map(str, range(30)))).p_value(better, better) == 1


def test_the_interval_is_students_on_many_normal_scores():
    scores = np.random.default_rng(0).normal(0.8, 0.05, (300, 1))
    expected = stats.ttest_1samp(scores[:, 0], 0).confidence_interval()
    assert Patients(list(map(str, range(300)))).interval(scores) == pytest.approx(expected, abs=3e-4)


def test_equal_models_are_told_apart_in_a_twentieth_of_runs():
    """Three rivals, skewed scores, missing classes, and patients whose four scans all suit one model."""
    rng, runs, claims = np.random.default_rng(0), 1000, 0
    patients = Patients([str(case // 4) for case in range(48)], resamples=500)
    for _ in range(runs):
        scores = rng.beta(8, 2, (4, 12, 1)).repeat(4, axis=1) + rng.normal(0, 0.02, (4, 48, 3))
        scores[rng.random(scores.shape) < 0.1] = np.nan
        claims += min(holm([patients.p_value(rival, scores[0]) for rival in scores[1:]])) < 0.05
    assert 0.02 < claims / runs < 0.05 + 2 * np.sqrt(0.05 * 0.95 / runs)
