"""Pyro's and pythae's own estimators of log p(x), on a Bernoulli model's weights."""

from functools import partial
from typing import Any

from benchmarks.peers.libraries import TorchOps, tensors_of
from benchmarks.peers.neural import decode, encode, weights_of
from benchmarks.suite.inputs import Array
from benchmarks.suite.workload import Variants
from vaeber import VAE


def run_pyro(model: VAE, x: Array, n_samples: int) -> Variants:
    """`RenyiELBO` at alpha = 0, with vectorised particles and without validation."""
    import pyro
    import torch
    from pyro.distributions import Bernoulli, Normal

    ops, w = TorchOps(), tensors_of(weights_of(model))
    pyro.enable_validation(False)

    def generative(row: Any) -> None:
        z = pyro.sample("z", Normal(torch.zeros(model.latent_dim), 1).to_event(1))
        logits, _ = decode(ops, w, z[:, None])
        pyro.sample("x", Bernoulli(logits=logits[:, 0]).to_event(1), obs=row[0])

    def guide(row: Any) -> None:
        mu, logvar = encode(ops, w, row)
        pyro.sample("z", Normal(mu[0], (logvar[0] / 2).exp()).to_event(1))

    estimator = pyro.infer.RenyiELBO(0, n_samples, max_plate_nesting=0, vectorize_particles=True)
    return {"": partial(_each_row, lambda row: -estimator.loss(generative, guide, row), x)}


def run_pythae(model: VAE, x: Array, n_samples: int) -> Variants:
    """`VAE.get_nll`, which despite its name gives the log-likelihood."""
    from pythae import models
    from pythae.models.base.base_utils import ModelOutput
    from pythae.models.nn import BaseDecoder, BaseEncoder

    ops, w = TorchOps(), tensors_of(weights_of(model))

    class Encoder(BaseEncoder):
        def forward(self, rows: Any) -> Any:
            mu, logvar = encode(ops, w, rows)
            return ModelOutput(embedding=mu, log_covariance=logvar)

    class Decoder(BaseDecoder):
        def forward(self, z: Any) -> Any:
            return ModelOutput(reconstruction=decode(ops, w, z[:, None])[0].sigmoid())

    config = models.VAEConfig(
        input_dim=(model.n_features,), latent_dim=model.latent_dim, reconstruction_loss="bce"
    )
    estimate = partial(models.VAE(config, Encoder(), Decoder()).get_nll, n_samples=n_samples)
    return {"batches of 500": partial(_each_row, partial(estimate, batch_size=500), x)}


def _each_row(estimate: Any, x: Array) -> tuple[list[float]]:
    import torch

    with torch.no_grad():
        return ([estimate(row) for row in torch.from_numpy(x).split(1)],)
