"""How far rounding to a model's dtype can move a row's score."""

from collections.abc import Callable

import numpy as np

from vaeber.backends.protocol import Engine
from vaeber.model import Network

_PROBES = 16


@np.errstate(all="ignore")
def rounding_error(network: Network, engine: Callable[[], Engine]) -> float:
    """In nats, for the worst of a few rows that the model finds typical.

    A cell that lies k standard deviations from zero is rounded by about k eps / 2 of them, and its
    log-density moves by as many nats. The errors of different cells are independent.
    """
    prior = network.prior
    squares = np.max(np.square(prior.mean / prior.sigma)) * network.latent_dim
    if not network.is_bernoulli:
        z = prior.sample(_PROBES, network.latent_dim, np.random.default_rng(0))
        mean, logvar = engine().decode(z.astype(network.dtype), 1)
        cells = np.square(mean, dtype=np.float64) / np.exp(np.asarray(logvar, np.float64))
        squares += np.nansum(cells, axis=1).max()
    return float(np.sqrt(squares) * np.finfo(network.dtype).eps / 2)
