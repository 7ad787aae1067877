"""Marginal scores, imputations and blame, against closed forms and quadrature."""

from dataclasses import replace

import numpy as np
import pytest
from builders import random_model
from made_up import conditional, holed, linear_model, sensors
from scipy import special, stats

import vaeber
from vaeber import VAE, Bernoulli, Categorical, Dense, Encoder, Gaussian, Poisson, ScaleHead
from vaeber.estimate.keyed import KeyedRandom

MARGINAL = {"nan_policy": "marginalize"}


def marginals(x, mean, covariance):
    def normal(seen):
        factor = np.linalg.cholesky(covariance[seen][:, seen])
        return stats.multivariate_normal(mean[seen], stats.Covariance.from_cholesky(factor))

    return [
        normal(seen).logpdf(row[seen]) if seen.any() else 0
        for row, seen in zip(x, ~np.isnan(x), strict=True)
    ]


@pytest.mark.parametrize(("d", "m", "dtype"), [(6, 2, "f8"), (19, 7, "f4")])
def test_a_linear_model_gives_its_closed_forms(d, m, dtype, backend):
    model, mean, covariance = linear_model(d, m, dtype)
    x = holed(model.sample(12), 0.3)
    x[:, 0], x[1] = np.nan, np.nan
    truth = marginals(x, mean, covariance)
    bound = model.elbo(x, backend=backend, **MARGINAL)
    np.testing.assert_allclose(bound.elbo_per_point, truth, atol=0.05)
    assert bound.n_observed_per_point.tolist() == (~np.isnan(x)).sum(axis=1).tolist()
    assert (bound.n_marginalized, bound.n_missing) == (12, 0)
    assert 0 < bound.mc_error < 0.05
    estimate = model.log_likelihood(x, backend=backend, **MARGINAL)
    np.testing.assert_allclose(estimate.log_likelihood_per_point, truth, atol=0.1)
    expected = x.copy()
    for row in expected:
        row[np.isnan(row)] = conditional(row, mean, covariance)[0]
    errors = (model.impute(x, backend=backend) - expected) / model.scaler.scale
    assert abs(errors).max() < 0.005
    assert not errors[~np.isnan(x)].any()


def test_the_chains_take_gaps():
    model, mean, covariance = linear_model()
    x = holed(model.sample(3), 0.4)
    annealed = vaeber.annealed_log_likelihood(model, x, 30, 8, **MARGINAL)
    np.testing.assert_allclose(
        annealed.log_likelihood_per_point, marginals(x, mean, covariance), atol=0.1
    )


def test_unit_normals_at_their_means():
    zero = Dense(np.zeros((3, 1)))
    model = VAE(
        Encoder([], zero, ScaleHead(zero, "logvar")), [Dense(np.zeros((1, 3)))], Gaussian(1)
    )
    x = np.ma.array([[0, 7, 0]], mask=[[0, 1, 0]])
    assert model.elbo(x, **MARGINAL).elbo == pytest.approx(-1.8379, abs=2e-3)


def test_mixed_families_against_quadrature(backend):
    random = np.random.default_rng(0)
    weight, bias, blind = random.normal(size=(1, 6)), random.normal(size=6), Dense(np.zeros((4, 1)))
    families = [(1, Gaussian(0.5)), (1, Categorical(3)), (1, Bernoulli()), (1, Poisson())]
    model = VAE(Encoder([], blind, ScaleHead(blind, "logvar")), [Dense(weight, bias)], families)
    z = np.linspace(-8, 8, 4001)
    u = z[:, None] * weight + bias
    cells = np.array(
        [
            stats.norm(u[:, 0], 0.5).logpdf(0.3),
            special.log_softmax(u[:, 1:4], axis=1)[:, 2],
            special.log_expit(u[:, 4]),
            stats.poisson(np.exp(u[:, 5])).logpmf(2),
        ]
    )
    seen = np.array(list(np.ndindex(2, 2, 2, 2)), bool)[:-1]
    joint = seen @ cells + stats.norm.logpdf(z) + np.log(z[1] - z[0])
    x, truth = np.where(seen, [0.3, 2, 1, 2], np.nan), special.logsumexp(joint, axis=1)
    estimate = model.log_likelihood(x, backend=backend, **MARGINAL)
    np.testing.assert_allclose(estimate.log_likelihood_per_point, truth, atol=0.02)
    assert (abs(estimate.elbo_per_point - truth + 0.02) < 0.06).all()
    posterior, filled = special.softmax(joint, axis=1), model.impute(x, backend=backend)
    np.testing.assert_allclose(filled[:8, 0], (posterior @ u[:, 0])[:8], atol=0.03)
    likeliest = (posterior @ special.softmax(u[:, 1:4], axis=1)).argmax(axis=1)
    assert (filled[:, 1] == likeliest)[~seen[:, 1]].all()


