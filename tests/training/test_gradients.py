"""Reparameterised gradients against finite differences and PyTorch's autograd."""

import math

import numpy as np
import pytest
from builders import LIKELIHOODS, random_model, random_rows

from vaeber import Prior, Scaler, backends
from vaeber.backends.protocol import Objective, Rule
from vaeber.backends.python import noise
from vaeber.model.layers import ACTIVATIONS, SCALE_KINDS

ESTIMATORS = ("A", "B", "importance")
PRIORS = {
    "standard": Prior(),
    "diagonal": Prior([0.3, -0.5, 1.0], [0.7, 1.0, 1.6]),
    "mixture": Prior([[0.5, -1, 0], [-1, 0.4, 1]], [[0.8, 1, 1.3], [1.2, 0.6, 1]], [1, 3]),
}


def assert_matches_differences(model, gradient, value):
    """Along one random direction in each weight matrix and bias."""
    random, h = np.random.default_rng(2), 1e-6
    for name, array in model.parameters.items():
        way = random.normal(size=array.shape)
        up, down = (value(model.with_parameters({name: array + s * way})) for s in (h, -h))
        slope = (gradient[name] * way).sum()
        assert slope == pytest.approx((up - down) / (2 * h), rel=1e-6, abs=2e-7), name


def check_bound(model, estimator, backend):
    """The gradient is that of the number which the evaluation path gives."""
    x = random_rows(model, 5)

    def value(model):
        if estimator == "importance":
            return float(model.log_likelihood(x, 3, seed=4, backend=backend, proposal="encoder"))
        return float(model.elbo(x, 3, seed=4, estimator=estimator, backend=backend))

    result = model.gradient(x, 3, seed=4, estimator=estimator, backend=backend)
    assert result.value == pytest.approx(value(model), rel=1e-11)
    assert_matches_differences(model, result.gradient, value)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_every_activation(activation, backend):
    model = random_model(7, (5, 4), 3, "head", activation=activation, output=activation)
    check_bound(model, "B", backend)


@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize("likelihood", LIKELIHOODS)
def test_every_likelihood_and_estimator(likelihood, estimator, backend):
    scaler = Scaler(np.arange(7), 2.0 ** np.arange(7))
    check_bound(random_model(likelihood=likelihood, scaler=scaler), estimator, backend)


@pytest.mark.parametrize("clip", [(-np.inf, np.inf), (-0.2, 0.3)])
@pytest.mark.parametrize("kind", SCALE_KINDS)
def test_every_scale_kind(kind, clip, backend):
    check_bound(random_model(likelihood="head", kind=kind, clip=clip), "A", backend)


@pytest.mark.parametrize(
    ("prior", "estimator"),
    [("diagonal", name) for name in ESTIMATORS] + [("mixture", "A"), ("mixture", "importance")],
)
def test_every_prior(prior, estimator, backend):
    check_bound(random_model(hidden=(), prior=PRIORS[prior]), estimator, backend)


@pytest.mark.parametrize("likelihood", ["bernoulli", "head"])
@pytest.mark.parametrize("kind", ["decoder", "encoder"])
def test_objectives_at_a_given_z(kind, likelihood, backend):
    model = random_model(likelihood=likelihood)
    x, z = random_rows(model, 5), np.random.default_rng(3).normal(size=(5, 3))
    weights = np.linspace(-1, 2, 5)

    def value(model):
        if kind == "decoder":
            learner = backends.select("python").learner(model)
            return weights @ learner.latent_gradient(x, z[:, None], 1)[0][:, 0]
        mu, logvar = model.encode(x, backend="python")
        terms = (z - mu) ** 2 / np.exp(logvar) + logvar + math.log(2 * math.pi)
        return -weights @ terms.sum(axis=1) / 2

    learner = backends.select(backend).learner(model)
    values, gradient = learner.gradient(x, Objective(kind, z=z, weights=weights), 1)
    assert weights @ values == pytest.approx(value(model), rel=1e-11)
    assert_matches_differences(model, model.unflatten(gradient), value)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-10), (np.float32, 2e-4)])
@pytest.mark.parametrize("likelihood", ["bernoulli", "head"])
@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_against_autograd(estimator, likelihood, dtype, tolerance, backend):
    torch = pytest.importorskip("torch")
    dist = torch.distributions
    model, beta, count = random_model(37, (29,), 5, likelihood, dtype=dtype), 0.6, 4
    x = random_rows(model, 70)
    eps = noise.normals(
        noise.row_keys(model, x, 9), Rule(estimator, noise="random"), np.arange(count), 5
    )
    leaves = {
        name: torch.tensor(array, dtype=torch.float64, requires_grad=True)
        for name, array in model.parameters.items()
    }

    def layer(name, inputs):
        return inputs @ leaves[f"{name}.weight"] + leaves[f"{name}.bias"]

    rows = torch.tensor(x)[:, None]
    h = layer("encoder.0", rows).tanh()
    q = dist.Normal(layer("encoder.mean", h), (layer("encoder.scale", h) / 2).exp())
    prior = dist.Normal(*torch.tensor([0.0, 1.0], dtype=torch.float64))
    z = q.loc + q.scale * torch.tensor(eps)
    h = layer("decoder.0", z).tanh()
    p = dist.Bernoulli(logits=layer("decoder.1", h))
    if likelihood == "head":
        p = dist.Normal(layer("decoder.1", h), (layer("decoder.scale", h) / 2).exp())
    ratio = dist.kl_divergence(q, prior) if estimator == "B" else q.log_prob(z) - prior.log_prob(z)
    log_w = p.log_prob(rows).sum(-1) - beta * ratio.sum(-1)
    bound = (log_w.logsumexp(1) - math.log(count) if estimator == "importance" else log_w).mean()
    bound.backward()

    result = model.gradient(x, count, 9, estimator, backend=backend, noise="random", kl_weight=beta)
    assert result.value == pytest.approx(bound.item(), rel=tolerance)
    for name, leaf in leaves.items():
        expected = leaf.grad.numpy()
        assert np.abs(result.gradient[name] - expected).max() < tolerance * np.abs(expected).max()
