"""The default log-likelihood, against evidences that are known without any of vaeber's code."""

from dataclasses import replace

import numpy as np
import pytest
from builders import random_model, random_rows
from scipy import special, stats
from solved_models import HARD, MIXTURE, bernoulli_network, crowded, folded, linear_gaussian

import vaeber
from vaeber import backends
from vaeber.backends.protocol import Rule
from vaeber.backends.python import noise
from vaeber.backends.python.engine import PythonEngine
from vaeber.estimate import effort

CASES = HARD | {
    "linear": linear_gaussian,
    "twenty latents": lambda: linear_gaussian(20),
    "two modes": folded,
    "a mode of 3%": lambda: folded(centre=1.2),
    "mixture prior": lambda: linear_gaussian(prior=MIXTURE, noise=2.0),
    "bernoulli": bernoulli_network,
}
USELESS = {"the prior": (0, 0), "narrow and far": (3, -14), "wide": (-1, 8)}


def useless(model, x, kind="the prior"):
    mu, logvar = (np.full((len(x), model.latent_dim), value) for value in USELESS[kind])
    return {"mu": mu, "logvar": logvar}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("kind", USELESS)
@pytest.mark.parametrize("case", CASES)
def test_it_finds_the_evidence_from_a_useless_encoder(backend, case, kind, dtype):
    model, x, exact, *_ = CASES[case]()
    x, exact = (x, exact) if backend == "native" else (x[:2], exact[:2])
    result = model.astype(dtype).log_likelihood(x, backend=backend, **useless(model, x, kind))
    np.testing.assert_allclose(result.log_likelihood_per_point, exact, atol=0.15)
    assert np.median(np.abs(result.log_likelihood_per_point - exact)) < 0.04
    assert result.proposal == "fitted"


@pytest.mark.native
@pytest.mark.parametrize("noise", ["sobol", "random"])
@pytest.mark.parametrize("case", ["bernoulli", "a mode of 3%"])
def test_its_estimate_of_the_probability_is_unbiased_at_a_few_draws(case, noise):
    model, x, exact, *_ = CASES[case]()
    options = {"noise": noise, "replicates": 1, **useless(model, x)}
    runs = [model.log_likelihood(x, 3, s, **options).log_likelihood_per_point for s in range(300)]
    ratios = np.exp(runs - exact).ravel()
    assert abs(ratios.mean() - 1) < 3.5 * stats.sem(ratios) < 0.04


@pytest.mark.parametrize("m", [2, 10, 20])
def test_it_finds_the_right_one_of_more_clusters_than_it_has_starts(m):
    model, x, exact, *_ = crowded(m)
    result = model.log_likelihood(x, **useless(model, x))
    np.testing.assert_allclose(result.log_likelihood_per_point, exact, atol=0.08)


def test_clusters_that_get_no_start_still_count(backend):
    model, x, exact, *_ = crowded(8, noise=30)  # all hundred hold some of the posterior
    result = model.log_likelihood(x[:4], backend=backend, **useless(model, x[:4]))
    np.testing.assert_allclose(result.log_likelihood_per_point, exact[:4], atol=0.35)


@pytest.mark.parametrize("side", [-1, 1])
def test_the_starts_reach_a_mode_in_the_priors_tail_at_every_seed(side):
    """The decoder is flat within 2 of the origin, so only a start past there finds the mode."""
    layers = [vaeber.Dense([[side]], [-2.0], "relu"), vaeber.Dense([[1.0]])]
    model, z = vaeber.VAE(None, layers, vaeber.Gaussian(0.01)), np.linspace(2, 4, 2001)
    exact = np.log(np.trapezoid(stats.norm.pdf(z) * stats.norm.pdf(1, z - 2, 0.01), z))
    found = [model.log_likelihood([1], seed=s, mu=[[0]], logvar=[[-6]]) for s in range(30)]
    np.testing.assert_allclose(list(map(float, found)), exact, atol=0.05)


@pytest.mark.native
def test_the_bar_of_a_wild_row_holds_the_luck_of_its_fits():
    model = random_model(30, (40,), 8, "fixed", activation="tanh")
    model = replace(
        model,
        likelihood=vaeber.Gaussian(0.02),
        decoder=[replace(model.decoder[0], weight=5 * model.decoder[0].weight), model.decoder[1]],
    )
    results = [model.log_likelihood(3 * random_rows(model, 1), seed=seed) for seed in range(20)]
    values, bars = np.transpose([(float(result), result.mc_error) for result in results])
    assert values.std() > 10
    assert np.mean(np.abs(values - values.mean()) < bars) >= 0.85


