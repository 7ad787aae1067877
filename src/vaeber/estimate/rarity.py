"""How rare rows are among the held-out rows of a model, one by one and all together."""

import math
from functools import partial
from typing import Any

import numpy as np

from vaeber.backends.protocol import Precision, Scores
from vaeber.data import Array, BackendName, Floats, NanPolicy
from vaeber.estimate.bound import bound_task
from vaeber.estimate.driver import Task, Work, run
from vaeber.estimate.request import Request, elbo_request
from vaeber.estimate.summary import Summary
from vaeber.model.graph import Graph
from vaeber.model.quantiles import LEVELS, Quantiles

RARE, _LEVELS = LEVELS[0], np.array(LEVELS)
_LEAST_EXCESS = np.array([0.05, 0.15])  # of the share at each level: less would not matter
_STANDARD_ERRORS = 4
_FEWEST_ROWS = 20


def require_held_out(model: Graph) -> Quantiles:
    if model.held_out is None:
        raise ValueError(
            "this model has no held-out rows to compare with: fit it with `validation=0.1` or "
            "without `epochs`, or use model.calibrated(rows) on rows that it has not seen"
        )
    return model.held_out


def completed_task(
    model: Graph,
    seed: int,
    nan_policy: NanPolicy,
    backend: BackendName,
    threads: int | None,
    precision: Precision = "auto",
) -> Task:
    """For the scores that p-values go by: the default ELBO, with draws in the gaps."""
    request = elbo_request(model, seed=seed, replicates=1, precision=precision)
    task = bound_task(model, [request], nan_policy, backend, threads, completes=True)
    return task._replace(kept=["completed"])


def completed_scores(
    model: Graph,
    x: Any,
    seed: int = 0,
    backend: BackendName = "auto",
    threads: int | None = None,
    covariates: Any = None,
    nan_policy: NanPolicy = "marginalize",
) -> Floats:
    model.require_encoder()
    task = completed_task(model, seed, nan_policy, backend, threads)
    return run(task, x, covariates=covariates).columns["completed"]


def rated(task: Task, request: Request, backend: BackendName, threads: int | None) -> Task:
    """A task that `completes`, with "p_value" too. Fewer passes than held-out rows got are noisier,
    and would make rows look rarer, so those then get the default's."""
    model, policy = task.model, task.nan_policy or "raise"
    assert model is not None
    usual, rule, again = elbo_request(model).rule, request.rule, None
    if rule.noise != usual.noise or rule.n_samples < usual.n_samples:
        again = completed_task(model, rule.seed, policy, backend, threads, request.precision).work
    return task._replace(work=partial(_rate, task.work, again, require_held_out(model)))


def _rate(work: Work, again: Work | None, held_out: Quantiles, x: Array) -> Scores:
    columns, _, sums = scores = work(x)
    columns["completed"] = (again(x).columns if again else columns)["completed"]
    columns["p_value"] = held_out.p_values(columns["completed"])
    sums["rare"] = np.array([np.count_nonzero(columns["p_value"] <= level) for level in _LEVELS])
    return scores


def drift_fields(model: Graph, summary: Summary) -> dict[str, Any]:
    """Rows have drifted if clearly more of them are rare, or below the median, than chance gives.
    That chance is in these rows and in the held-out ones."""
    if model.held_out is None or not (n := summary.scored):
        return {}
    shares = summary.sums["rare"] / n
    errors = np.sqrt(_LEVELS * (1 - _LEVELS)) * math.sqrt(1 / n + 1 / model.held_out.n)
    excessive = shares - _LEVELS > np.maximum(_STANDARD_ERRORS * errors, _LEAST_EXCESS)
    drifted = n >= _FEWEST_ROWS and bool(excessive.any())
    return {"rare_share": float(shares[0]), "low_share": float(shares[1]), "drifted": drifted}
