"""float32 models whose rows lie too far from zero for float32."""

import numpy as np
import pytest
from builders import random_model
from scipy.stats import norm

import vaeber
from vaeber import VAE, Dense, Encoder, Gaussian, Prior, ScaleHead, Scaler
from vaeber.batch import score_files

D = 8


def layer(weight, bias, activation="identity"):
    return Dense(np.float32(weight), bias, activation)


def far_model(offset, sigma, route="bias", **fields):
    """q is the prior, and each mean is offset + sigma z."""
    flat = layer(np.zeros((D, 1)), [0])
    decoder = [layer(np.full((1, D), sigma), np.full(D, offset))]
    if route == "weight":  # a hidden unit that is always 1 carries the offset
        decoder = [layer([[1, 0]], [0, 1]), layer([[sigma] * D, [offset] * D], None)]
    head = ScaleHead(layer(np.zeros((1, D)), np.full(D, np.log(sigma))), "log_sigma")
    likelihood = Gaussian(head if route == "head" else sigma)
    return VAE(Encoder([], flat, ScaleHead(flat, "logvar")), decoder, likelihood, **fields)


def rows_and_bounds(offset, sigma):
    x = offset + sigma * np.random.default_rng(0).normal(size=(20, D))
    return x, norm.logpdf(x, offset, sigma).sum(axis=1) - D / 2


@pytest.mark.parametrize("scaler", [None, Scaler()])
@pytest.mark.parametrize("route", ["bias", "weight", "head"])
@pytest.mark.parametrize(("offset", "sigma"), [(1e8, 0.5), (1e6, 1), (1, 1e-8)])
def test_the_bound_is_right(offset, sigma, route, scaler, backend):
    x, expected = rows_and_bounds(offset, sigma)
    model = far_model(offset, sigma, route, scaler=scaler)
    result = model.elbo(x, 4096, backend=backend, check=True)
    np.testing.assert_allclose(result.elbo_per_point, expected, atol=0.02, rtol=0)
    assert result.mc_error > 0


def test_every_route_gives_what_float64_does(tmp_path):
    x, _ = rows_and_bounds(1e8, 0.5)
    np.save(tmp_path / "x.npy", x)
    short = {"n_steps": 5, "n_chains": 2}

    def results(model):
        yield from (model.log_likelihood(x, 9), model.gradient(x).value, model.sample(2).tolist())
        yield from (model.reconstruct(x).tolist(), model.decode([[0.3]]).tolist())
        yield from (
            vaeber.compare(model, model, x).a,
            score_files(model, tmp_path / "x.npy", top=1),
        )
        yield vaeber.annealed_log_likelihood(model, x, **short)
        yield vaeber.inference_gap(model, x, **short)

    narrow = far_model(1e8, 0.5)
    assert list(results(narrow)) == list(results(narrow.astype(np.float64)))


def test_a_prior_far_from_zero():
    def model(centre):
        mean, logvar = (layer(np.zeros((D, 1)), [bias]) for bias in (centre, 0))
        decoder = [layer(np.ones((1, D)), np.full(D, -centre))]
        encoder = Encoder([], mean, ScaleHead(logvar, "logvar"))
        return VAE(encoder, decoder, vaeber.Bernoulli(), Prior(centre))

    x = np.eye(D)
    assert model(1e8).elbo(x).elbo == pytest.approx(model(0).elbo(x).elbo, abs=1e-4)


def test_ordinary_models_stay_in_float32():
    for model in (random_model(500, likelihood="head", dtype=np.float32), far_model(1000, 1)):
        assert model.encode(np.zeros(model.n_features))[0].dtype == np.float32


def test_fit_refuses_rows_that_float32_cannot_resolve():
    x, _ = rows_and_bounds(1e8, 1)
    with pytest.raises(ValueError, match="dtype='float64'"):
        vaeber.fit(x, scaler=None, epochs=1)
    for options in ({}, {"scaler": None, "dtype": "float64"}):
        assert -30 < vaeber.fit(x, epochs=1, **options).model.elbo(x).elbo < -8


def test_a_checkpoint_of_such_rows_still_resumes(tmp_path, monkeypatch):
    x, _ = rows_and_bounds(1e7, 1)
    options = {"scaler": None, "checkpoint": tmp_path / "run", "resume": True}
    with monkeypatch.context() as patch:
        patch.setattr("vaeber.training.api._MOST_ROUNDING", np.inf)
        vaeber.fit(x, epochs=1, **options)
    assert vaeber.fit(x, epochs=2, **options).epoch == 2
