"""The bounds of a convolutional VAE as formulas for `libraries`, from its graph.

So peers get vaeber's folded batch-norm, and images with their channels last.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from benchmarks.peers.libraries import Formula, Ops, Weights
from benchmarks.peers.linear import LOG_2PI
from benchmarks.peers.neural import importance
from vaeber import VAE
from vaeber.model.ops import Node


def weights_of(model: VAE) -> Weights:
    """A kernel is under "NAME.kernel", height x width x inputs x outputs."""
    return {
        name.replace(".weight", ".kernel") if array.ndim == 4 else name: array.copy()
        for name, array in model.parameters.items()
    }


def channels_last(model: VAE, x: Any) -> Any:
    return np.ascontiguousarray(np.moveaxis(x.reshape(-1, *model.row_shape), 1, -1)).reshape(
        len(x), -1
    )


def bound(model: VAE, n_samples: int, weighted: bool) -> Formula:
    """Estimator B or the importance-`weighted` estimate, for rows from `channels_last`."""
    ((family, _, (output,), (_, *fixed), _),) = model.terms
    d, logvar = model.n_features, float(fixed[0][0]) if fixed else 0

    def formula(ops: Ops, w: Any, x: Any) -> tuple[Any, ...]:
        mu, spread = map(_run(ops, w, model.encoder_nodes, {"x": x}).get, model.posterior)
        eps = ops.normal(mu, n_samples)
        z = mu[:, None] + ops.xp.exp(spread / 2)[:, None] * eps
        values = _run(ops, w, model.decoder_nodes, {"z": z.reshape(-1, model.latent_dim)})
        decoded = ops.flat(values[output], d).reshape(-1, n_samples, d)
        if family.discrete:
            recon = ops.bernoulli(x, decoded)
        else:
            recon = (
                -(
                    ops.squares(x[:, None] - decoded) / float(np.exp(logvar))
                    + d * (logvar + LOG_2PI)
                )
                / 2
            )
        if weighted:
            return (importance(ops, recon, spread, eps, z),)
        return (recon.mean(-1) - (mu * mu + ops.xp.exp(spread) - 1 - spread).sum(-1) / 2,)

    return formula


def _run(ops: Ops, w: Any, nodes: Sequence[Node], values: dict[str, Any]) -> dict[str, Any]:
    """A selection here only reorders the channels of x or of the output, which peers are spared."""
    for name, op, (source,), attributes, tensors in nodes:
        u = values[source]
        if op == "dense":
            u = ops.dense(
                ops.flat(u, len(tensors["weight"])), w[f"{name}.weight"], w[f"{name}.bias"]
            )
        elif op.startswith("conv"):
            sizes = [attributes[f"{key}_height"] for key in ("in", "out", "stride", "pad")]
            u = ops.convolve(u, w[f"{name}.kernel"], w[f"{name}.bias"], op != "conv", *sizes)
        elif op != "select":
            u = ops.activate(u, op, *attributes.values())
        values[name] = u
    return values
