"""A model's densities written again with PyTorch's own functions, in float64."""

import numpy as np
import torch
from torch import distributions
from torch.nn import functional

from vaeber import ScaleHead


def tensor(array):
    return torch.tensor(np.array(array, np.float64))


def apply(layers, h):
    for layer in layers:
        h = h[..., : layer.inputs] @ tensor(layer.weight) + tensor(layer.bias)
        if layer.activation in ("leaky_relu", "elu"):
            h = getattr(functional, layer.activation)(h, layer.alpha)
        elif layer.activation == "gelu_tanh":
            h = functional.gelu(h, approximate="tanh")
        elif layer.activation != "identity":
            h = getattr(functional, layer.activation)(h)
    return h


def sigma(head, h):
    raw = apply([head.layer], h).clamp(*head.clip)
    return {
        "logvar": (raw / 2).exp(),
        "log_sigma": raw.exp(),
        "softplus": functional.softplus(raw),
    }[head.kind]


def scaled(model, x):
    return (
        (tensor(x) - tensor(model.scaler.shift)) / tensor(model.scaler.scale)
        if model.scaler
        else tensor(x)
    )


def posterior(model, x):
    h = apply(model.encoder.hidden, scaled(model, x))
    return distributions.Normal(apply([model.encoder.mean], h), sigma(model.encoder.scale, h))


def log_prior(model, z):
    prior, shape = model.prior, (model.prior.components, model.latent_dim)
    parts = distributions.Normal(
        tensor(prior.mean).expand(shape), tensor(prior.sigma).expand(shape)
    )
    choice = distributions.Categorical(tensor(prior.weights))
    return distributions.MixtureSameFamily(choice, distributions.Independent(parts, 1)).log_prob(z)


def log_likelihood(model, x, z):
    h = apply(model.decoder[:-1], z)
    mean = apply(model.decoder[-1:], h)
    if model.terms.binary:
        return (
            distributions.Bernoulli(logits=mean, validate_args=False)
            .log_prob(scaled(model, x))
            .sum(-1)
        )
    scale = model.likelihood.scale
    scale = sigma(scale, h) if isinstance(scale, ScaleHead) else tensor(scale)
    if model.scaler:
        shift, stretch = tensor(model.scaler.shift), tensor(model.scaler.scale)
        mean, scale = mean * stretch + shift, scale * stretch
    return distributions.Normal(mean, scale).log_prob(tensor(x)).sum(-1)


def log_weights(model, x, eps):
    """log p(x, z) - log q(z | x) for eps of shape draws x rows x m."""
    q = posterior(model, x)
    z = q.loc + q.scale * tensor(eps)
    return log_likelihood(model, x, z) + log_prior(model, z) - q.log_prob(z).sum(-1)


def quadrature_elbo(model, x, nodes=80):
    """Each row's ELBO by Gauss-Hermite quadrature, for two latents."""
    points, weights = np.polynomial.hermite_e.hermegauss(nodes)
    eps = np.stack(np.meshgrid(points, points), -1).reshape(-1, 1, 2)
    return np.outer(weights, weights).ravel() @ log_weights(model, x, eps).numpy() / (2 * np.pi)
