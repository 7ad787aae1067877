"""Each learning method on models whose optimum is known."""

import numpy as np
import pytest
from builders import random_model, random_rows
from training_data import METHODS, bits, digits, factor_rows, ppca

import vaeber
from vaeber import Prior, Scaler, backends
from vaeber.backends.keys import step_seed
from vaeber.training import draw_model
from vaeber.training.full_vb import FullVb
from vaeber.training.recipe import Recipe
from vaeber.training.rows import as_rows

LINEAR = {"latent_dim": 2, "hidden": (), "scaler": None, "optimizer": "adagrad"}


def log_likelihood(model, x):
    """Of a linear model with a fixed scale, in closed form."""
    (layer,) = model.decoder
    covariance = layer.weight.T @ layer.weight + model.likelihood.scale**2 * np.eye(x.shape[1])
    offsets = x - layer.bias
    squares = (offsets * np.linalg.solve(covariance, offsets.T).T).sum(axis=1).mean()
    return -(squares + np.linalg.slogdet(2 * np.pi * covariance)[1]) / 2


@pytest.mark.parametrize(
    ("method", "epochs", "slack"),
    [
        ("aevb", 1500, 0.003),
        ("wake-sleep", 500, 0.03),
        ("mcem", 100, 0.02),
        ("full-vb", 1500, 0.03),
    ],
)
def test_a_linear_model_reaches_probabilistic_pca(method, epochs, slack):
    x = factor_rows(600)
    best, sigma = ppca(x, 2)
    options = {"scale": sigma, "learning_rate": 0.1, "batch_size": 300, "report_every": 50}
    run = vaeber.fit(x, epochs=epochs, method=method, **LINEAR, **options)
    assert best - slack < log_likelihood(run.model, x) < best + 1e-6
    if method == "aevb":
        assert run.model.elbo(x).elbo == pytest.approx(best, abs=0.02)
    if method == "mcem":
        assert run.history[-1].acceptance == pytest.approx(0.9, abs=0.02)


@pytest.mark.parametrize("method", ["aevb", "wake-sleep"])
@pytest.mark.parametrize("binarize", [False, True])
def test_the_history_holds_the_bound(method, binarize, backend):
    model = random_model(scaler=Scaler(0, 255))
    grey = np.random.default_rng(0).integers(0, 256, (4000, 7), np.uint8)
    seen = 255 * (np.random.default_rng(1).random(grey.shape) < grey / 255) if binarize else grey
    options = {"learning_rate": 1e-12, "batch_size": 1000, "binarize": binarize}
    run = vaeber.fit(
        grey, epochs=1, method=method, model=model, validation=grey, backend=backend, **options
    )
    expected = model.elbo(seen, 8, backend=backend).elbo
    assert run.history[0].train_bound == pytest.approx(expected, abs=0.1)
    assert run.history[0].validation_bound == pytest.approx(expected, abs=0.1)


@pytest.mark.parametrize("method", METHODS)
def test_grey_pixels_are_learned_through_fresh_binarisation(method):
    x = digits()
    options = {"scaler": Scaler(0, 16), "binarize": True, "learning_rate": 0.02}
    model = vaeber.fit(x, 3, 32, epochs=12, method=method, **options).model
    test = np.random.default_rng(0).random((60, 64)) < x[:60] / 16
    share = np.clip(x.mean(axis=0) / 16, 1e-3, 1)
    independent = np.log(np.where(test, share, 1 - share)).sum(axis=1).mean()
    assert float(vaeber.annealed_log_likelihood(model, 16 * test, 40, 4)) > independent + 1


@pytest.mark.native
@pytest.mark.parametrize("method", METHODS)
def test_one_seed_gives_the_same_bits_on_any_threads(method):
    x = digits()[:450]
    first, second, third, other = (
        bits(vaeber.fit(x, 9, 300, epochs=1, seed=seed, n_threads=threads, method=method))
        for seed, threads in ((7, 1), (7, 2), (7, 3), (8, 1))
    )
    assert first == second == third != other


