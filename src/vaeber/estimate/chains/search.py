"""Finds where chains should start when there are few latents and the posterior has many modes.

One decoded pool of prior draws serves all rows of equal context, so a draw costs them one pass.
"""

from typing import Any

import numpy as np

from vaeber.data import Array
from vaeber.estimate.chains.explorer import Explorer
from vaeber.model import plain
from vaeber.model.families import Bernoulli
from vaeber.model.graph import Graph
from vaeber.model.layers import Dense

_POOL = 4096  # draws for each chain
_SLICE = 512


def likely_draws(explorer: Explorer, x: Array, n_chains: int) -> Array:
    """For each row and chain, one z from that chain's own pool, picked with weight p(x | z).

    The pick is random (the Gumbel-max trick), or every chain would start in the highest mode.
    """
    scaled = explorer.model.scaled(x)
    scaled = np.where(np.isnan(scaled), 0, scaled)  # for a cell that its column cannot hold
    contexts, which = np.unique(explorer.model.context(scaled), axis=0, return_inverse=True)
    starts = np.empty((len(x), n_chains, explorer.model.latent_dim), scaled.dtype)
    for index, context in enumerate(contexts):
        rows = which.ravel() == index
        starts[rows] = _picks(explorer, scaled[rows], context, n_chains)
    return starts


def _picks(explorer: Explorer, x: Array, context: Array, n_chains: int) -> Array:
    starts, best = explorer.prior_draws(len(x), n_chains), np.full((len(x), n_chains), -np.inf)
    for index in range(n_chains * _POOL // _SLICE):
        chain, z = index % n_chains, explorer.prior_draws(_SLICE)
        inputs = np.hstack([z, np.tile(context, (_SLICE, 1))])
        merit = explorer.random.gumbel(size=(len(x), _SLICE)) + _merits(explorer, x, inputs)
        highest = merit.max(axis=1)
        better = highest > best[:, chain]
        best[better, chain], starts[better, chain] = highest[better], z[merit.argmax(1)[better]]
    return starts


def _merits(explorer: Explorer, x: Array, z: Array) -> Any:
    """log p(x | z) up to a constant, rows x draws."""

    def product(rows: Array, slopes: Array, offset: Array) -> Array:
        """As a one-layer network, it runs on the backend and within its thread count."""
        lowest = np.finfo(offset.dtype).min
        layer = Dense(np.nan_to_num(slopes.T), np.nan_to_num(offset, nan=lowest))
        engine = explorer.backend.engine(Graph(plain.write(None, [layer], Bernoulli())))
        return engine.decode(np.ascontiguousarray(rows), explorer.threads)[0]

    terms = explorer.model.terms.each(explorer.learner.decode(z, explorer.threads))
    return sum(term.family.pairwise(x[:, term.columns], own, product) for term, own in terms)
