"""The bound of `Vaeber` at s = 1, as formulas for `libraries`.

Each gives mu, logvar, KL, sampled and analytic reconstruction, and the ELBO of every row.
"""

import math
from typing import Any

import numpy as np

from benchmarks.peers.libraries import Ops, Weights
from vaeber import normal_stream
from vaeber.backends.python.normal import sobol_normals

LOG_2PI = math.log(2 * math.pi)


def decoder_and_draws(d: int, m: int, n_samples: int) -> Weights:
    """W and eps as `Vaeber` makes them by default."""
    eps = sobol_normals(3 * d * m + np.arange(n_samples), m)
    return {"W": _default_matrix(2 * d * m, m, d), "eps": eps}


def default_model(d: int, m: int, n_samples: int) -> Weights:
    """All that does not depend on the rows. Peers get it ready-made, since `Vaeber` keeps it."""
    heads = np.hstack([_default_matrix(0, d, m), _default_matrix(d * m, d, m, 0.1)])
    weights = with_moments(decoder_and_draws(d, m, n_samples))
    return weights | {"heads": heads, "factors": np.hstack([heads, weights["W"].T])}


def _default_matrix(skip: int, rows: int, columns: int, factor: float = 1.0) -> Any:
    return normal_stream(rows * columns, skip).reshape(rows, columns) * (factor / rows**0.5)


def with_moments(w: Weights) -> Weights:
    """The draws' mean e, G = W W^T, its product with their covariance, and its diagonal."""
    e, gram = w["eps"].mean(0), w["W"] @ w["W"].T
    mix = gram * ((w["eps"] - e).T @ (w["eps"] - e)) / len(w["eps"])
    return w | {"e": e, "gram": gram, "mix": mix, "norms": gram.diagonal().copy()}


def expanded(ops: Ops, w: Any, x: Any) -> tuple[Any, ...]:
    """vaeber's one product, without its guard against cancellation."""
    m = len(w["W"])
    if "mu" in w:
        x, mu, logvar = x - w["b"], w["mu"], w["logvar"]
        along = x @ w["W"].T
    else:
        heads = x @ w["factors"]
        mu, logvar, along = heads[:, :m], heads[:, m : 2 * m], heads[:, 2 * m :]
    sigma, size = ops.xp.exp(logvar / 2), ops.squares(x)
    at_mean, at_draws = (
        size + (z * (z @ w["gram"] - 2 * along)).sum(-1) for z in (mu, mu + sigma * w["e"])
    )
    sampled = at_draws + (sigma @ w["mix"] * sigma).sum(-1)
    return _outputs(w, mu, logvar, sigma, at_mean, sampled)


def collapsed(ops: Ops, w: Any, x: Any) -> tuple[Any, ...]:
    if "mu" in w:
        x, mu, logvar = x - w["b"], w["mu"], w["logvar"]
    else:
        mu, logvar = _encode(w, x)
    sigma = ops.xp.exp(logvar / 2)
    sampled = ops.squares(x - (mu + sigma * w["e"]) @ w["W"]) + (sigma @ w["mix"] * sigma).sum(-1)
    return _outputs(w, mu, logvar, sigma, ops.squares(x - mu @ w["W"]), sampled)


def _encode(w: Any, x: Any) -> tuple[Any, Any]:
    heads, m = x @ w["heads"], len(w["W"])
    return heads[:, :m], heads[:, m:]


def _outputs(
    w: Any, mu: Any, logvar: Any, sigma: Any, at_mean: Any, sampled: Any
) -> tuple[Any, ...]:
    variance, constant = sigma * sigma, w["W"].shape[1] * LOG_2PI
    kl = (mu * mu + variance - 1 - logvar).sum(-1) / 2
    recon = -(constant + sampled) / 2
    analytic = -(constant + at_mean + variance @ w["norms"]) / 2
    return mu, logvar, kl, recon, analytic, recon - kl
