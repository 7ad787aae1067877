"""The default ELBO, its budget, its tolerance and its noise keys."""

from dataclasses import replace

import numpy as np
import pytest
from builders import random_model, random_rows
from scipy import special, stats

import vaeber
from vaeber import VAE, Dense, Gaussian, Prior, Scaler, backends
from vaeber.backends.protocol import Proposal, Rule
from vaeber.backends.python import noise


def kinked(m):
    """A ReLU decoder and two rows under a given q, with their ELBOs from a dense grid."""
    random = np.random.default_rng(m)
    first, bias, second = (
        random.normal(size=(m, 6)),
        random.normal(size=6),
        random.normal(size=(6, 3)),
    )
    model = VAE(None, [Dense(first, bias, "relu"), Dense(second)], Gaussian(2))
    x, mu, sigma = random.normal(size=(2, 3)), random.normal(size=(2, m)), 0.8
    axis = np.linspace(-7, 7, 4001 if m == 1 else 401)
    e = np.stack(np.meshgrid(*[axis] * m), axis=-1).reshape(-1, m)
    means = np.maximum((mu[:, None] + sigma * e) @ first + bias, 0) @ second
    recon = stats.norm.logpdf(x[:, None], means, 2).sum(axis=2) @ special.softmax(
        -(e**2).sum(1) / 2
    )
    kl = (mu**2 + sigma**2 - 1 - 2 * np.log(sigma)).sum(axis=1) / 2
    return model, {"x": x, "mu": mu, "logvar": np.full_like(mu, 2 * np.log(sigma))}, recon - kl


@pytest.mark.parametrize("estimator", ["A", "B"])
@pytest.mark.parametrize("m", [1, 2, 5, 20, 33, 130])
def test_it_is_exact_on_linear_decoders(backend, m, estimator):
    model = random_model(9, (), m, "fixed_per_feature", prior=Prior(0.3, 1.5))
    x = random_rows(model, 5)
    result = model.elbo(x, estimator=estimator, backend=backend)
    np.testing.assert_allclose(result.elbo_per_point, vaeber.exact(model, x).elbo_per_point, 1e-10)
    assert result.mc_error < 1e-9


@pytest.mark.native
@pytest.mark.parametrize(("m", "n_samples"), [(1, 3), (1, None), (2, 5), (2, None), (2, 600)])
def test_it_is_unbiased_over_seeds(m, n_samples):
    model, given, expected = kinked(m)
    runs = [model.elbo(**given, n_samples=n_samples, seed=s, replicates=1) for s in range(3000)]
    errors = np.array([run.elbo_per_point for run in runs]) - expected
    assert (errors.std(axis=0) > 1e-4).all()
    assert (np.abs(errors.mean(axis=0)) < 3.5 * stats.sem(errors) + 1e-4).all()


@pytest.mark.parametrize("m", [1, 2, 8, 20, 128])
def test_it_is_far_more_accurate_than_as_many_draws(m):
    model = random_model(30, (40,), m, clip=(-4, -2))
    x, count = random_rows(model, 40), model.elbo(np.zeros(30)).n_samples

    def error(noise):
        first, second = (model.elbo(x, count, s, noise=noise).elbo_per_point for s in (0, 1))
        return np.std(first - second)

    assert 0 < error(None) < error("sobol") / 3


