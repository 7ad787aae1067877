"""Where the fits of a row's posterior start, and the mixture that is made of them."""

import math
from typing import NamedTuple

import numpy as np

from vaeber.backends.protocol import Engine, Fits, Mixture, Proposal
from vaeber.data import Array, Floats
from vaeber.model.graph import Graph

_ENCODER_SHARE = 1 / 16  # of the draws, for what the fits have missed
_NEGLIGIBLE = 12  # nats below a row's best fit
_PRIOR_WIDTH = 0.3  # of a start from the prior, in the prior's widths
_NARROWEST = 1e-3  # of any start, likewise: differences over less would be lost to rounding


class Starts(NamedTuple):
    """Diagonal normals, rows x starts x latents."""

    centres: Floats
    widths: Floats


def start_counts(model: Graph, effort: int = 1) -> tuple[int, int]:
    """The starts from the prior that every row gets, and the further ones of each kind for a poor
    row. A round costs 2 m passes, so few latents, where posteriors split most, get the most."""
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


def prior_starts(model: Graph, n: int, q: Proposal | None, offsets: Floats) -> Starts:
    """In the prior's components in turn: if there are too many, in those likeliest at q's mean."""
    prior, (count, m) = model.prior, offsets.shape
    (means, _, log_norms), widths = prior.tables(m, np.float64), prior_widths(model)
    ranks = np.broadcast_to(-prior.weights, (n, prior.components))
    if q is not None and 0 < count < prior.components:
        each = zip(means, widths, strict=True)
        ranks = (
            np.stack([np.square((q.mu - c) / s).sum(axis=1) for c, s in each], 1) / 2 - log_norms
        )
    picked = np.argsort(ranks, kind="stable")[:, np.arange(count) % prior.components]
    return Starts(means[picked] + widths[picked] * offsets, _PRIOR_WIDTH * widths[picked])


def mirrored(count: int, m: int, random: np.random.Generator) -> Floats:
    """Standard normal offsets in opposite pairs. All rows share them: no estimate's error does."""
    half = random.standard_normal((count - count // 2, m))
    return np.stack([half, -half], axis=1).reshape(-1, m)[:count]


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
    return np.asarray(
        weights / np.maximum(1, weights.cumsum(axis=1)[:, -1:])
    )  # in order, to the bit


def mixture(fits: Fits, q: Proposal) -> Mixture:
    """The fits, a little widened, and q, which has all the draws of a row that no fit serves."""
    weights, widening = shares(fits.bounds), 1 + 0.35 / math.sqrt(q.mu.shape[1])
    weights[~np.isfinite(np.square(q.mu).sum(axis=1))] = 0  # so that q's overflow is the row's
    own = np.where(weights.any(axis=1, keepdims=True), _ENCODER_SHARE, 1)
    sigma = np.exp(np.maximum(q.logvar[:, None], -40) / 2)
    return Mixture(
        np.hstack([weights * (1 - own), own]),
        np.hstack([fits.centres, q.mu[:, None]]),
        np.hstack([fits.factors * widening, _diagonal(sigma)]),
    )


def _diagonal(widths: Array) -> Array:
    factors = np.zeros((*widths.shape, widths.shape[-1]), widths.dtype)
    np.einsum("...ii->...i", factors)[:] = widths
    return factors
