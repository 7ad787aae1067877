from dataclasses import replace
from itertools import count

import numpy as np
import pytest
from builders import random_model, random_rows
from scipy import stats
from solved_models import (
    HARD,
    MIXTURE,
    bernoulli_network,
    clusters,
    crowded,
    folded,
    linear_gaussian,
)

import vaeber
from vaeber import (
    VAE,
    Dense,
    Encoder,
    Gaussian,
    ScaleHead,
    annealed_log_likelihood,
    backends,
    inference_gap,
    marginal_log_likelihood,
)
from vaeber.estimate.chains.sampler import Sampler

CASES = {
    "linear": linear_gaussian,
    "one latent": lambda: linear_gaussian(m=1),
    "five latents": lambda: linear_gaussian(m=5),
    "no encoder, float32": lambda: linear_gaussian(noise=0.1, encoder=False, dtype=np.float32),
    "mixture prior": lambda: linear_gaussian(prior=MIXTURE, noise=2.0),
    "two modes": folded,
    "bernoulli": bernoulli_network,
}


def assert_recovers(result, exact, each, mean):
    errors = result.log_likelihood_per_point - exact
    assert np.abs(errors).max() < each
    assert abs(result.log_likelihood - exact.mean()) < mean
    assert 0.5 < result.acceptance < 0.95


@pytest.mark.parametrize("case", CASES)
def test_annealing_recovers_the_evidence(case):
    model, x, exact, *_ = CASES[case]()
    assert_recovers(annealed_log_likelihood(model, x, 100), exact, each=0.15, mean=0.03)
    result = annealed_log_likelihood(model, x, n_steps=250, n_chains=64, start="prior")
    assert_recovers(result, exact, each=0.45, mean=0.12)


@pytest.mark.parametrize("case", CASES)
def test_appendix_d_recovers_the_evidence(case):
    model, x, exact, *_ = CASES[case]()
    result = marginal_log_likelihood(model, x, n_samples=50, n_chains=16)
    assert_recovers(result, exact, each=0.3, mean=0.12)


def test_both_estimators_tune_themselves_to_a_posterior_a_hundred_times_narrower():
    model, x, exact, *_ = linear_gaussian(noise=0.02, encoder=False, dtype=np.float32)
    assert_recovers(annealed_log_likelihood(model, x, 1000, 32), exact, each=0.6, mean=0.2)
    assert_recovers(marginal_log_likelihood(model, x), exact, each=0.4, mean=0.12)


@pytest.mark.parametrize("start", ["encoder", "prior"])
def test_annealing_holds_at_twenty_latents(start):
    model, x, exact, *_ = linear_gaussian(m=20, noise=1.5, dtype=np.float32)
    assert_recovers(annealed_log_likelihood(model, x, start=start), exact, each=0.8, mean=0.25)


@pytest.mark.filterwarnings("ignore:the chains of")
@pytest.mark.parametrize("start", ["encoder", "prior"])
def test_annealed_weights_are_unbiased_while_the_step_adapts_fastest(start):
    model, x, exact, *_ = linear_gaussian(m=1, n=2, noise=2.0)
    copies = np.repeat(x[:1], 30_000, axis=0)
    result = annealed_log_likelihood(model, copies, 4, 2, 2, start=start)
    ratios = np.exp(result.log_likelihood_per_point - exact[0])
    error = ratios.std() / np.sqrt(len(ratios))
    assert error < 0.005
    assert abs(ratios.mean() - 1) < 3.5 * error
    assert result.log_likelihood < exact[0]


@pytest.mark.filterwarnings("ignore:the chains of")
@pytest.mark.parametrize(
    ("estimate", "options"),
    [
        (annealed_log_likelihood, {"n_steps": 40, "n_leapfrog": 3, "start": "prior"}),
        (marginal_log_likelihood, {}),
    ],
)
def test_error_bars_cover_the_noise_without_being_vast(estimate, options):
    model, x, exact, *_ = linear_gaussian()
    result = estimate(model, np.repeat(x[:1], 300, axis=0), **options)
    noise = result.log_likelihood_per_point - result.log_likelihood
    assert np.mean(np.abs(noise) < result.mc_error_per_point) > 0.93
    assert 2 < np.median(result.mc_error_per_point) / noise.std() < 7
    assert result.bits_per_dim == pytest.approx(-result.log_likelihood / np.log(2) / x.shape[1])
    bias = abs(result.log_likelihood - exact[0])  # which the bar may grow to reach across
    assert 1.9 * result.standard_error < result.mc_error < 4 * result.standard_error + bias


