"""The bound of `Vaeber` at s = 1, as formulas for `libraries`.

Each gives mu, logvar, KL, sampled and analytic reconstruction, and the ELBO of every row.
"""

import math
from typing import Any

import numpy as np

from benchmarks.peers.libraries import NumpyOps, Ops, Weights
from vaeber import normal_stream
from vaeber.backends.python.normal import sobol_normals

LOG_2PI = math.log(2 * math.pi)


def decoder_and_draws(d: int, m: int, n_samples: int) -> Weights:
    """W and eps as `Vaeber` makes them by default."""
    eps = sobol_normals(3 * d * m + np.arange(n_samples), m)
    return {"W": _default_matrix(2 * d * m, m, d), "eps": eps}


def default_model(d: int, m: int, n_samples: int) -> Weights:
    """All that does not depend on the rows. Peers get it free; `Vaeber` makes it in every call."""
    heads = np.hstack([_default_matrix(0, d, m), _default_matrix(d * m, d, m, 0.1)])
    weights = decoder_and_draws(d, m, n_samples)
    return weights | moments(NumpyOps(0), weights) | {"heads": heads}


def _default_matrix(skip: int, rows: int, columns: int, factor: float = 1.0) -> Any:
    return normal_stream(rows * columns, skip).reshape(rows, columns) * (factor / rows**0.5)


def moments(ops: Ops, w: Any) -> Weights:
    """The draws' mean e, the product of their covariance with W W^T, and the norms of W's rows."""
    e = w["eps"].mean(0)
    centred = w["eps"] - e
    mix = (w["W"] @ w["W"].T) * (centred.T @ centred) / len(centred)
    return {"e": e, "mix": mix, "norms": ops.squares(w["W"])}


def collapsed(ops: Ops, w: Any, x: Any) -> tuple[Any, ...]:
    """With a given posterior and decoder in `w`, the moments are part of the work."""
    if "mu" in w:
        w, x, mu, logvar = w | moments(ops, w), x - w["b"], w["mu"], w["logvar"]
    else:
        mu, logvar = _encode(w, x)
    sigma = ops.xp.exp(logvar / 2)
    sampled = ops.squares(x - (mu + sigma * w["e"]) @ w["W"]) + (sigma @ w["mix"] * sigma).sum(-1)
    return _outputs(ops, w, x, mu, logvar, sigma, sampled)


def literal(ops: Ops, w: Any, x: Any) -> tuple[Any, ...]:
    mu, logvar = _encode(w, x)
    sigma = ops.xp.exp(logvar / 2)
    z = (mu[:, None] + sigma[:, None] * w["eps"]).reshape(-1, mu.shape[1])
    residual = x[:, None] - (z @ w["W"]).reshape(len(x), -1, x.shape[1])
    return _outputs(ops, w, x, mu, logvar, sigma, ops.squares(residual).mean(-1))


def _encode(w: Any, x: Any) -> tuple[Any, Any]:
    heads, m = x @ w["heads"], len(w["W"])
    return heads[:, :m], heads[:, m:]


def _outputs(
    ops: Ops, w: Any, x: Any, mu: Any, logvar: Any, sigma: Any, sampled: Any
) -> tuple[Any, ...]:
    variance, constant = sigma * sigma, x.shape[1] * LOG_2PI
    kl = (mu * mu + variance - 1 - logvar).sum(-1) / 2
    recon = -(constant + sampled) / 2
    analytic = -(constant + ops.squares(x - mu @ w["W"]) + variance @ w["norms"]) / 2
    return mu, logvar, kl, recon, analytic, recon - kl
