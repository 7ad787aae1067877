"""The statistics beside an estimate, each against its definition."""

import numpy as np
import pytest
from builders import random_model, random_rows
from scipy import stats

import vaeber
from vaeber.estimate.summary import student_t

MODEL = random_model(m=2, likelihood="fixed", dtype=np.float32)


def test_the_t_table_is_exact_at_its_entries_and_cautious_between():
    degrees = np.arange(1, 200)
    ratios = np.array([student_t(count) for count in degrees]) / stats.t.ppf(0.99, degrees)
    np.testing.assert_allclose(ratios[[0, 1, 2, 3, 4, 6, 9, 19]], 1, atol=2e-4)
    assert 0.9998 < ratios.min() < ratios.max() < 1.11


@pytest.mark.parametrize("centre", [0, 1000])
def test_a_latent_is_active_above_a_variance_of_a_hundredth(backend, centre):
    mu = np.float32(centre + np.sqrt([0.009, 0.011]) * np.resize([1, -1], (40, 1)))
    x = random_rows(MODEL, 40)
    result = MODEL.elbo(x, 2, mu=mu, logvar=np.zeros((40, 2)), backend=backend)
    np.testing.assert_allclose(result.mu_variance, mu.var(axis=0, dtype=float), rtol=1e-5)
    assert result.active_units == 1


@pytest.mark.parametrize("n", [3, 200])
def test_the_interval_of_a_difference_is_students(n):
    other, x = random_model(likelihood="head"), random_rows(MODEL, n)
    result = vaeber.compare(MODEL, other, x, 2048)
    expected = stats.ttest_1samp(result.difference_per_point, 0).confidence_interval(0.98)
    assert 0.999 < np.ptp(result.interval) / np.ptp(expected) < 1.15
