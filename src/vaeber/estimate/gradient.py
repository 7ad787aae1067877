"""The reparameterised gradient of the bound, for users with their own optimiser."""

from collections.abc import Callable
from itertools import chain, repeat
from typing import Any

import numpy as np

from vaeber.backends.protocol import Learner, Objective, Scores
from vaeber.data import Array, Floats
from vaeber.data.bad_rows import Flag
from vaeber.data.result import Result
from vaeber.estimate.driver import Task, run
from vaeber.estimate.summary import Summary
from vaeber.model.graph import Graph

_TAPE_CELLS = 2**21  # activations kept at once for the backward pass


class GradientResult(Result):
    """The mean objective over rows, and the direction in which it rises."""

    value: float
    gradient: dict[str, Array]
    """Named and shaped like `VAE.parameters`."""
    estimator: str
    n: int
    _shown = "value={value:.7g}, estimator={estimator!r}, n={n}"


def sum_over_rows(
    model: Graph,
    x: Any,
    block_rows: int,
    work: Callable[[Array], tuple[Floats, dict[str, Any]]],
    covariates: Any = None,
) -> Summary:
    """Adds up what `work` gives beside each row's bound. Any bad row is an error."""

    def screened(block: Array) -> Scores:
        values, sums = work(block)
        flags = model.screen(block) | ~np.isfinite(values) * Flag.FAILED
        return Scores({"value": values}, flags, sums)

    def failure(row: int) -> Exception:
        return OverflowError(f"the bound overflowed at row {row}, so it has no gradient")

    task = Task(screened, model, block_rows, None, ["value"], kept=(), failure=failure)
    return run(task, x, covariates=covariates).summary


def gradient_result(model: Graph, summary: Summary, estimator: str) -> GradientResult:
    named = model.unflatten(summary.mean("gradient").astype(model.dtype, copy=False))
    value = summary.mean("value")
    return GradientResult(value=value, gradient=named, estimator=estimator, n=summary.n)


def mean_gradient(
    model: Graph, learner: Learner, x: Any, objective: Objective, threads: int, covariates: Any
) -> GradientResult:
    dtypes = chain([model.dtype], repeat(np.dtype(np.float64)))  # only a sum of blocks needs width

    def work(block: Array) -> tuple[Floats, dict[str, Any]]:
        values, gradient = learner.gradient(block, objective, threads)
        return values, {"gradient": gradient.astype(next(dtypes), copy=False)}

    widths = sum(array.size for name, array in model.parameters.items() if name.endswith("bias"))
    size = max(1, _TAPE_CELLS // (widths * objective.rule.n_samples))
    return gradient_result(
        model, sum_over_rows(model, x, size, work, covariates), objective.rule.estimator
    )
