import tracemalloc
from dataclasses import replace

import mpmath
import numpy as np
import pytest
from builders import random_model, random_rows
from scipy import stats

import vaeber
from vaeber import VAE, Dense, Gaussian, Prior, Scaler


def linear(likelihood="fixed_per_feature", d=5, m=3, **fields):
    return random_model(d, (4,), m, likelihood, activation="identity", **fields)


@pytest.mark.parametrize("likelihood", ["fixed", "fixed_per_feature", "learned_per_feature"])
@pytest.mark.parametrize(("d", "m"), [(5, 3), (2, 6), (1, 1)])
def test_against_the_joint_gaussian(backend, likelihood, d, m):
    m0, s0, stretch = np.linspace(-1, 1, m), np.linspace(0.5, 2, m), np.linspace(2, 3, d)
    model = linear(likelihood, d, m, prior=Prior(m0, s0), scaler=Scaler(7, stretch))
    x = random_rows(model, 6)
    first, last = model.decoder
    w = first.weight @ last.weight * stretch
    centre = (first.bias @ last.weight + last.bias) * stretch + 7 + m0 @ w
    head = model.likelihood.scale
    s = stretch * (np.exp(head.layer.bias / 2) if hasattr(head, "layer") else head)
    cross = s0[:, None] ** 2 * w
    marginal = w.T @ cross + np.diag(s**2)
    mean = m0 + (x - centre) @ np.linalg.solve(marginal, cross.T)
    covariance = np.diag(s0**2) - cross @ np.linalg.solve(marginal, cross.T)
    mu, logvar = model.encode(x)
    precision, offset = np.linalg.inv(covariance), mu - mean
    gap = np.exp(logvar) @ np.diag(precision) + (offset @ precision * offset).sum(1) - m
    gap = (gap + np.linalg.slogdet(covariance)[1] - logvar.sum(1)) / 2

    r = vaeber.exact(model, x, backend=backend)
    np.testing.assert_allclose(
        r.log_likelihood_per_point, stats.multivariate_normal(centre, marginal).logpdf(x), 1e-11
    )
    np.testing.assert_allclose(r.posterior_mean, mean, atol=1e-11)
    np.testing.assert_allclose(r.posterior_covariance, covariance, atol=1e-11)
    np.testing.assert_allclose(r.gap_per_point, gap, 1e-10)
    np.testing.assert_allclose(r.elbo_per_point + gap, r.log_likelihood_per_point, 1e-10)
    assert r.elbo + r.gap == pytest.approx(r.log_likelihood)


def test_a_nearly_noiseless_singular_decoder_keeps_its_digits():
    w, s = np.array([[1.0, 2, 3], [1, 2, 3 + 1e-9]]), 1e-8
    x = np.array([[0.3, 0.4]]) @ w + s
    with mpmath.workdps(60):
        loading, row = mpmath.matrix(w.tolist()), mpmath.matrix(x[0].tolist())
        marginal = loading.T * loading + mpmath.mpf(s) ** 2 * mpmath.eye(3)
        misfit = (row.T * mpmath.lu_solve(marginal, row))[0]
        expected = -(misfit + mpmath.log(mpmath.det(2 * mpmath.pi * marginal))) / 2
    r = vaeber.exact(VAE(None, [Dense(w)], Gaussian(s)), x)
    assert r.log_likelihood == pytest.approx(float(expected), abs=1e-6)
    assert (r.elbo, r.gap, r.gap_per_point) == (None, None, None)


def test_the_true_posterior_closes_the_gap(backend):
    model = VAE(None, [Dense([[3.0, 0, 0], [0, 1, 1]])], Gaussian(0.1))
    x = random_rows(model, 4)
    truth = vaeber.exact(model, x)
    q = {"mu": truth.posterior_mean, "logvar": np.log([np.diag(truth.posterior_covariance)] * 4)}
    assert 0 <= vaeber.exact(model, x, **q).gap < 1e-24
    one_draw = model.elbo(x, 1, estimator="A", backend=backend, **q)
    np.testing.assert_allclose(one_draw.elbo_per_point, truth.log_likelihood_per_point, 1e-10)


def test_estimates_rise_from_the_elbo_to_the_truth(backend):
    model = linear(m=2, clip=(0, 0.1))
    x = random_rows(model, 400)
    truth = vaeber.exact(model, x)
    for estimator in "AB":
        r = model.elbo(x, 256, estimator=estimator, backend=backend)
        assert abs(r.elbo - truth.elbo) < r.mc_error < 0.1
    curve = model.log_likelihood(x, 512, backend=backend).curve
    assert truth.elbo < curve[1] < curve[3] < curve[5] < truth.log_likelihood
    assert truth.log_likelihood - curve[-1] < truth.gap / 50


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"latent_dim": 3, "skip": 11, "decoder_scale": 0.3},
        {"decoder": {"W": np.eye(2, 4), "b": [1, 2, 3, 4]}},
    ],
)
def test_the_model_behind_a_vaeber_call(backend, options):
    x = np.random.default_rng(0).normal(size=(9, 4))
    model, call = vaeber.linear_vae(4, **options), vaeber.Vaeber(x, backend=backend, **options)
    np.testing.assert_allclose(model.encode(x), [call.mu, call.logvar], atol=1e-12)
    assert vaeber.exact(model, x).elbo == pytest.approx(call.elbo_analytic, rel=1e-12)
    q = {"mu": call.mu + 1, "logvar": call.logvar - 1}
    assert vaeber.exact(model, x, **q).elbo == pytest.approx(
        vaeber.Vaeber(x, q, **options).elbo_analytic, rel=1e-12
    )


def test_chunks_missing_rows_and_overflow(backend):
    model = linear(dtype=np.float32)
    x = random_rows(model, 5)
    clean = vaeber.exact(model, x[:4])
    x[4, 1] = np.inf
    with pytest.raises(ValueError, match="row 4, column 1"):
        vaeber.exact(model, iter([x[:3], x[3:]]), backend=backend)
    r = vaeber.exact(model, iter([x[:3], x[3:]]), nan_policy="omit", backend=backend)
    assert (r.gap, r.n, r.n_missing) == (pytest.approx(clean.gap), 5, 1)
    assert np.isnan(vaeber.exact(model, x, nan_policy="propagate").log_likelihood)
    with pytest.raises(ValueError, match="x has 4 rows and mu has 2"):
        vaeber.exact(model, x[:4], mu=np.zeros((2, 3)), logvar=np.zeros((2, 3)))
    x[4, 1] = 1e200
    with pytest.warns(RuntimeWarning, match="row 4"):
        r = vaeber.exact(model, x, backend=backend)
    assert (r.log_likelihood, r.elbo, r.gap) == (-np.inf, -np.inf, np.inf)


def test_memory_does_not_grow_with_the_input_or_its_width_squared():
    model, x = vaeber.linear_vae(5000), np.zeros((1000, 5000), np.uint8)
    tracemalloc.start()
    vaeber.exact(model, x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (linear("bernoulli"), "Bernoulli"),
        (linear("head"), "depends on z.*scale='feature'"),
        (linear(output="sigmoid"), "sigmoid in its decoder"),
        (replace(linear(), prior=Prior(0, 1, [1, 1])), "mixture"),
    ],
)
def test_other_models_are_refused(model, message):
    with pytest.raises(ValueError, match=message):
        vaeber.exact(model, np.zeros((1, 5)))