@pytest.mark.native
def test_a_cliff_beside_the_mode_does_not_ruin_the_bound(backend):
    """The likelihood is flat in z up to 1.3, and then falls steeply."""
    decoder = [Dense([[1.0, -1.0]], [-1.3, -1.3], "relu"), Dense([[30.0, 0], [30.0, 0]])]
    flat = Dense(np.zeros((2, 1)))
    model = VAE(Encoder([], flat, ScaleHead(flat, "logvar")), decoder, Gaussian(1))
    z = np.linspace(-6, 6, 20_001)
    density = stats.norm.pdf(z) * stats.norm.pdf(30 * np.maximum(abs(z) - 1.3, 0))
    exact = np.log(np.trapezoid(density, z))
    options = {"nan_policy": "marginalize", "backend": backend}
    assert exact - 1.5 < model.elbo([[0, np.nan]], 4096, **options).elbo < exact


def test_a_row_keeps_its_bits_and_whole_rows_keep_their_scores():
    model = random_model(9, likelihood="head", dtype=np.float32)
    x = holed(model.sample(60), 0.1)
    model, whole = model.calibrated(model.sample(50, 1)), ~np.isnan(x).any(axis=1)

    def bound(rows, **options):
        return model.elbo(rows, **MARGINAL, **options).elbo_per_point

    for method in bound, model.impute, model.explain, model.p_value:
        expected = method(x, n_threads=1)
        np.testing.assert_array_equal(method(x[::-1], n_threads=2)[::-1], expected)
        np.testing.assert_array_equal(method(iter([x[:1], x[1:7]])), expected[:7])
    np.testing.assert_array_equal(bound(x)[whole], model.elbo(x[whole]).elbo_per_point)
    model.log_likelihood(x, check=True, tolerance=0.3, **MARGINAL)


def test_a_given_posterior_is_used_as_it_is(backend):
    model, x = random_model(3, (), 2, "fixed"), np.array([[0.5, np.nan, -1]])
    layer = model.decoder[0]
    q = {"mu": [[0.2, -0.1]], "logvar": [[-1, 0]], "backend": backend}
    smaller = VAE(None, [Dense(layer.weight[:, ::2], layer.bias[::2])], model.likelihood)
    assert model.elbo(x, **q, **MARGINAL).elbo == pytest.approx(smaller.elbo(x[:, ::2], **q).elbo)
    assert model.elbo(x, **q, nan_policy="omit").n_missing == 1


def test_a_model_that_is_too_large_to_fit_refills_its_gaps(monkeypatch):
    x = sensors(500)
    model = vaeber.fit(x, epochs=150, learning_rate=0.01, latent_dim=1).model
    monkeypatch.setattr("vaeber.estimate.request._MOST_FITTED_CELLS", 0)
    gaps = np.where(np.arange(5) == 1, np.nan, x[:50])
    assert (model.impute(gaps) - x[:50])[:, 1].std() < 0.4
    assert 0 < model.elbo(gaps, **MARGINAL).elbo - model.elbo(x[:50]).elbo + 0.5 < 1.5


