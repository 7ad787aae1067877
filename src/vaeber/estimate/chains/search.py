"""Finds where chains should start when there are few latents and the posterior has many modes.

Both likelihoods are linear in statistics of x. So one decoded pool of prior draws serves every
row, and scoring a draw for a row costs a dot product instead of a pass through the decoder.
"""

import numpy as np

from vaeber.backends.python import passes
from vaeber.backends.python.functions import softplus
from vaeber.data.types import Array
from vaeber.estimate.chains.explorer import Explorer
from vaeber.model import Bernoulli, Dense, Network

_POOL = 4096  # draws for each chain
_SLICE = 512


def likely_draws(explorer: Explorer, x: Array, n_chains: int) -> Array:
    """For each row and chain, one z from that chain's own pool, picked with weight p(x | z).

    The pick is random (the Gumbel-max trick), or every chain would start in the highest mode.
    """
    model = explorer.model
    statistics = np.ascontiguousarray(passes.scaled(model, x))
    if not model.is_bernoulli:
        wide = statistics.astype(np.float64)  # the expanded square cancels
        statistics = np.hstack([wide, wide**2])
    starts, best = explorer.prior_draws(len(x), n_chains), np.full((len(x), n_chains), -np.inf)
    for index in range(n_chains * _POOL // _SLICE):
        chain, z = index % n_chains, explorer.prior_draws(_SLICE)
        merit = _log_likelihoods(explorer, statistics, z) + explorer.random.gumbel(
            size=(len(x), _SLICE)
        )
        highest = merit.max(axis=1)
        better = highest > best[:, chain]
        best[better, chain], starts[better, chain] = highest[better], z[merit.argmax(1)[better]]
    return starts


def _log_likelihoods(explorer: Explorer, statistics: Array, z: Array) -> Array:
    """log p(x | z) up to a constant, rows x draws."""
    output, logvar = explorer.learner.decode(z, explorer.threads)
    if logvar is None:
        slopes, offset = output, -softplus(output).sum(axis=1)
    else:
        precision = np.exp(-logvar.astype(np.float64))
        slopes = np.hstack([output * precision, -precision / 2])
        offset = -(logvar + output * precision * output).sum(axis=1) / 2
    # As a one-layer network, the product runs on the backend, within its thread count.
    layer = Dense(np.nan_to_num(slopes.T), np.nan_to_num(offset, nan=np.finfo(offset.dtype).min))
    product = explorer.backend.engine(Network(None, [layer], Bernoulli()))
    return product.decode(statistics, explorer.threads)[0]
