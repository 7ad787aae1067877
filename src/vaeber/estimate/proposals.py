"""Where the fits of a row's posterior start, and the mixture that is made of them."""

import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from vaeber.backends.protocol import Engine, Fits, Mixture, NearlyNormal, Proposal, Rule
from vaeber.data import Array, Floats, Random
from vaeber.model.graph import Graph

_ENCODER_SHARE, _PRIOR_SHARE = 1 / 16, 1 / 4  # of the draws, for what the fits have missed
_NEGLIGIBLE = 12  # nats below a row's best fit
_PRIOR_WIDTH = 0.3  # of a start from the prior, in the prior's widths
_NARROWEST = 1e-3  # of any start, likewise: differences over less would be lost to rounding


class Starts(NamedTuple):
    """Diagonal normals, rows x starts x latents."""

    centres: Floats
    widths: Floats


def start_counts(model: Graph, effort: int = 1) -> tuple[int, int]:
    """The starts from the prior that every row gets, and the further ones of each kind for a poor
    row. A round costs a frame, so few latents, where posteriors split most, get the most."""
    frame, clusters = 2 * model.latent_dim + 1, model.prior.components
    first = min(32, 2 * (20 * effort // frame))
    if clusters > 1:
        first = max(first, min(clusters, 64, max(4, 128 * effort // frame)))
    return first, min(6, 100 // frame)


def prior_widths(model: Graph) -> Floats:
    """Components x latents."""
    return np.broadcast_to(model.prior.sigma, (model.prior.components, model.latent_dim))


def encoder_starts(model: Graph, q: Proposal, offsets: Floats) -> Starts:
    """At q's mean, moved by each of the offsets in q's widths."""
    widths = prior_widths(model)
    sigma = np.exp(q.logvar[:, None] / 2).clip(_NARROWEST * widths.min(0), widths.max(0))
    centres = q.mu[:, None] + sigma * offsets
    return Starts(centres, np.broadcast_to(sigma, centres.shape))


def prior_starts(model: Graph, ranked: Array, offsets: Floats) -> Starts:
    """In each row's `ranked` components of the prior, in turn."""
    means, widths = model.prior.tables(model.latent_dim, np.float64)[0], prior_widths(model)
    picked = ranked[:, np.arange(len(offsets)) % ranked.shape[1]]
    return Starts(means[picked] + widths[picked] * offsets, _PRIOR_WIDTH * widths[picked])


def ranked_components(engine: Engine, model: Graph, x: Array, threads: int) -> Array:
    """The prior's components for each row, by their weight times the likelihood at their mean."""
    prior, m = model.prior, model.latent_dim
    if prior.components == 1:
        return np.zeros((len(x), 1), int)
    merits, narrow = [], np.full((len(x), m), -60, model.dtype)
    for mean in prior.tables(m, model.dtype)[0]:
        at_mean = Proposal(np.tile(mean, (len(x), 1)), narrow)
        merits.append(engine.score(x, at_mean, Rule("B"), threads).columns["recon"])
    return np.argsort(-np.stack(merits, axis=1) - np.log(prior.weights), kind="stable")


def spread_offsets(count: int, m: int, random: Random) -> Floats:
    """Opposite pairs from a Latin hypercube of normals, wider where few latents leave room to reach
    the tails. All rows share them, so they must leave no part of the prior far from a start."""
    half = count - count // 2
    strata = random.permuted(np.tile(np.arange(half), (m, 1)), axis=1).T
    tails = (strata + random.uniform(0.25, 0.75, (half, m))) / (2 * half)
    sizes = np.reshape(list(map(NormalDist(0, 1 + 1 / m).inv_cdf, tails.ravel())), (half, m))
    offsets = np.where(random.random((half, m)) < 0.5, sizes, -sizes)
    return np.stack([offsets, -offsets], axis=1).reshape(-1, m)[:count]


def fit(
    engine: Engine, model: Graph, x: Array, starts: list[Starts], seed: int, threads: int
) -> Fits:
    centres, widths = (
        np.concatenate(part, 1, dtype=model.dtype) for part in zip(*starts, strict=True)
    )
    return engine.fit(x, centres, _diagonal(widths), seed, threads)


def shares(bounds: Floats) -> Floats:
    """Of a row's draws, for each fit; all 0 if none is usable. They go as the root of a fit's mass,
    which a bound knows only roughly."""
    gaps = bounds - bounds.max(axis=1, keepdims=True)
    weights = np.where(gaps > -_NEGLIGIBLE, np.exp(gaps / 2), 0)
    total = weights.cumsum(axis=1)[:, -1:]  # in order, so that unusable fits change no bit
    return np.asarray(weights / np.maximum(1, total))


def mixture(model: Graph, fits: Fits, q: Proposal) -> Mixture:
    """The fits, a little widened, and q, which has all the draws of a row that no fit serves. A
    mixture prior has a share too, since it can have more modes than there are fits."""
    weights, widening = shares(fits.bounds), 1 + 0.35 / math.sqrt(q.mu.shape[1])
    weights[~np.isfinite(np.square(q.mu).sum(axis=1))] = 0  # so that q's overflow is the row's
    served = weights.any(axis=1, keepdims=True)
    own = np.where(served, _ENCODER_SHARE, 1)
    prior = served * (model.prior.components > 1) * _PRIOR_SHARE
    return Mixture(
        np.hstack([weights * (1 - own - prior), own, prior]), *_beside(fits, q, widening)
    )


def posterior(fits: Fits, q: Proposal) -> NearlyNormal:
    """The fits as they are, each by its mass, or q for a row that has none."""
    weights = np.square(shares(fits.bounds))
    weights = np.hstack([weights, ~weights.any(axis=1, keepdims=True), np.zeros((len(weights), 1))])
    return NearlyNormal(weights / weights.cumsum(axis=1)[:, -1:], *_beside(fits, q))


def moments(normals: Mixture) -> Proposal:
    """The mean and the variances of the heaviest."""
    heaviest = np.arange(len(normals.weights)), normals.weights.argmax(axis=1)
    return Proposal(normals.centres[heaviest], np.log(np.square(normals.factors[heaviest]).sum(1)))


def best(fits: Fits) -> Fits:
    """One for each row."""
    picked = np.arange(len(fits.bounds))[:, None], fits.bounds.argmax(axis=1, keepdims=True)
    return Fits(*(part[picked] for part in fits))


def _beside(fits: Fits, q: Proposal, widening: float = 1) -> tuple[Array, Array]:
    """The centres and factors of the fits, and then q's."""
    own = _diagonal(np.exp(np.maximum(q.logvar[:, None], -40) / 2))
    return np.hstack([fits.centres, q.mu[:, None]]), np.hstack([fits.factors * widening, own])


def _diagonal(widths: Array) -> Array:
    factors = np.zeros((*widths.shape, widths.shape[-1]), widths.dtype)
    np.einsum("...ii->...i", factors)[:] = widths
    return factors