@pytest.mark.parametrize(
    ("m", "options", "used"),
    [
        (1, {}, (63, "cubature")),
        (20, {}, (41, "cubature")),
        (20, {"n_samples": 81}, (81, "cubature")),
        (20, {"n_samples": 40}, (40, "sobol")),
        (20, {"noise": "sobol"}, (64, "sobol")),
        (20, {"n_samples": 50, "noise": "random"}, (50, "random")),
        (256, {}, (513, "cubature")),
        (256, {"n_samples": 64}, (64, "sobol")),
        (257, {}, (64, "sobol")),
        (257, {"noise": "cubature"}, (515, "cubature")),
        (513, {"n_samples": 2000}, (2000, "sobol")),
    ],
)
def test_the_budget_is_filled_and_the_result_says_how(m, options, used):
    result = random_model(2, (), m).elbo([0, 1], **options)
    assert (result.n_samples, result.noise) == used
    assert result.passes == result.passes_per_point[0] == used[0]


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("elbo", {"noise": "cubature", "n_samples": 6}, "n_samples of 7 or more"),
        ("elbo", {"noise": "frames"}, "noise must be one of 'cubature'"),
        ("elbo", {"tolerance": 0}, "tolerance must be positive"),
        ("log_likelihood", {"tolerance": np.nan}, "tolerance must be positive"),
        ("log_likelihood", {"noise": "cubature"}, "noise must be one of 'sobol'"),
        ("log_likelihood", {"proposal": "prior"}, "proposal must be one of"),
    ],
)
def test_bad_arguments_are_named(method, options, message):
    with pytest.raises(ValueError, match=message):
        getattr(random_model(), method)(np.zeros(7), **options)


@pytest.mark.parametrize("degrees", [3, 4, 7, 22, 258, 514])
def test_radii_are_the_quantiles_of_chi(degrees):
    scores = np.linspace(-6.3, 6.3, 201)
    tails = stats.norm.cdf(-np.abs(scores))
    expected = np.where(scores < 0, stats.chi.ppf(tails, degrees), stats.chi.isf(tails, degrees))
    np.testing.assert_allclose(noise.radius(scores, degrees), expected, rtol=2e-7)


@pytest.mark.parametrize("m", [2, 3, 7])
def test_frames_are_orthogonal_with_uniform_directions_and_stratified_radii(m):
    keys = np.random.default_rng(0).integers(2**63, size=4000, dtype=np.uint64)
    rule = Rule("B", 4 * m + 1, noise="cubature")
    points, weights = noise.frame_points(keys, rule, np.arange(rule.n_samples), m)
    np.testing.assert_array_equal(points[:, 1::2], -points[:, 2::2])
    squares = m / weights[:, 1::2]
    directions = (points[:, 1::2] / np.sqrt(squares)[..., None]).reshape(-1, m, m)
    np.testing.assert_allclose(directions @ directions.mT - np.eye(m), 0, atol=1e-12)
    for cells in directions.reshape(-1, m * m).T:
        assert stats.kstest((cells + 1) / 2, stats.beta((m - 1) / 2, (m - 1) / 2).cdf).pvalue > 1e-4
    assert (np.floor(stats.chi2.cdf(squares, m + 2) * 2 * m) == np.arange(2 * m)).mean() > 0.9999


@pytest.mark.parametrize("where", ["centre", "rim"])
def test_one_pass_that_is_not_finite_makes_its_row_minus_infinity(backend, where):
    """The centre's weight can be negative, which must not turn -inf into +inf or NaN."""
    # Huge only within 0.001 of z = 0, or only past 1.
    bias, out = ([1e-3, 0, -1e-3], [1, -2, 1]) if where == "centre" else ([-1, -9, -9], [1, 0, 0])
    layers = [Dense(np.ones((1, 3)), bias, "relu"), Dense(1e300 * np.c_[out])]
    model, x = VAE(None, layers, Gaussian(1)), [[0.0], [0.1]]
    with pytest.warns(RuntimeWarning, match="overflowed to -inf at row 0;"):
        result = model.elbo(x, mu=[[0], [-20]], logvar=[[0], [0]], backend=backend)
    assert result.elbo_per_point[0] == -np.inf < result.elbo_per_point[1]


