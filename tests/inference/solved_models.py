"""Models whose posterior and evidence are known without any of vaeber's code."""

from typing import NamedTuple

import numpy as np
from scipy import special, stats

from vaeber import VAE, Bernoulli, Dense, Encoder, Gaussian, Prior, ScaleHead


class Solved(NamedTuple):
    model: VAE
    x: np.ndarray
    log_p: np.ndarray
    mean: np.ndarray = None
    covariance: np.ndarray = None


def linear_gaussian(m=3, n=8, noise=0.5, prior=None, encoder=True, dtype=np.float64, seed=0):
    """x = z W + b + noise. The encoder is near the posterior, but shifted and too narrow."""
    random, d, prior = np.random.default_rng(seed), m + 4, prior or Prior()
    weight = random.normal(size=(m, d)) * np.linspace(1.5, 0.3, m)[:, None]
    bias = random.normal(size=d)
    x = prior.sample(n, m, random) @ weight + bias + noise * random.normal(size=(n, d))
    shape = (prior.components, m)
    centres, sigmas = np.broadcast_to(prior.mean, shape), np.broadcast_to(prior.sigma, shape)
    log_joint, means, covariances = [], [], []
    for share, centre, sigma in zip(prior.weights, centres, sigmas, strict=True):
        spread = weight.T * sigma**2 @ weight + noise**2 * np.eye(d)
        evidence = stats.multivariate_normal(centre @ weight + bias, spread)
        log_joint.append(np.log(share / prior.weights.sum()) + evidence.logpdf(x))
        covariances.append(np.linalg.inv(np.diag(sigma**-2.0) + weight @ weight.T / noise**2))
        means.append(((x - bias) @ weight.T / noise**2 + centre / sigma**2) @ covariances[-1])
    mean = np.einsum("kn,knm->nm", special.softmax(log_joint, axis=0), means)

    gain = weight.T / noise**2 @ covariances[0]
    logvar = np.log(0.7 * np.diag(covariances[0]))
    head = ScaleHead(Dense(np.zeros((d, m)), logvar), "logvar")
    q = Encoder([], Dense(gain, 0.5 * np.exp(logvar / 2) - bias @ gain), head)
    model = VAE(q if encoder else None, [Dense(weight, bias)], Gaussian(noise), prior)
    return Solved(model.astype(dtype), x, special.logsumexp(log_joint, 0), mean, covariances[0])


def folded(n=12, noise=0.05, centre=0.3):
    """x = |z| + noise, without an encoder: two sharp modes of unequal mass, at z = x and -x."""
    decoder = [Dense([[1.0, -1.0]], None, "relu"), Dense([[1.0], [1.0]])]
    model = VAE(None, decoder, Gaussian(noise), Prior(centre))
    x, z = np.linspace(0.8, 1.5, n)[:, None], np.linspace(-6, 6, 4001)
    log_joint = stats.norm.logpdf(z, centre) + stats.norm.logpdf(x, np.abs(z), noise)
    log_p = special.logsumexp(log_joint, axis=1) + np.log(z[1] - z[0])
    return Solved(model, x, log_p, (special.softmax(log_joint, axis=1) @ z)[:, None])


def bernoulli_network(n=12, d=30, seed=0):
    """A tanh decoder on two latents, without an encoder, integrated on a grid."""
    random = np.random.default_rng(seed)
    first, second = random.normal(size=(2, 8)), random.normal(size=(8, d))
    model = VAE(None, [Dense(first, None, "tanh"), Dense(second)], Bernoulli())
    x = random.random((n, d)) < special.expit(np.tanh(random.normal(size=(n, 2)) @ first) @ second)
    axis = np.linspace(-6, 6, 161)
    z = np.stack(np.meshgrid(axis, axis), axis=-1).reshape(-1, 2)
    logits = np.tanh(z @ first) @ second
    log_joint = x @ logits.T + special.log_expit(-logits).sum(1) + stats.norm.logpdf(z).sum(1)
    return Solved(model, x, special.logsumexp(log_joint, axis=1) + 2 * np.log(axis[1] - axis[0]))


def ridge(n=30):
    """The posterior is a thousand times longer than wide, and lies along a diagonal."""
    weight = np.array([[1, 1], [1, 1.002]])
    model = VAE(None, [Dense(weight)], Gaussian(1e-3))
    x = model.sample(n)
    return Solved(
        model, x, stats.multivariate_normal(cov=weight.T @ weight + 1e-6 * np.eye(2)).logpdf(x)
    )


def clusters():
    """A prior of ten narrow components on a circle."""
    angles = np.arange(10) * np.pi / 5
    prior = Prior(4 * np.c_[np.cos(angles), np.sin(angles)], 0.1, np.ones(10))
    return linear_gaussian(2, 20, 0.3, prior, encoder=False)


def crowded(m, noise=0.3):
    """A prior of a hundred narrow components, far apart."""
    prior = Prior(np.random.default_rng(0).normal(0, 30 / m, (100, m)), 0.1, np.ones(100))
    return linear_gaussian(m, 12, noise, prior, encoder=False)


HARD = {"ridge": ridge, "sharp": lambda: linear_gaussian(5, 30, 1e-3), "clusters": clusters}
MIXTURE = Prior([[1.0, 0.0, -1.0], [-1.0, 0.5, 1.0]], [[0.6], [1.2]], [1, 3])