def test_annealing_takes_one_gradient_for_each_leapfrog_step(backend, monkeypatch):
    model, x, *_ = linear_gaussian(dtype=np.float32)
    kind, seen = type(backends.select(backend).learner(model)), []
    original = kind.latent_gradient

    def counted(self, x, z, threads):
        seen.append((z.shape, z.dtype))
        return original(self, x, z, threads)

    monkeypatch.setattr(kind, "latent_gradient", counted)
    annealed_log_likelihood(model, x, n_steps=7, n_chains=4, n_leapfrog=3, backend=backend)
    assert seen == [((8, 5, 3), np.float32)] * (1 + 7 * 3)


def test_the_gap_is_the_kl_from_the_encoder_to_the_posterior():
    model, x, _, mean, covariance = linear_gaussian()
    mu, logvar = model.encode(x)
    precision, offset = np.linalg.inv(covariance), mu - mean
    trace = np.exp(logvar) @ np.diag(precision) + ((offset @ precision) * offset).sum(axis=1)
    kl = (trace - 3 + np.linalg.slogdet(covariance)[1] - logvar.sum(axis=1)) / 2
    result = inference_gap(model, x, n_steps=100, start="encoder")
    assert kl.min() > 0.3
    np.testing.assert_allclose(result.gap_per_point, kl, atol=0.15)
    assert abs(result.gap - kl.mean()) < result.mc_error < 0.06
    assert result.gap == pytest.approx(result.log_likelihood - result.elbo)
    np.testing.assert_allclose(result.elbo_per_point, model.elbo(x, 1024).elbo_per_point)


def test_the_gaps_errors_count_both_estimates():
    model, x, *_ = linear_gaussian()
    result = inference_gap(model, x, n_steps=20, n_samples=4)
    bars = result.annealed.mc_error, model.elbo(x, 4).mc_error
    assert result.mc_error == pytest.approx(np.hypot(*bars))
    assert result.standard_error == pytest.approx(stats.sem(result.gap_per_point))


@pytest.mark.filterwarnings("ignore:the chains of")
def test_the_effective_number_of_chains_runs_from_one_to_all():
    for noise, expected in {1e3: 16, 1e-3: 1}.items():
        model, x, *_ = linear_gaussian(noise=noise, encoder=False)
        result = annealed_log_likelihood(model, x, n_steps=1, start="prior")
        assert result.ess == pytest.approx(expected, rel=0.01)


def test_by_default_the_gap_counts_a_mode_that_the_encoder_misses():
    model, x, exact, *_ = folded(centre=-1.0)
    narrow = ScaleHead(Dense([[0.0]], [np.log(0.05)]), "log_sigma")
    model = replace(model, encoder=Encoder([], Dense([[1.0]]), narrow))
    result = inference_gap(model, x, n_steps=100, n_chains=64)
    assert result.log_likelihood == pytest.approx(exact.mean(), abs=0.15)
    assert result.gap > 2


def test_appendix_d_refuses_many_latents():
    model, x, *_ = linear_gaussian(m=6)
    with pytest.raises(ValueError, match=r"at most 5 latents.*has 6.*annealed_log_likelihood"):
        marginal_log_likelihood(model, x)


def test_appendix_d_gives_no_value_from_chains_that_never_settled(monkeypatch):
    model, x, *_ = linear_gaussian()
    draw, calls = Sampler.draw, count()

    def drifting(self, n):
        trace = draw(self, n)
        return trace._replace(z=trace.z + 100 * next(calls))

    monkeypatch.setattr(Sampler, "draw", drifting)
    with pytest.raises(RuntimeError, match=r"row \d+ was still drifting.*n_warmup"):
        marginal_log_likelihood(model, x)


