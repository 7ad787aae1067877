"""Values known by hand. Each is a fault that users of some VAE library have met."""

import math

import numpy as np
import pytest
from builders import random_model, random_rows
from pytest import approx  # noqa: PT013

from vaeber import VAE, Bernoulli, Dense, Encoder, Gaussian, Prior, ScaleHead, Scaler


@pytest.fixture(params=[np.float32, np.float64])
def fixed(request):
    """Builds a model whose heads and decoder give constants."""

    def layer(inputs, values):
        return Dense(np.zeros((inputs, len(values)), request.param), values)

    def build(outputs, mu=(0,), head=(0,), kind="logvar", scale=None, **fields):
        d = len(outputs)
        encoder = Encoder([], layer(d, mu), ScaleHead(layer(d, head), kind))
        likelihood = Bernoulli() if scale is None else Gaussian(scale)
        return VAE(encoder, [layer(len(mu), outputs)], likelihood, **fields)

    return build


@pytest.mark.parametrize("n", [1, 5])
def test_sums_over_features_and_means_over_rows(fixed, backend, n):
    r = fixed([0] * 4, mu=(1, 1), head=(0, 0)).elbo(np.zeros((n, 4)), backend=backend)
    assert (r.recon, r.kl, r.elbo) == approx((-2.7726, 1, -3.7726), abs=1e-4)
    assert r.total(100) == approx(-377.26, abs=0.01)
    assert (r.binary, r.estimator) == (True, "B")


@pytest.mark.parametrize(
    ("kind", "kl"), [("logvar", 0.3591), ("log_sigma", 2.1945), ("softplus", 0.0898)]
)
def test_three_meanings_of_a_scale_head(fixed, backend, kind, kl):
    assert fixed([0], head=(1,), kind=kind).elbo([[0]], backend=backend).kl == approx(kl, abs=1e-4)


@pytest.mark.parametrize("logit", [17, 200])
def test_confident_logits_are_not_clamped(fixed, backend, logit):
    assert fixed([logit]).elbo([[0]], backend=backend).recon == approx(-logit)
    assert fixed([-logit]).elbo([[1]], backend=backend).recon == approx(-logit)


def test_a_tiny_kl_is_positive_and_right(fixed, backend):
    kl = fixed([0], head=(-1e-4,)).elbo([[0]], backend=backend).kl
    assert kl == approx(2.4999e-9, rel=2e-5, abs=0)


@pytest.mark.parametrize("nan_policy", ["raise", "omit"])
def test_unscaled_pixels_are_refused(fixed, backend, nan_policy):
    chunks = iter(np.array([[[0, 1]], [[1, 255]]], np.uint8))
    with pytest.raises(ValueError, match=r"255 at row 1, column 1.*x / 255"):
        fixed([0, 0]).elbo(chunks, backend=backend, nan_policy=nan_policy)


def test_grey_pixels_are_recorded(fixed, backend):
    r = fixed([0]).elbo([[0.5]], backend=backend)
    assert r.recon == approx(-0.6931, abs=1e-4)
    assert r.binary is False


@pytest.mark.parametrize(("scale", "recon"), [(1, -1.8379), (0.01, 7.3725)])
def test_a_gaussian_keeps_its_constant_and_its_scalers_jacobian(fixed, backend, scale, recon):
    for model in fixed([3, 3], scale=scale), fixed([0, 0], scale=1, scaler=Scaler(3, scale)):
        assert model.elbo([[3, 3]], backend=backend).recon == approx(recon, abs=1e-4)


def test_log_weights_far_below_zero(backend):
    def model(weight, bias):
        return VAE(None, [Dense([[weight]], [bias])], Bernoulli())

    # With q the prior, x = 0 and a large logit, a draw's log-weight is minus its logit.
    options = {"mu": [[0]], "logvar": [[0]], "proposal": "encoder", "backend": backend}
    probe = model(1.0, 1000.0).log_likelihood([[0]], 2, **options)
    first = -probe.curve[0] - 1000
    second = 2 * (-probe.elbo - 1000) - first
    slope = 2 / (second - first)
    r = model(slope, 1000 - slope * first).log_likelihood([[0]], 2, **options)
    assert (r.log_likelihood, r.ess) == approx((-1000.5662, 1.2658), abs=1e-4)
    assert r.bits_per_dim == approx(1000.5662 / math.log(2))


@pytest.mark.parametrize("count", [1, 150, 250])
def test_exactly_the_draws_asked_for(fixed, backend, count):
    r = fixed([0]).log_likelihood([[1]], count, backend=backend, proposal="encoder")
    assert r.ess == approx(count, rel=1e-5)  # equal weights count the draws
    assert r.n_samples == r.curve_draws[-1] == count


def test_uneven_chunks_weigh_rows_equally(fixed, backend):
    model = fixed([0], scale=1 / math.sqrt(2 * math.pi))  # a row scores -pi x^2
    x = np.sqrt(np.array([[1], [1], [10]]) / math.pi)
    r = model.elbo(iter([x[:2], x[2:]]), backend=backend)
    assert [*r.elbo_per_point, r.elbo, r.standard_error] == approx([-1, -1, -10, -4, 3], abs=1e-5)


def test_a_mixture_prior_needs_estimator_a(fixed, backend):
    model = fixed([0], prior=Prior([[0], [0]], 1, [1, 3]))
    r = model.elbo([[0]], backend=backend)
    assert (r.estimator, r.kl_per_latent) == ("A", None)
    assert r.kl == approx(0, abs=1e-6)
    with pytest.raises(ValueError, match="closed form"):
        model.elbo([[0]], estimator="B")


def test_a_sampled_kl_may_be_negative(fixed, backend):
    r = fixed([0], mu=(0.1,), scale=1).elbo(np.arange(20), 1, estimator="A", backend=backend)
    assert r.kl_per_point.min() < 0 < r.kl_per_point.max()


def test_active_units(backend):
    mu = np.array([[1, 0.05, 7], [-1, -0.05, 7]])
    model = random_model()
    r = model.elbo(random_rows(model, 2), mu=mu, logvar=0 * mu, backend=backend)
    assert r.active_units == 1
    assert r.kl_per_latent == approx([0.5, 0.00125, 24.5])


def test_samples_have_the_models_moments(backend):
    model = VAE(None, [Dense([[1.0, 2.0]], [0, 1])], Gaussian([1, 0.5]), Prior(1, 2), Scaler(5, 3))
    x = model.sample(40_000, backend=backend)
    assert x.mean(axis=0) == approx([8, 14], abs=0.2)
    np.testing.assert_allclose(np.cov(x.T), 9 * np.array([[5, 8], [8, 16.25]]), 0.03)
