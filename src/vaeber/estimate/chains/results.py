"""What the chain estimators of log p(x) return, and its error bars. Values are nats per row."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from vaeber.backends.protocol import Flag
from vaeber.data.nonfinite import warn_overflow
from vaeber.data.result import Result
from vaeber.data.types import Array, Floats
from vaeber.estimate.chains.job import Columns, Job, Rows
from vaeber.estimate.summary import student_t


class MarginalResult(Result):
    """An estimate of log p(x) from independent chains."""

    log_likelihood: float
    mc_error: float
    """Half the width of a 95% interval for the chains' noise. It does not cover bias."""
    standard_error: float
    """Of the mean over rows, as a sample from a larger population."""
    bits_per_dim: float
    acceptance: float
    log_likelihood_per_point: Floats
    mc_error_per_point: Floats
    acceptance_per_point: Floats
    binary: bool | None
    """Whether Bernoulli data held only 0 and 1. If not, the values are no log-probabilities."""
    n: int
    n_missing: int
    n_chains: int
    n_leapfrog: int
    seed: int

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}(log_likelihood={self.log_likelihood:.7g}, "
            f"mc_error={self.mc_error:.3g}, standard_error={self.standard_error:.3g}, "
            f"acceptance={self.acceptance:.2f}, n={self.n})"
        )


def until_failure(method: Callable[[Array], Columns], key: str) -> Callable[[Array], Columns]:
    """`method`, which runs no more chains after a block whose column `key` marks a failed row."""
    nothing: Columns = {}

    def guarded(block: Array) -> Columns:
        if nothing:
            return dict(nothing)
        columns = method(block)
        if columns[key].any():
            nothing.update({name: column[:0] for name, column in columns.items()})
        return columns

    return guarded


def jackknife_variance(without_each: Floats) -> Floats:
    """The variance of each row's estimate, from the estimates that leave out one chain each."""
    return np.asarray((without_each.shape[1] - 1) * without_each.var(axis=1))


@np.errstate(all="ignore")
def marginal_fields(job: Job, rows: Rows, n_chains: int, n_leapfrog: int) -> dict[str, Any]:
    """The fields of a `MarginalResult`, from the columns "value", "variance" and "acceptance"."""
    value, variance = rows.per_point(rows.scored["value"]), rows.scored["variance"]
    overflowed = value == -np.inf
    if overflowed.any():
        warn_overflow(int(overflowed.argmax()), int(overflowed.sum()))
    total = variance.sum()
    degrees = (n_chains - 1) / np.square(variance / total).sum()  # Satterthwaite
    mc_error = student_t(np.nan_to_num(degrees)) * np.sqrt(total) / len(variance)
    not_binary = (rows.flags & Flag.NOT_BINARY.value).any()
    return {
        "log_likelihood": rows.mean("value"),
        "mc_error": rows.overall(mc_error),
        "standard_error": rows.standard_error("value"),
        "bits_per_dim": -rows.mean("value") / (job.model.n_features * math.log(2)),
        "acceptance": rows.mean("acceptance"),
        "log_likelihood_per_point": value,
        "mc_error_per_point": rows.per_point(student_t(n_chains - 1) * np.sqrt(variance)),
        "acceptance_per_point": rows.per_point(rows.scored["acceptance"]),
        "binary": not not_binary if job.model.is_bernoulli else None,
        **rows.counts,
        "n_chains": n_chains,
        "n_leapfrog": n_leapfrog,
        "seed": job.seed,
    }