def test_a_fit_is_the_linear_posterior_and_stops_once_it_is(backend):
    model, x, exact, mean, covariance = linear_gaussian(6)
    starts = np.zeros((len(x), 2, 6)), np.tile(np.eye(6), (len(x), 2, 1, 1))
    centres, factors, bounds, passes = backends.engine(model, backend).fit(x, *starts, 0, 0)
    np.testing.assert_allclose(centres[:, 0], mean, atol=1e-9)
    np.testing.assert_allclose(factors.mT @ factors - covariance, 0, atol=1e-9)
    np.testing.assert_allclose(bounds[:, 0], exact, atol=1e-9)
    assert (bounds[:, 1] == -np.inf).all()  # it repeats the first
    assert (passes == 2 * 13).all()


def test_the_fields(backend):
    model, x, *_ = linear_gaussian(10)
    result, bound = model.log_likelihood(x, backend=backend), model.elbo(x, backend=backend)
    assert (result.n_samples, result.n_unreliable, result.n_capped) == (512, 0, 0)
    assert result.passes == 512 + 64 + 2 * 21  # with a pilot and two rounds
    assert result.curve_draws.tolist() == [2**power for power in range(10)]
    assert result.curve[-1] == pytest.approx(result.log_likelihood)
    assert 300 < result.ess < 512
    for key in "elbo_per_point", "kl_per_point", "kl_per_latent":
        np.testing.assert_array_equal(result[key], bound[key])
    papers = model.log_likelihood(x, proposal="encoder", backend=backend)
    assert (papers.proposal, papers.n_samples, papers.passes) == ("encoder", 5000, 5000)


def bent():
    """Its posteriors are far from normal, and its encoder is untrained."""
    model = random_model(12, (30, 30), 10, "fixed", activation="relu")
    model = replace(model, likelihood=vaeber.Gaussian(0.25))
    return model, model.sample(40)


def test_only_rows_with_poor_weights_get_more_draws_and_only_by_default(monkeypatch):
    model, x = bent()
    chosen, choose = [], effort.Chooser.__call__
    monkeypatch.setattr(
        effort.Chooser, "__call__", lambda *a: chosen.append(choose(*a)) or chosen[-1]
    )
    result, fixed = (model.log_likelihood(x, count, replicates=1) for count in (None, 512))
    draws = result.passes_per_point - chosen[0].passes
    assert {512, 2048} <= {*draws} <= {512, 1024, 2048, 4096}
    np.testing.assert_array_equal(fixed.passes_per_point - chosen[1].passes, 512)
    same = result.log_likelihood_per_point == fixed.log_likelihood_per_point
    np.testing.assert_array_equal(same, draws == 512)
    np.testing.assert_allclose(result.curve, fixed.curve, 1e-12)
    assert np.median(fixed.ess_per_point[~same]) < np.median(fixed.ess_per_point[same])


@pytest.mark.native
@pytest.mark.parametrize("options", [{}, {"tolerance": 1}])
def test_a_row_keeps_its_bits_whatever_work_the_others_get(options):
    model, x = bent()
    model = model.astype(np.float32)
    whole = model.log_likelihood(x, n_threads=1, replicates=1, **options)
    apart = model.log_likelihood(iter(x[:, None]), n_threads=3, replicates=1, **options)
    for key in "log_likelihood_per_point", "pareto_k_per_point", "passes_per_point":
        np.testing.assert_array_equal(apart[key], whole[key])


@pytest.mark.native
@pytest.mark.parametrize("method", ["elbo", "log_likelihood"])
def test_the_check_replays_the_native_choices(monkeypatch, method):
    model, x = bent()
    run, drawn, score = getattr(model.astype(np.float32), method), set(), PythonEngine.score
    monkeypatch.setattr(PythonEngine, "fit", None)
    monkeypatch.setattr(PythonEngine, "score", lambda *a: drawn.add(a[3].seed) or score(*a))
    assert run(x[:4], seed=5, tolerance=2, check=True) == run(x[:4], seed=5, tolerance=2)
    assert drawn == {5}  # no pilot and no spare run