@pytest.mark.parametrize("case", HARD)
def test_the_defaults_hold_on_hard_posteriors(case):
    model, x, exact, *_ = HARD[case]()
    annealed, marginal = annealed_log_likelihood(model, x), marginal_log_likelihood(model, x)
    np.testing.assert_allclose(annealed.log_likelihood_per_point, exact, atol=0.01)
    assert abs(marginal.log_likelihood - exact.mean()) < marginal.mc_error < 0.15
    assert annealed.n_unmixed == marginal.n_unmixed == 0


@pytest.mark.parametrize("case", ["sharp", "clusters"])
def test_chains_that_did_not_mix_say_so_and_their_bar_reaches_the_truth(case):
    model, x, exact, *_ = HARD[case]()
    with pytest.warns(RuntimeWarning, match="rows did not mix") as caught:
        result = annealed_log_likelihood(model, x, 50, 4, start="prior")
    errors = np.abs(result.log_likelihood_per_point - exact)
    assert [warning.filename for warning in caught] == [__file__]
    assert f"n_unmixed={result.unmixed_per_point.sum()}" in repr(result)
    assert 3 < errors.mean() < result.mc_error
    assert (errors < result.mc_error_per_point + 0.2).all()
    assert result.unmixed_per_point[errors > 3].all()


def test_a_start_from_the_prior_covers_each_of_its_components():
    model, x, exact, *_ = clusters()
    with pytest.warns(
        RuntimeWarning, match="did not mix"
    ):  # one chain in each holds all the weight
        result = annealed_log_likelihood(model, x, 50, 10, start="prior")
    np.testing.assert_allclose(result.log_likelihood_per_point, exact, atol=1)


@pytest.mark.parametrize("noise", [0.5, 1e-3])
def test_the_gap_splits_into_the_encoders_share_and_the_diagonals(noise):
    model, x, *_, covariance = linear_gaussian(noise=noise)
    precision, result = np.linalg.inv(covariance), inference_gap(model, x, 20)
    diagonal = (np.log(np.diag(precision)).sum() + np.linalg.slogdet(covariance)[1]) / 2
    gap = vaeber.exact(model, x).gap_per_point
    assert min(diagonal, (gap - diagonal).min()) > 0.05
    np.testing.assert_allclose(result.diagonal_gap_per_point, diagonal, atol=1e-5)
    np.testing.assert_allclose(result.encoder_gap_per_point, gap - diagonal, atol=1e-5)


def test_a_sharp_and_exact_posterior_has_no_gap():
    variance = 1 / (1 + 1e6)
    head = ScaleHead(Dense(np.zeros((4, 4)), np.full(4, np.log(variance))), "logvar")
    model = VAE(
        Encoder([], Dense(np.eye(4) * 1e6 * variance), head), [Dense(np.eye(4))], Gaussian(1e-3)
    )
    result = inference_gap(model, model.sample(10))
    assert (result.gap, result.encoder_gap, result.diagonal_gap) == pytest.approx(
        (0, 0, 0), abs=1e-6
    )


@pytest.mark.filterwarnings("ignore:the chains of")
def test_a_model_too_large_to_fit_anneals_from_the_prior():
    model = random_model(3, (), 257, "fixed")
    x = random_rows(model, 2)
    result = inference_gap(model, x, 100)
    assert result.annealed.start == "prior"
    assert np.isnan([result.encoder_gap, result.diagonal_gap]).all()
    assert result.log_likelihood == pytest.approx(vaeber.exact(model, x).log_likelihood, abs=0.5)
    assert np.isfinite(vaeber.sample_posterior(model, x, 4, 2, n_warmup=30).z).all()


def test_annealing_finds_the_right_one_of_more_clusters_than_it_has_starts():
    model, x, exact, *_ = crowded(2)
    result = annealed_log_likelihood(model, x, 20)
    np.testing.assert_allclose(result.log_likelihood_per_point, exact, atol=0.05)


def test_annealing_that_leaves_out_clusters_says_so():
    model, x, exact, *_ = crowded(40, noise=300)
    with pytest.warns(RuntimeWarning, match="did not mix"):
        result = annealed_log_likelihood(model, x[:4], 5)
    assert 0.5 < exact[:4].mean() - result.log_likelihood < result.mc_error < 3
