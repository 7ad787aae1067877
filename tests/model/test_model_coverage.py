"""Error bars claim 95%. Each test counts, over seeds, how often they hold the truth.

A huge bar would cover too, so each also bounds the bar's width in units of the true error.
"""

from functools import partial

import numpy as np
import pytest
from builders import random_model, random_rows

import vaeber
from vaeber.backends.python.engine import PythonEngine

SEEDS = 150
LEAST = 0.9
MODEL, OTHER = (random_model(6, (), m, "fixed", clip=(-1, 0.5), seed=m) for m in (3, 2))
BENT = random_model(6, (12,), 3, "fixed", activation="relu", clip=(-3, -1))
ROWS = random_rows(MODEL, 1000)


def row_sets(n):
    equal, wild = ROWS[:n].copy(), ROWS[:n].copy()
    equal[: n // 3], wild[0] = equal[0], 30 * wild[0]
    return {f"{n}": ROWS[:n], f"{n}, a third equal": equal, f"{n}, one wild": wild}


DATA = {"1": ROWS[:1]} | row_sets(16) | row_sets(1000)
FEW = ["1", "16", "16, a third equal"]


def assert_tight(results, truth=None, widest=4):
    values, bars = np.transpose([(float(result), result.mc_error) for result in results])
    errors = values - (values.mean() if truth is None else truth)
    assert np.mean(np.abs(errors) <= bars) >= LEAST
    assert 1.5 < bars.mean() / np.sqrt(np.mean(errors**2)) < widest


@pytest.mark.parametrize("rows", DATA)
def test_the_default_elbo(rows):
    x = DATA[rows]
    assert_tight([BENT.elbo(x, seed=seed) for seed in range(SEEDS if len(x) < 1000 else 60)])


@pytest.mark.native
@pytest.mark.parametrize("rows", ["1", *row_sets(16), "1000"])
def test_the_default_log_likelihood(rows):
    x = DATA[rows][:200]
    assert_tight([BENT.log_likelihood(x, seed=s) for s in range(100 if len(x) < 200 else 30)])


def test_copies_of_a_row_in_many_chunks_count_as_one():
    chunks = np.split(np.random.default_rng(0).permutation(DATA["1000, a third equal"]), 10)
    assert_tight([BENT.elbo(iter(chunks), seed=seed) for seed in range(60)])


@pytest.mark.parametrize("options", [{"n_samples": 7}, {"n_samples": 1000}, {"tolerance": 0.01}])
@pytest.mark.parametrize("rows", FEW)
def test_other_budgets_of_cubature(rows, options):
    assert_tight([BENT.elbo(DATA[rows], seed=seed, **options) for seed in range(SEEDS)])


@pytest.mark.parametrize(
    ("n_samples", "options"),
    [
        (2, {}),
        (64, {}),
        (64, {"estimator": "A", "replicates": 8}),
        (2048, {}),
        (16, {"noise": "random"}),
    ],
)
@pytest.mark.parametrize("rows", FEW)
def test_draws(rows, n_samples, options):
    x, options = DATA[rows], {"noise": "sobol"} | options
    results = [MODEL.elbo(x, n_samples, seed, **options) for seed in range(SEEDS)]
    assert_tight(results, vaeber.exact(MODEL, x).elbo)


@pytest.mark.parametrize(("n_samples", "widest"), [(2, 40), (8, 7), (100, 6)])
@pytest.mark.parametrize("rows", FEW)
def test_the_encoders_estimate_at_its_own_number_of_draws(rows, n_samples, widest):
    run = partial(MODEL.log_likelihood, DATA[rows], n_samples, proposal="encoder")
    assert_tight([run(seed) for seed in range(SEEDS)], widest=widest)


@pytest.mark.parametrize("options", [{"n_samples": 1}, {"replicates": 1}])
def test_one_replicate_says_it_has_no_bar(options):
    result = MODEL.elbo(ROWS, **options)
    assert np.isnan(result.mc_error)
    assert "no error bar" in repr(result)


@pytest.mark.parametrize(
    ("n", "replicates", "most"), [(1000, 1, 1), (1000, None, 1.05), (1, None, 5)]
)
def test_spare_runs_are_few_and_never_enter_a_value(monkeypatch, n, replicates, most):
    expected, rows, score = BENT.elbo(ROWS[:n], replicates=1), [], PythonEngine.score
    monkeypatch.setattr(PythonEngine, "score", lambda *a: rows.append(len(a[1])) or score(*a))
    result = BENT.elbo(ROWS[:n], replicates=replicates, backend="python")
    assert n <= sum(rows) <= most * n
    np.testing.assert_allclose(result.elbo_per_point, expected.elbo_per_point, 1e-10)


@pytest.mark.parametrize("n_samples", [2, None])
@pytest.mark.parametrize("rows", FEW)
def test_a_difference_on_given_rows(rows, n_samples):
    similar = BENT.with_parameters({"decoder.0.bias": BENT.parameters["decoder.0.bias"] + 0.3})
    for other in OTHER, similar:
        results = [vaeber.compare(BENT, other, DATA[rows], n_samples, s) for s in range(SEEDS)]
        assert_tight(results, widest=6)


@pytest.mark.parametrize(("kinds", "n", "n_samples"), [(20_000, 20, 256), (3, 500, 2)])
def test_a_difference_in_the_population(kinds, n, n_samples):
    population, random = random_rows(MODEL, kinds), np.random.default_rng(0)
    truth = vaeber.exact(MODEL, population).elbo - vaeber.exact(OTHER, population).elbo
    samples = enumerate(random.choice(population, (SEEDS, n)))
    low, high = np.transpose(
        [vaeber.compare(MODEL, OTHER, x, n_samples, seed).interval for seed, x in samples]
    )
    assert np.mean((low <= truth) & (truth <= high)) >= LEAST
