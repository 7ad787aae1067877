"""What all the chain methods do with their rows and arguments."""

import json
import tracemalloc
from functools import partial

import numpy as np
import pytest
from builders import random_model, random_rows
from solved_models import linear_gaussian

import vaeber
from vaeber import Scaler
from vaeber.estimate.chains import marginal
from vaeber.estimate.chains.sampler import Sampler

QUICK = {
    "annealed": partial(vaeber.annealed_log_likelihood, n_steps=3, n_chains=2, n_leapfrog=1),
    "gap": partial(vaeber.inference_gap, n_steps=3, n_chains=2, n_leapfrog=1, n_samples=4),
    "marginal": partial(vaeber.marginal_log_likelihood, n_samples=20, n_chains=2, n_leapfrog=1),
    "posterior": partial(vaeber.sample_posterior, n_samples=4, n_warmup=30, n_leapfrog=1),
}
PER_ROW = {"gap": "gap_per_point", "posterior": "z"}
pytestmark = pytest.mark.filterwarnings("ignore:the chains of .* did not mix")  # they are short
every_method = pytest.mark.parametrize("name", QUICK)


def per_row(name, result):
    return result[PER_ROW.get(name, "log_likelihood_per_point")]


@every_method
@pytest.mark.parametrize("cell", [np.nan, np.inf, 255])
def test_a_bad_row_gets_the_error_of_elbo(name, cell):
    model = random_model()
    x = random_rows(model, 6)
    x[4, 2] = cell
    with pytest.raises(ValueError, match="row 4, column 2") as expected:
        model.elbo(x)
    for rows in (x, iter([x[:3], x[3:]])):
        with pytest.raises(ValueError, match="row 4") as raised:
            QUICK[name](model, rows)
        assert str(raised.value) == str(expected.value)


@every_method
def test_missing_rows_are_omitted_or_propagate(name):
    model = random_model()
    clean = random_rows(model, 5)
    x = np.insert(clean, 2, np.nan, axis=0)
    expected, omitted = QUICK[name](model, clean), QUICK[name](model, x, nan_policy="omit")
    assert (float(omitted), omitted.n, omitted.n_missing) == (float(expected), 6, 1)
    with_gap = np.insert(per_row(name, expected), 2, np.nan, axis=0)
    np.testing.assert_array_equal(per_row(name, omitted), with_gap)
    assert np.isnan(float(QUICK[name](model, x, nan_policy="propagate")))
    with pytest.raises(ValueError, match="every row"):
        QUICK[name](model, x[2:3], nan_policy="omit")


@every_method
def test_the_seed_fixes_the_result_on_any_threads(name):
    model = random_model(likelihood="head", dtype=np.float32)
    run = partial(QUICK[name], model, random_rows(model, 40))
    result = run(seed=1, n_threads=1)
    assert result == run(seed=1, n_threads=2)
    assert float(result) != float(run(seed=2))
    assert json.loads(json.dumps(result.to_dict()))["n"] == 40
    assert repr(result).startswith(type(result).__name__)


@pytest.mark.native
@every_method
def test_the_backends_agree(name):
    model = random_model(likelihood="head")
    run = partial(QUICK[name], model, random_rows(model, 3))
    native, python = (per_row(name, run(backend=backend)) for backend in ("native", "python"))
    np.testing.assert_allclose(native, python, atol=1e-4)


@every_method
def test_a_row_that_overflows_is_named_and_spoils_no_other(name):
    model = random_model(likelihood="fixed", dtype=np.float32)
    x = random_rows(model, 3)
    x[1] = 1e30
    if name == "posterior":
        with pytest.raises(OverflowError, match="row 1"):
            QUICK[name](model, x)
        return
    with pytest.warns(RuntimeWarning, match="overflowed to -inf at row 1"):
        result = QUICK[name](model, x)
    values = result.get("annealed", result).log_likelihood_per_point
    assert values[1] == -np.inf
    assert np.isfinite(values[[0, 2]]).all()


@pytest.mark.parametrize("name", ["posterior", "marginal"])
def test_no_chain_runs_after_a_block_that_failed(name, monkeypatch):
    model, x, *_ = linear_gaussian(m=5, n=100, noise=0.001, dtype=np.float32)
    if name == "posterior":
        x[0] = 1e30
    else:  # fresh draws far from the fitted ones, as from a chain that drifts
        estimate = marginal._estimate
        monkeypatch.setattr(
            marginal, "_estimate", lambda a, b, c: estimate(a._replace(z=a.z + 9), b, c)
        )
    warm_up, blocks = Sampler.warm_up, []
    monkeypatch.setattr(Sampler, "warm_up", lambda *args: blocks.append(warm_up(*args)))
    chunks = iter([np.full((1000, 9), np.nan), x, x, x])
    with pytest.raises((OverflowError, RuntimeError), match=r"row 10\d\d"):
        QUICK[name](model, chunks, nan_policy="omit")
    assert len(blocks) == 1


@pytest.mark.parametrize("name", ["annealed", "marginal"])
def test_densities_are_in_raw_units(name):
    plain, scaled = (random_model(likelihood="fixed", scaler=s) for s in (None, Scaler(0, 4.0)))
    x = random_rows(plain, 3)
    expected = float(QUICK[name](plain, x)) - 7 * np.log(4)
    assert float(QUICK[name](scaled, 4 * x)) == pytest.approx(expected, abs=1e-3)


def test_memory_grows_only_by_the_values_kept_for_each_row():
    model = random_model(d=50, m=20)
    peaks = []
    for n in (500, 2500):
        x = random_rows(model, n)
        tracemalloc.start()
        vaeber.annealed_log_likelihood(model, x, n_steps=1, n_leapfrog=1)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


def test_what_needs_an_encoder_says_so():
    model, x, *_ = linear_gaussian(encoder=False)
    for call in (
        vaeber.inference_gap,
        vaeber.score_function_gradient,
        vaeber.gradient_variance,
        partial(vaeber.annealed_log_likelihood, start="encoder"),
    ):
        with pytest.raises(ValueError, match="needs an encoder"):
            call(model, x)


@pytest.mark.parametrize(
    ("name", "argument", "value"),
    [
        ("annealed", "n_steps", 0),
        ("annealed", "n_chains", 1),
        ("annealed", "n_chains", 10**9),
        ("annealed", "n_leapfrog", 1.5),
        ("annealed", "start", "q"),
        ("annealed", "seed", -1),
        ("annealed", "nan_policy", "drop"),
        ("gap", "n_samples", 0),
        ("marginal", "n_samples", 3),
        ("marginal", "n_warmup", 0),
        ("posterior", "n_samples", 10**9),
    ],
)
def test_a_bad_argument_is_named(name, argument, value):
    model = random_model()
    with pytest.raises(ValueError, match=argument):
        QUICK[name](model, random_rows(model, 2), **{argument: value})
