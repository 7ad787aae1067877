"""The bounds of a VAE with one hidden layer each way, as formulas for `libraries`."""

import math
import warnings
from typing import Any

import numpy as np
from scipy.stats import chi, ortho_group, qmc

from benchmarks.peers.libraries import UNIFORM_BITS, Formula, Ops, Weights
from benchmarks.peers.linear import LOG_2PI
from vaeber import VAE


def weights_of(model: VAE) -> Weights:
    return {name: array.copy() for name, array in model.parameters.items()}


def sobol_points(model: VAE, n_samples: int) -> Weights:
    """With these among its weights, a formula draws Sobol' points under a shift for each row."""
    with warnings.catch_warnings(action="ignore"):  # SciPy prefers powers of two.
        points = qmc.Sobol(model.latent_dim, scramble=False).random(n_samples)
    return {"points": (points * 2**UNIFORM_BITS).astype(np.int32)}


def frames(model: VAE, passes: int) -> Weights:
    """With these, a formula takes vaeber's cubature, but is spared making it: all rows share one
    set of frames, with a radius in the middle of each stratum, under signs of their own."""
    m, count = model.latent_dim, passes // 2
    directions = ortho_group.rvs(m, count // m, random_state=0).reshape(count, m)
    radii = chi.ppf((np.arange(count) + 0.5) / count, m + 2)[:, None]
    points = np.vstack([np.zeros(m), radii * directions, -radii * directions])
    shares = np.tile(m / radii / radii / (2 * count), (2, 1))
    shares = np.vstack([1 - shares.sum(), shares])
    return {"frames": points.astype(model.dtype), "shares": shares.astype(model.dtype)}


def encode(ops: Ops, w: Any, x: Any) -> tuple[Any, Any]:
    hidden = _layer(ops, w, "encoder.0", x, "tanh")
    return _layer(ops, w, "encoder.mean", hidden), _layer(ops, w, "encoder.scale", hidden)


def decode(ops: Ops, w: Any, z: Any) -> tuple[Any, Any]:
    """Logits and None, or a Gaussian's mean and logvar, for z of n x L x m."""
    hidden = _layer(ops, w, "decoder.0", z.reshape(-1, z.shape[-1]), "tanh")
    shape = (-1, z.shape[1], w["decoder.1.bias"].shape[0])
    if "decoder.scale.bias" not in w:
        return _layer(ops, w, "decoder.1", hidden).reshape(shape), None
    mean = _layer(ops, w, "decoder.1", hidden, "sigmoid")
    return mean.reshape(shape), _layer(ops, w, "decoder.scale", hidden).reshape(shape)


def reconstruction(ops: Ops, w: Any, x: Any, z: Any) -> Any:
    """log p(x | z), n x L."""
    output, logvar = decode(ops, w, z)
    if logvar is None:
        return ops.bernoulli(x, output)
    residual = x[:, None] - output
    total = (residual * residual * ops.xp.exp(-logvar) + logvar).sum(-1)
    return -(total + w["decoder.1.bias"].shape[0] * LOG_2PI) / 2


def elbo(n_samples: int) -> Formula:
    """Estimator B."""

    def formula(ops: Ops, w: Any, x: Any) -> tuple[Any, ...]:
        mu, logvar, _, z = draw(ops, w, x, n_samples)
        kl = (mu * mu + ops.xp.exp(logvar) - 1 - logvar).sum(-1) / 2
        values = reconstruction(ops, w, x, z)
        return (((values * w["shares"][:, 0]).sum(-1) if "shares" in w else values.mean(-1)) - kl,)

    return formula


def log_likelihood(n_samples: int) -> Formula:
    """The importance-weighted estimate."""

    def formula(ops: Ops, w: Any, x: Any) -> tuple[Any, ...]:
        _, logvar, eps, z = draw(ops, w, x, n_samples)
        return (importance(ops, reconstruction(ops, w, x, z), logvar, eps, z),)

    return formula


def importance(ops: Ops, recon: Any, logvar: Any, eps: Any, z: Any) -> Any:
    log_ratio = (ops.squares(eps) - ops.squares(z) + logvar.sum(-1)[:, None]) / 2
    return ops.logsumexp(recon + log_ratio) - math.log(int(eps.shape[1]))


def draw(ops: Ops, w: Any, x: Any, n_samples: int) -> tuple[Any, Any, Any, Any]:
    """mu, logvar, the noise and z."""
    mu, logvar = encode(ops, w, x)
    if "points" in w:
        cells = ops.xp.asarray(w["points"] ^ ops.bits(mu)[:, None], dtype=mu.dtype)
        eps = ops.ndtri((cells + 0.5) / 2**UNIFORM_BITS)
    elif "eps" in w:
        eps = w["eps"][None]
    elif "frames" in w:
        eps = w["frames"] * ops.xp.sign(ops.normal(mu, 1))
    else:
        eps = ops.normal(mu, n_samples)
    return mu, logvar, eps, mu[:, None] + ops.xp.exp(logvar / 2)[:, None] * eps


def _layer(ops: Ops, w: Any, name: str, inputs: Any, activation: str = "identity") -> Any:
    return ops.dense(inputs, w[f"{name}.weight"], w[f"{name}.bias"], activation)