@pytest.mark.filterwarnings("ignore:1 of 40 rows may miss")
def test_a_tolerance_brings_each_row_under_it():
    model, x, exact, *_ = bernoulli_network(40)
    usual, tight = (model.log_likelihood(x, tolerance=t, **useless(model, x)) for t in (None, 0.01))
    errors = [np.abs(result.log_likelihood_per_point - exact) for result in (usual, tight)]
    assert np.mean(errors[0] < 0.01) < 0.8 < 0.9 <= np.mean(errors[1] < 0.01)
    assert np.median(tight.passes_per_point) < 20_000


@pytest.mark.parametrize("draws", [100, 400, 2500])
def test_pareto_k_is_arvizs(backend, draws):
    arviz = pytest.importorskip("arviz_stats.base").array_stats
    model = random_model(5, (), 2, "fixed")
    x = random_rows(model, 30) * np.geomspace(0.1, 4, 30)[:, None]
    mu, logvar = model.encode(x)
    rule = Rule("importance", draws, noise="random")
    eps = noise.normals(noise.row_keys(model, x, 0), rule, np.arange(draws), 2)
    z = mu[:, None] + np.exp(logvar / 2)[:, None] * eps
    means = z @ model.decoder[0].weight + model.decoder[0].bias
    log_w = stats.norm.logpdf(x[:, None], means, 0.8).sum(axis=2) + ((eps**2 - z**2) / 2).sum(
        axis=2
    )
    expected = arviz.psislw(-log_w, axis=-1)[1]
    ess = 1 / np.square(special.softmax(log_w, axis=1)).sum(axis=1)
    unreliable = (expected > min(0.7, 1 - 1 / np.log10(draws))) & (ess < draws / 2 + 1)
    assert 0 < unreliable.sum() < 30
    with pytest.warns(
        RuntimeWarning, match=f"{unreliable.sum()} of 30 rows is unreliable"
    ) as caught:
        result = model.log_likelihood(x, draws, backend=backend, proposal="encoder", noise="random")
    assert len(caught) == 1
    np.testing.assert_allclose(result.pareto_k_per_point, expected, rtol=1e-6)
    np.testing.assert_array_equal(result.unreliable_per_point, unreliable)
    assert f"n_unreliable={unreliable.sum()}," in repr(result)


@pytest.mark.filterwarnings("error")
def test_equal_weights_are_reliable(backend):
    model = vaeber.VAE(None, [vaeber.Dense(np.zeros((2, 3), np.float32))], vaeber.Bernoulli())
    x = np.eye(3)
    result = model.log_likelihood(x, proposal="encoder", backend=backend, **useless(model, x))
    assert result.pareto_k_per_point.tolist() == [-1] * 3


def test_a_row_whose_fits_fail_falls_back_to_the_encoder(backend):
    """Past z = 0.2 the decoder overflows, and the slope before that cannot be squared."""
    layers = [vaeber.Dense([[1.0]], [-0.2], "relu"), vaeber.Dense([[1e300]])]
    model = vaeber.VAE(None, layers, vaeber.Gaussian(1), vaeber.Prior(5000, 1000))
    q = {"mu": [[0.0]], "logvar": [[-12.0]], "backend": backend}
    result, papers = (model.log_likelihood([[0.0]], proposal=p, **q) for p in ("fitted", "encoder"))
    assert result.passes == 512 + 64 + 3 * 13  # one round from each start
    assert result.log_likelihood == pytest.approx(papers.log_likelihood, abs=1.5)


@pytest.mark.parametrize(("d", "m"), [(2, 257), (2**14 + 1, 128)])
def test_a_model_too_large_to_fit_uses_the_encoder_and_says_so(d, m):
    model = random_model(d, (2,), m, dtype=np.float32)
    x, small = random_rows(model, 1), random_model(d, (2,), 2)
    assert model.log_likelihood(x, 30) == model.log_likelihood(x, 30, proposal="encoder")
    assert model.log_likelihood(x, 30).proposal == "encoder"
    compared = vaeber.compare(small, model, x, 30, metric="log_likelihood")
    assert compared.a == small.log_likelihood(x, 30, proposal="encoder").log_likelihood
