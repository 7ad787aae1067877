import numpy as np
import pytest
from builders import LIKELIHOODS, random_model, random_rows
from scipy import special, stats
from solved_models import MIXTURE, folded, linear_gaussian, ridge

from vaeber import Prior, backends, exact, sample_posterior
from vaeber.estimate.chains import hmc
from vaeber.model.prior import normal_density


def test_a_mixture_prior_has_the_density_that_scipy_gives():
    z = np.random.default_rng(0).normal(size=(4, 5, 3))
    each = stats.norm.logpdf(z[:, :, None], MIXTURE.mean, MIXTURE.sigma).sum(axis=-1)
    expected = special.logsumexp(each, axis=-1, b=[0.25, 0.75])
    np.testing.assert_allclose(MIXTURE.density(3, z.dtype)(z)[0], expected)


@pytest.mark.parametrize("prior", [Prior(0.5, [1, 2, 0.5]), MIXTURE])
@pytest.mark.parametrize("likelihood", LIKELIHOODS)
def test_the_posterior_gradient_matches_finite_differences(backend, likelihood, prior):
    model = random_model(likelihood=likelihood, prior=prior)
    learner = backends.select(backend).learner(model)
    density = hmc.posterior_density(learner, model.prior_density, random_rows(model, 4))
    z = np.random.default_rng(0).normal(size=(4, 2, 3))
    slopes = [(density(z + h).log_p - density(z - h).log_p) / 2e-6 for h in 1e-6 * np.eye(3)]
    np.testing.assert_allclose(density(z).gradient, np.stack(slopes, axis=-1), atol=1e-6)


def test_transitions_keep_their_density_even_with_a_coarse_step():
    random, sigma = np.random.default_rng(0), np.array([0.5, 2.0])
    density = hmc.states(normal_density(np.zeros(2), 2 * np.log(sigma)))
    start = state = density(sigma * random.normal(size=(1, 20_000, 2)))
    for _ in range(10):
        state, acceptance = hmc.transition(density, state, 1.4 * sigma, 3, random)
    assert 0.3 < acceptance.mean() < 0.8
    assert abs(np.corrcoef(start.z[0, :, 0], state.z[0, :, 0])[0, 1]) < 0.2
    assert stats.kstest((state.z / sigma).ravel(), "norm").pvalue > 0.001
    np.testing.assert_array_equal(state.gradient, density(state.z).gradient)


def test_a_proposal_that_overflows_is_rejected():
    density = hmc.states(normal_density(*np.zeros((2, 3), np.float32)))
    start = density(np.ones((2, 4, 3), np.float32))
    state, acceptance = hmc.transition(density, start, 1e30, 4, np.random.default_rng(0))
    assert not acceptance.any()
    assert state.z.dtype == state.gradient.dtype == np.float32
    np.testing.assert_array_equal(state.z, start.z)


@pytest.mark.parametrize("step", [1e-3, 100.0])
def test_adaptation_reaches_its_target_from_either_side(step):
    random, density = np.random.default_rng(0), hmc.states(normal_density(*np.zeros((2, 5))))
    state = density(random.normal(size=(1, 500, 5)))
    for _ in range(120):
        state, acceptance = hmc.transition(density, state, step, 5, random)
        step = hmc.adapt(step, acceptance.mean(), 0.9, 1.0)
    assert acceptance.mean() == pytest.approx(0.9, abs=0.03)


@pytest.mark.parametrize("options", [{}, {"dtype": np.float32}, {"noise": 1e-3}])
def test_samples_have_the_linear_gaussian_posteriors_moments(options):
    model, x, _, mean, covariance = linear_gaussian(n=16, encoder=False, **options)
    result = sample_posterior(model, x, n_samples=150, n_chains=8, n_warmup=90)
    sigma = np.sqrt(np.diag(covariance))
    assert result.z.shape == (16, 8, 150, 3)
    assert result.z.dtype == model.dtype
    np.testing.assert_allclose((result.mean - mean) / sigma, 0, atol=0.15)
    np.testing.assert_allclose(result.std / sigma, 1, atol=0.15)
    pooled = np.cov(((result.z - mean[:, None, None]) / sigma).reshape(-1, 3).T)
    np.testing.assert_allclose(pooled, covariance / np.outer(sigma, sigma), atol=0.07)
    assert np.mean(np.abs(result.mean - mean) < result.mc_error) > 0.9
    assert result.acceptance == pytest.approx(0.8, abs=0.08)
    assert result.r_hat.max() < 1.1
    assert (result.step_size[..., 2] / result.step_size[..., 0]).mean() > 2  # the wider latent


def test_r_hat_is_the_split_form_of_gelman_and_rubin():
    model, x, *_ = linear_gaussian(n=2)
    result = sample_posterior(model, x, n_samples=6, n_chains=4, n_warmup=45)
    halves = result.z[0].reshape(8, 3, 3)
    f = stats.f_oneway(*halves).statistic  # the variance between chains over that within them
    assert result.r_hat[0] == pytest.approx(np.sqrt((2 + f) / 3).max())


def test_samples_follow_a_mixture_prior():
    model, x, _, mean, _ = linear_gaussian(prior=MIXTURE, noise=2.0)
    result = sample_posterior(model, x, n_samples=100, n_chains=16, n_warmup=60)
    np.testing.assert_allclose(result.mean, mean, atol=0.15)


def test_separate_modes_get_their_share_of_chains_and_raise_r_hat():
    model, x, _, mean, _ = folded()
    result = sample_posterior(model, x, n_samples=10, n_chains=64, n_warmup=45)
    assert result.mean.mean() == pytest.approx(mean.mean(), abs=0.15)
    assert result.r_hat.min() > 2
    assert f"n_unmixed={len(x)}" in repr(result)


@pytest.mark.parametrize("centre", [0.0, 0.75])  # the lesser mode holds 50% and 10%
def test_the_error_bar_covers_a_posterior_with_two_modes(centre):
    model, x, _, mean, _ = folded(centre=centre)
    result = sample_posterior(model, np.repeat(x[-1:], 150, axis=0), n_samples=20)
    errors = np.abs(result.mean - mean[-1])
    assert np.mean(errors < result.mc_error) >= 0.95
    assert np.median(result.mc_error) < 5 * np.sqrt(np.mean(errors**2))


def test_chains_mix_along_a_narrow_and_slanted_ridge():
    model, x, *_ = ridge(5)
    result = sample_posterior(model, x)
    truth = exact(model, x, mu=np.zeros((5, 2)), logvar=np.zeros((5, 2)))
    assert result.n_unmixed == 0
    np.testing.assert_allclose(result.mean, truth.posterior_mean, atol=0.05)
    np.testing.assert_allclose(result.std**2 / np.diag(truth.posterior_covariance), 1, atol=0.15)