def test_what_cannot_be_left_out_is_named():
    model, x = random_model(3, likelihood="fixed"), np.array([[0, 0, 0], [np.nan, np.inf, 0]])
    with pytest.raises(ValueError, match="inf at row 1, column 1; an infinite cell"):
        model.elbo(x, **MARGINAL)
    counts = replace(model, likelihood=[(1, Gaussian(1)), (2, vaeber.Multinomial())])
    with pytest.raises(ValueError, match=r"nan at row 1, column 2; .* part of a total"):
        counts.impute([[np.nan, 1, 2], [np.nan, 1, np.nan]])
    with pytest.raises(ValueError, match="row 0, column 2, so its total"):
        vaeber.fit([[0, 1, np.nan], [1, 2, 3]], model=counts, epochs=1)
    with pytest.raises(ValueError, match="row 0, column 1, but a Multinomial"):
        counts.elbo([[np.nan, 0.5, 2]], **MARGINAL)
    with pytest.raises(ValueError, match="nan_policy must be one of"):
        vaeber.exact(linear_model()[0], np.zeros((1, 6)), **MARGINAL)


def test_imputed_rows_keep_their_shape_and_raw_units():
    pixels = np.random.default_rng(0).integers(100, 200, (40, 2, 3)).astype(np.float32)
    model = vaeber.fit(pixels, epochs=2, input_steps=vaeber.InputSteps(255)).model
    filled = model.impute(x := holed(pixels, 0.2))
    assert (filled.shape, filled.dtype) == (pixels.shape, np.float32)
    assert (filled == pixels)[~np.isnan(x)].all()
    assert (abs(filled - 150) <= 50).all()


@pytest.mark.parametrize(("d", "m"), [(6, 2), (70, 3)])
def test_blame_is_half_the_squared_z_score_given_the_other_cells(d, m, backend):
    model, mean, covariance = linear_model(d, m)
    x, planted = model.sample(4), np.array([0, 2, 3, 5])
    x[range(4), planted] += 5 * np.sqrt(np.diag(covariance))[planted]
    precision = np.linalg.inv(covariance)
    truth = ((x - mean) @ precision) ** 2 / np.diag(precision) / 2
    blame = model.explain(x, backend=backend)
    assert blame.argmax(axis=1).tolist() == planted.tolist()
    np.testing.assert_allclose(blame.max(axis=1), truth.max(axis=1), rtol=0.01)
    np.testing.assert_allclose(blame, truth, rtol=0.02 if d < 32 else 0.5, atol=0.15)


def test_blame_finds_a_cell_that_moves_the_latents_of_a_wide_row():
    """Only this cell knows the first latent, so at the row's own z it fits perfectly."""
    weight, blind = np.zeros((2, 60)), Dense(np.zeros((60, 2)))
    weight[0, 41], weight[1, :41] = 100, 1
    model = VAE(Encoder([], blind, ScaleHead(blind, "logvar")), [Dense(weight)], Gaussian(1))
    x = model.sample(3)
    x[:, 41], x[0, 3] = 600, np.nan
    blame = model.explain(x)
    np.testing.assert_allclose(blame[:, 41], 18, rtol=0.02)
    assert np.argwhere(np.isnan(blame)).tolist() == [[0, 3]]


@pytest.mark.parametrize(
    ("draw", "law"),
    [
        (lambda r, one: r.standard_normal(one.shape), stats.norm()),
        (lambda r, one: r.gumbel(one.shape), stats.gumbel_r()),
        (lambda r, one: r.laplace(one, 2 * one), stats.laplace(1, 2)),
        (lambda r, one: r.standard_t(3 * one, one.shape), stats.t(3)),
        (lambda r, one: r.standard_gamma(0.3 * one, one.shape), stats.gamma(0.3)),
        (lambda r, one: r.poisson(2.5 * one), stats.poisson(2.5)),
        (lambda r, one: r.poisson(90 * one), stats.poisson(90)),
    ],
)
def test_keyed_draws_follow_their_laws(draw, law):
    values = draw(KeyedRandom(np.arange(10_000, dtype=np.uint64)), np.ones((10_000, 2)))
    points = law.ppf([0.02, 0.2, 0.5, 0.8, 0.98])
    np.testing.assert_allclose(
        (values.ravel()[:, None] <= points).mean(0), law.cdf(points), atol=0.01
    )
    assert abs(stats.spearmanr(*values.T)[0]) < 0.03
