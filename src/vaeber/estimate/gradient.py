"""The reparameterised gradient of the bound, for users with their own optimiser."""

from typing import Any

import numpy as np

from vaeber.backends.protocol import Learner, Objective
from vaeber.data.arrays import require_finite
from vaeber.data.result import Result
from vaeber.data.types import Array
from vaeber.estimate.scoring import model_tables, require_probabilities
from vaeber.model import Network

MAX_GRADIENT_DRAWS = 2**13  # all draws of a row are kept for its backward pass
_TAPE_CELLS = 2**21  # activations kept at once for the backward pass


class GradientResult(Result):
    """The mean objective over rows, and the direction in which it rises."""

    value: float
    gradient: dict[str, Array]
    """Named and shaped like `VAE.parameters`."""
    estimator: str
    n: int

    def __repr__(self) -> str:
        return f"GradientResult(value={self.value:.7g}, estimator={self.estimator!r}, n={self.n})"


def mean_gradient(
    network: Network, learner: Learner, x: Any, objective: Objective, threads: int
) -> GradientResult:
    widths = sum(layer.outputs for layer in network.layers.values())
    size = max(1, _TAPE_CELLS // (widths * objective.draws.n_samples))
    value, gradient, n = 0.0, np.zeros(network.n_parameters), 0
    for _, table in model_tables(network, x):
        for _, block in table.blocks(size):
            require_finite(block, "x", n)
            if network.is_bernoulli:
                require_probabilities(network, block, n)
            values, part = learner.gradient(block, objective, None, None, threads)
            if not np.isfinite(values).all():
                row = n + np.isfinite(values).argmin()
                raise OverflowError(f"the bound overflowed at row {row}, so it has no gradient")
            value += float(values.sum())
            gradient += part
            n += len(block)
    named = network.unflatten((gradient / n).astype(network.dtype))
    return GradientResult(value=value / n, gradient=named, estimator=objective.draws.estimator, n=n)