@pytest.mark.parametrize("method", METHODS)
def test_a_mixture_prior_trains(method, backend):
    prior = Prior([[-1, 0], [1, 0]], 0.7, [1, 2])
    options = {"prior": prior, "validation": 0.1, "learning_rate": 0.02, "report_every": 5}
    run = vaeber.fit(factor_rows(200), 2, 8, epochs=10, method=method, backend=backend, **options)
    assert run.model.prior == prior
    assert run.history[1].validation_bound > run.history[0].validation_bound


def test_monte_carlo_em_has_no_encoder_and_says_so():
    x = factor_rows(50)
    run = vaeber.fit(x, epochs=1, method="mcem")
    assert np.isnan(run.history[0].train_bound)
    for needs_one in (run.model.elbo, run.model.encode, lambda x: vaeber.fit(x, model=run.model)):
        with pytest.raises(ValueError, match="no encoder"):
            needs_one(x)


def test_full_vb_gradient_matches_finite_differences(backend):
    model = random_model(4, (3,), 2, "head")
    x, n = random_rows(model, 20), 20
    recipe = Recipe("full-vb", None, 3, 1, 5, *[None] * 5, 1, 1, 0, False, None, None)
    recipe = recipe.completed(model, n, validated=False)
    method = FullVb(model, as_rows(x, "x"), recipe, backends.select(backend), 1)
    random, split, end = np.random.default_rng(0), model.n_encoder_parameters, model.n_parameters
    method.vector[end:] = random.uniform(-3, -1, end - split)
    zeta = method._random(6).standard_normal(end - split)

    def objective(vector):
        mu, sigma = vector[split:end], np.exp(vector[end:])
        drawn = model.with_parameters(model.unflatten(np.r_[vector[:split], mu + sigma * zeta]))
        kl = (-np.log(sigma) + (sigma**2 + mu**2) / 2 - 0.5).sum()
        return drawn.elbo(x[:5], 1, step_seed(3, 6), backend=backend).elbo - kl / n

    value, gradient = method.differentiate(x[:5], 6)
    assert value == pytest.approx(objective(method.vector), rel=1e-12)
    steps = 1e-6 * np.eye(len(gradient))
    slopes = [(objective(method.vector + h) - objective(method.vector - h)) / 2e-6 for h in steps]
    np.testing.assert_allclose(gradient, slopes, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("n", [25, 400])
def test_full_vb_posterior_narrows_as_the_data_grow(n):
    """Given z, the mean-field variance of a linear decoder's bias is 1 / (1 + n / s^2)."""
    options = {"scale": 0.6, "learning_rate": 0.3, "batch_size": n, "report_every": 500}
    run = vaeber.fit(factor_rows(n), epochs=1500, method="full-vb", **LINEAR, **options)
    sigma = np.exp(run.model.weight_logvar[-6:] / 2)
    np.testing.assert_allclose(sigma, (1 + n / 0.36) ** -0.5, rtol=0.25)


def test_full_vb_posterior_survives_a_file_and_can_be_drawn_from(tmp_path):
    x = digits()[:100]
    model = vaeber.fit(x, 4, 32, epochs=3, method="full-vb", learning_rate=0.02).model
    model.save(tmp_path / "model.safetensors")
    loaded = vaeber.load(tmp_path / "model.safetensors")
    assert np.array_equal(loaded.weight_logvar, model.weight_logvar)

    drawn, split = draw_model(loaded, seed=1), model.n_encoder_parameters
    offsets = drawn.flatten() - model.flatten()
    assert not offsets[:split].any()
    assert (offsets[split:] / np.exp(model.weight_logvar / 2)).std() == pytest.approx(1, abs=0.05)
    assert not np.array_equal(draw_model(loaded, seed=2).flatten(), drawn.flatten())
    with pytest.raises(ValueError, match="no posterior over weights"):
        draw_model(drawn)

    again = vaeber.fit(x, epochs=1, model=loaded, method="full-vb", learning_rate=1e-12).model
    np.testing.assert_allclose(again.weight_logvar, model.weight_logvar)
    assert vaeber.fit(x, epochs=1, model=loaded).model.weight_logvar is None
