"""Error bars claim 95%. Each test counts, over seeds, how often they hold the truth.

A huge bar would cover too, so each also bounds the bar's width in units of the true error.
"""

import numpy as np
import pytest
from builders import random_model, random_rows
from scipy import stats

import vaeber

SEEDS = 200
LEAST = 0.92  # two standard deviations of the count below 95%
MODEL, OTHER = (random_model(6, (), m, "fixed", clip=(-1, 0.5), seed=m) for m in (3, 2))
ROWS = random_rows(MODEL, 30)
DATA = {"one row": ROWS[:1], "distinct": ROWS, "repeated": np.repeat(ROWS[:2], [25, 5], axis=0)}


def coverage(results, truth):
    return np.mean([abs(float(r) - truth) <= r.mc_error for r in results])


def assert_width(results, rows, replicates):
    """Student's t on the replicates of one row, or nearly the normal's point over many rows."""
    degrees = (replicates - 1) * (8 if rows == "distinct" else 1)
    expected = stats.t.ppf(0.995, degrees) * np.sqrt(stats.chi2.median(degrees) / degrees)
    assert width(results) == pytest.approx(expected, rel=0.35)


def width(results):
    return np.median([r.mc_error for r in results]) / np.std([float(r) for r in results])


@pytest.mark.parametrize(
    ("n_samples", "options", "replicates"),
    [
        (2, {}, 2),
        (64, {}, 2),
        (64, {"estimator": "A", "replicates": 8}, 8),
        (256, {}, 4),
        (2048, {}, 8),
        (16, {"noise": "random"}, 8),
    ],
)
@pytest.mark.parametrize("rows", DATA)
def test_elbo(rows, n_samples, options, replicates):
    results = [MODEL.elbo(DATA[rows], n_samples, seed, **options) for seed in range(SEEDS)]
    assert coverage(results, vaeber.exact(MODEL, DATA[rows]).elbo) >= LEAST
    assert_width(results, rows, replicates)


@pytest.mark.parametrize(("n_samples", "few", "many"), [(2, 58, 6), (8, 10, 5), (100, 8, 3.7)])
@pytest.mark.parametrize("rows", DATA)
def test_log_likelihood_at_its_own_number_of_draws(rows, n_samples, few, many):
    results = [MODEL.log_likelihood(DATA[rows], n_samples, seed) for seed in range(SEEDS)]
    assert coverage(results, np.mean([r.log_likelihood for r in results])) >= LEAST
    assert width(results) == pytest.approx(many if rows == "distinct" else few, rel=0.3)


def test_a_single_draw_says_it_has_no_bar():
    result = MODEL.elbo(ROWS, 1)
    assert np.isnan(result.mc_error)
    assert "too few draws" in repr(result)


@pytest.mark.parametrize("n_samples", [2, 64])
@pytest.mark.parametrize("rows", DATA)
def test_a_difference_on_given_rows(rows, n_samples):
    x = DATA[rows]
    results = [vaeber.compare(MODEL, OTHER, x, n_samples, seed) for seed in range(SEEDS)]
    assert coverage(results, vaeber.exact(MODEL, x).elbo - vaeber.exact(OTHER, x).elbo) >= LEAST
    assert_width(results, rows, 2)


@pytest.mark.parametrize(("kinds", "n", "n_samples"), [(20_000, 20, 256), (3, 500, 2)])
def test_a_difference_in_the_population(kinds, n, n_samples):
    population, random = random_rows(MODEL, kinds), np.random.default_rng(0)
    truth = vaeber.exact(MODEL, population).elbo - vaeber.exact(OTHER, population).elbo
    samples = enumerate(random.choice(population, (SEEDS, n)))
    low, high = np.transpose(
        [vaeber.compare(MODEL, OTHER, x, n_samples, seed).interval for seed, x in samples]
    )
    assert np.mean((low <= truth) & (truth <= high)) >= LEAST
