from dataclasses import replace

import numpy as np
import pytest
from builders import random_model, random_rows

from vaeber import BackendMismatchError, Prior
from vaeber.backends.python.engine import PythonEngine

MODEL = random_model(likelihood="head", dtype=np.float32)
pytestmark = pytest.mark.parametrize("method", ["elbo", "log_likelihood"])


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("likelihood", ["bernoulli", "head"])
def test_nan_policy(backend, method, likelihood, bad):
    model = random_model(likelihood=likelihood, activation="relu")
    run, key, x = getattr(model, method), f"{method}_per_point", random_rows(model, 6)
    clean = run(np.delete(x, 4, 0), 8, backend=backend)
    x[4, 2] = bad
    with pytest.raises(ValueError, match="row 4, column 2"):
        run(iter([x[:3], x[3:]]), 8, backend=backend)
    omitted, spoiled = (run(x, 8, backend=backend, nan_policy=p) for p in ("omit", "propagate"))
    for result in (omitted, spoiled):
        np.testing.assert_allclose(result[key], np.insert(clean[key], 4, np.nan), 1e-12)
        assert (result.n, result.n_missing) == (6, 1)
    for field in (method, "kl", "mc_error", "standard_error", "kl_per_latent"):
        np.testing.assert_allclose(omitted[field], clean[field], 1e-9)
        assert np.isnan(spoiled[field]).all()


def test_a_missing_posterior_is_named(backend, method):
    x = random_rows(MODEL, 3)
    mu, logvar = MODEL.encode(x)
    with pytest.raises(ValueError, match="x has 3 rows and mu has 2"):
        getattr(MODEL, method)(x, 4, mu=mu[:2], logvar=logvar[:2], backend=backend)
    logvar[1, 2] = np.nan
    with pytest.raises(ValueError, match="logvar holds nan at row 1, column 2"):
        getattr(MODEL, method)(x, 4, mu=mu, logvar=logvar, backend=backend)


@pytest.mark.parametrize("cause", ["x", "mu", "logvar"])
def test_overflow_gives_minus_infinity_in_its_row_alone(backend, method, cause):
    given = {"x": random_rows(MODEL, 4), "mu": np.zeros((4, 3)), "logvar": np.zeros((4, 3))}
    run, key = getattr(MODEL, method), f"{method}_per_point"
    expected = run(**given, n_samples=8, backend=backend)[key]
    given[cause][2, 1], expected[2] = 1e300, -np.inf
    with pytest.warns(RuntimeWarning, match="overflowed to -inf at row 2") as caught:
        result = run(**given, n_samples=8, backend=backend)
    assert sum("overflowed" in str(warning.message) for warning in caught) == 1
    np.testing.assert_allclose(result[key], expected, 1e-6)
    assert (result[method], result.n_missing) == (-np.inf, 0)


def test_a_variance_that_overflows_is_not_hidden_by_a_decoder_that_saturates(backend, method):
    x, mu, logvar = random_rows(MODEL, 1), np.zeros((1, 3)), [[0, 100, 0]]
    wide_prior = replace(MODEL, prior=Prior(0, 1e18))
    with pytest.warns(RuntimeWarning, match="overflowed"):
        result = getattr(wide_prior, method)(x, 8, mu=mu, logvar=logvar, backend=backend)
    assert (result[method], result.kl) == (-np.inf, np.inf)
    assert np.all(result.get("curve", -np.inf) == -np.inf)


@pytest.mark.parametrize("cell", [-1e-3, 1.001])
def test_a_bernoulli_cell_outside_either_end_is_named(backend, method, cell):
    model = random_model()
    x = random_rows(model, 3)
    x[2, 6] = cell
    with pytest.raises(ValueError, match=r"row 2, column 6, but a Bernoulli"):
        getattr(model, method)(x, 4, backend=backend)


@pytest.mark.native
def test_check_raises_when_the_backends_disagree(method, monkeypatch):
    run, x, honest = getattr(MODEL, method), random_rows(MODEL, 40), PythonEngine.score

    def off_in_the_last_row(*args):
        scores = honest(*args)
        scores.columns.get(method, np.zeros(1))[-1] += 0.1
        return scores

    assert run(x, 8, check=True) == run(x, 8)
    monkeypatch.setattr(PythonEngine, "score", off_in_the_last_row)
    with pytest.raises(BackendMismatchError, match="row 39"):
        run(x, 8, check=True)
