"""Draws from a `Mixture`, and its density: the twin of csrc/neural/mixture.h."""

import math

import numpy as np

from vaeber.backends.protocol import Mixture
from vaeber.backends.python import noise, normal
from vaeber.data import Array, Floats
from vaeber.model.functions import log_sum_exp, whitened
from vaeber.model.prior import Prior


def draw(q: Mixture, prior: Prior, uniforms: Floats) -> Array:
    """z for rows x draws x (m + 2) numbers: the first picks a component, and the next stretches."""
    scores = normal.ndtri(uniforms[..., 1:])
    stretch = math.sqrt(q.degrees) / noise.radius(scores[..., :1], q.degrees)
    eps, z = scores[..., 1:], np.zeros_like(scores[..., 1:])
    below = np.cumsum(q.weights, axis=1) - q.weights
    for c in np.flatnonzero(q.weights.any(axis=0)):
        u = (uniforms[..., 0] - below[:, c, None]) / q.weights[:, c, None]
        if c < q.centres.shape[1]:
            moved = q.centres[:, c, None] + eps * stretch @ q.factors[:, c]
        else:
            mean, logvar, _ = prior.tables(eps.shape[-1], q.centres.dtype)
            picked = np.searchsorted(prior.weights.cumsum()[:-1] / prior.weights.sum(), u, "right")
            moved = mean[picked] + np.exp(logvar[picked] / 2) * eps
        z = np.where(((u >= 0) & (q.weights[:, c, None] > 0))[..., None], moved, z)
    return z.astype(q.centres.dtype)


def log_ratio(q: Mixture, z: Array, log_prior: Floats) -> Floats:
    """log q(z) - log p(z), rows x draws."""
    degrees, m, terms = q.degrees, z.shape[-1], [np.log(q.weights[:, -1:]) + np.zeros(z.shape[1])]
    log_norm = math.lgamma((degrees + m) / 2) - math.lgamma(degrees / 2)
    log_norm -= m / 2 * math.log(degrees * math.pi)
    for c in np.flatnonzero(q.weights[:, :-1].any(axis=0)):
        weight, factor = q.weights[:, c, None], q.factors[:, c].astype(np.float64)
        squares = np.square(whitened(z - q.centres[:, c, None], factor)).sum(axis=-1)
        log_volume = np.log(np.einsum("nii->ni", factor)).sum(axis=1, keepdims=True)
        term = np.log(weight) - log_volume - (degrees + m) / 2 * np.log1p(squares / degrees)
        terms.append(np.where(weight > 0, term + log_norm - log_prior, -np.inf))
    return log_sum_exp(np.stack(terms, axis=-1))
