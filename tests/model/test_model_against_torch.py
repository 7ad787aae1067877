import numpy as np
import pytest
from builders import LIKELIHOODS, random_model, random_rows

from vaeber import Prior, Scaler
from vaeber.backends.protocol import Rule
from vaeber.backends.python import noise
from vaeber.model.layers import ACTIVATIONS, SCALE_KINDS

torch = pytest.importorskip("torch")
reference = pytest.importorskip("torch_reference")

PRIORS = [Prior(), Prior([1, -1], [0.5, 2]), Prior([[1, 0], [-1, 1], [0, -2]], 0.8, [1, 2, 3])]


@pytest.mark.parametrize("likelihood", LIKELIHOODS)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_same_draws_give_the_same_values(backend, activation, likelihood):
    turn = ACTIVATIONS.index(activation)
    model = random_model(
        hidden=(5, 4),
        m=2,
        likelihood=likelihood,
        activation=activation,
        output="identity" if likelihood == "bernoulli" else activation,
        kind=SCALE_KINDS[turn % 3],
        clip=(-0.7, 0.5),
        prior=PRIORS[turn // 3 % 3],
        scaler=Scaler(np.arange(7), 4) if turn % 2 else None,
    )
    x = random_rows(model, 4)
    eps = noise.normals(noise.row_keys(model, x, 3), Rule("A", 10, 3, "sobol", 2), np.arange(10), 2)
    log_w = reference.log_weights(model, x, eps.swapaxes(0, 1))
    options = {"n_samples": 10, "seed": 3, "noise": "sobol", "replicates": 2, "backend": backend}
    bound, weighted = (
        model.elbo(x, estimator="A", **options),
        model.log_likelihood(x, proposal="encoder", **options),
    )
    np.testing.assert_allclose(bound.elbo_per_point, log_w.mean(0), 1e-9)
    np.testing.assert_allclose(
        weighted.log_likelihood_per_point, log_w.logsumexp(0) - np.log(10), 1e-9
    )
    np.testing.assert_allclose(weighted.ess_per_point, 1 / log_w.softmax(0).square().sum(0), 1e-8)
    curve = [(log_w[:k].logsumexp(0) - np.log(k)).mean() for k in (1, 2, 4, 8, 10)]
    np.testing.assert_allclose(weighted.curve, curve, 1e-9)


@pytest.mark.parametrize("noise", ["cubature", "sobol", "random"])
@pytest.mark.parametrize("prior", PRIORS)
def test_both_estimators_converge_to_the_quadrature(backend, prior, noise):
    model = random_model(m=2, prior=prior)
    x = random_rows(model, 3)
    expected = reference.quadrature_elbo(model, x)
    for estimator in ("A", None):
        result = model.elbo(x, 2**14, estimator=estimator, noise=noise, backend=backend)
        np.testing.assert_allclose(
            result.elbo_per_point,
            expected,
            atol={"cubature": 0.003, "sobol": 0.01, "random": 0.15}[noise],
        )


def test_the_closed_form_kl(backend):
    model = random_model(m=2, prior=PRIORS[1])
    x = random_rows(model, 9)
    prior = torch.distributions.Normal(
        *map(reference.tensor, (model.prior.mean, model.prior.sigma))
    )
    kl = torch.distributions.kl_divergence(reference.posterior(model, x), prior)
    result = model.elbo(x, 1, backend=backend)
    np.testing.assert_allclose(result.kl_per_point, kl.sum(1), 1e-11)
    np.testing.assert_allclose(result.kl_per_latent, kl.mean(0), 1e-11)