@pytest.mark.parametrize("noise", [None, "sobol", "random"])
def test_a_tolerance_gives_each_row_the_work_that_it_needs(noise):
    model = random_model(8, (20,), 4, "fixed", activation="relu")
    x, tolerance = random_rows(model, 60), 0.03 if noise is None else 0.2
    mu = model.encode(x)[0]
    given = {"mu": mu, "logvar": np.repeat([-9.0, 0], 30)[:, None] + 0 * mu}
    truth = model.elbo(x, 2**15, 1, **given).elbo_per_point
    result = model.elbo(x, tolerance=tolerance, noise=noise, **given)
    errors, passes = np.abs(result.elbo_per_point - truth), result.passes_per_point
    assert np.mean(errors < tolerance) >= 0.95
    assert np.sqrt(np.mean(errors[30:] ** 2)) > tolerance / 12  # and not far more work
    assert passes[:30].max() < 400 < np.median(passes[30:])
    assert result.passes == passes.mean()
    alone = model.elbo(
        x[40], tolerance=tolerance, noise=noise, mu=mu[[40]], logvar=np.zeros((1, 4))
    )
    assert alone.elbo == pytest.approx(result.elbo_per_point[40], rel=1e-14)


@pytest.mark.native
def test_a_tolerance_adds_no_bias_where_the_errors_are_skewed():
    """A rule that stopped when its own draws agreed would keep the runs that missed the tail."""
    model = VAE(None, [Dense([[1.0]], [-2.0], "relu"), Dense([[10.0]])], Gaussian(1))
    x, q = np.arange(4000)[:, None] * 1e-9, np.zeros((4000, 1))
    expected = stats.norm.expect(lambda z: -50 * (z - 2) ** 2, lb=2) + stats.norm.logpdf(0)
    result = model.elbo(x, tolerance=0.3, noise="random", mu=q, logvar=q)
    assert len(np.unique(result.passes_per_point)) > 3
    assert abs(result.elbo - expected) < 3.5 * result.standard_error < 0.02


@pytest.mark.parametrize(("n_samples", "noise", "tolerance"), [(3, None, 0.03), (1, "sobol", 1)])
def test_a_tolerance_holds_from_a_small_budget(n_samples, noise, tolerance):
    model, given, expected = kinked(1)
    options = {"n_samples": n_samples, "noise": noise, "tolerance": tolerance, **given}
    results = [model.elbo(seed=seed, **options) for seed in range(50)]
    assert np.mean([np.abs(r.elbo_per_point - expected) < tolerance for r in results]) >= 0.95
    assert min(result.mc_error for result in results) > 0


def test_a_tolerance_out_of_reach_stops_at_the_cap_and_says_so():
    model = random_model()
    with pytest.warns(RuntimeWarning, match="2 of 2 rows may miss the tolerance.*65,536"):
        result = model.elbo(random_rows(model, 2), tolerance=1e-300)
    assert result.n_capped == 2
    assert 2**15 < result.passes < 2**16 + 1000


@pytest.mark.parametrize("scaled", [True, False])
def test_rows_near_a_large_number_get_their_own_noise(backend, scaled):
    plain = random_model(2, (), 2, "fixed")
    rows, q = random_rows(plain, 200), {"mu": np.zeros((200, 2)), "logvar": np.zeros((200, 2))}
    shifted = plain.with_parameters({"decoder.0.bias": plain.parameters["decoder.0.bias"] + 1.7e9})
    model = replace(plain, scaler=Scaler(1.7e9, 1)) if scaled else shifted

    def spread(model, x):
        return np.std([model.elbo(x, 1, seed, backend=backend, **q).elbo for seed in range(60)])

    assert spread(model, rows + 1.7e9) == pytest.approx(spread(plain, rows), rel=0.4)


@pytest.mark.native
def test_both_backends_key_large_cells_alike():
    model = random_model(600, (), 1, "fixed")
    x = random_rows(model, 9) * np.geomspace(1, 1e12, 9)[:, None]
    q = Proposal(*np.zeros((2, 9, 1)))
    keys = backends.engine(model, "native").score(x, q, Rule("B"), 0).columns["key"]
    np.testing.assert_array_equal(keys, noise.row_keys(model, x, 0))


def test_training_takes_its_noise_after_the_scaler(backend):
    plain = random_model(2, (3,), 2, "fixed")
    rows, model = (
        np.round(random_rows(plain, 50) * 64) / 64,
        replace(plain, scaler=Scaler(1.7e9, 1)),
    )
    far, near = model.gradient(rows + 1.7e9, backend=backend), plain.gradient(rows, backend=backend)
    assert far == near
