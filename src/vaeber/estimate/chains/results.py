"""What the chain estimators of log p(x) return, and its error bars. Values are nats per row."""

import math
from typing import Any

import numpy as np

from vaeber.data.result import Result
from vaeber.data.types import Floats
from vaeber.estimate.chains.explorer import Explorer
from vaeber.estimate.driver import Part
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
    _shown = (
        "log_likelihood={log_likelihood:.7g}, mc_error={mc_error:.3g}, "
        "standard_error={standard_error:.3g}, acceptance={acceptance:.2f}, n={n}"
    )


def jackknife_variance(without_each: Floats) -> Floats:
    """The variance of each row's estimate, from the estimates that leave out one chain each."""
    return np.asarray((without_each.shape[1] - 1) * without_each.var(axis=1))


@np.errstate(all="ignore")
def marginal_fields(
    explorer: Explorer, part: Part, n_chains: int, n_leapfrog: int
) -> dict[str, Any]:
    """The fields of a `MarginalResult`, from the columns "value", "variance" and "acceptance"."""
    (columns, summary), model = part, explorer.model
    variance = columns["variance"][~np.isnan(columns["value"])]
    total = variance.sum()
    degrees = (n_chains - 1) / np.square(variance / total).sum()  # Satterthwaite
    return {
        "log_likelihood": summary.mean("value"),
        "mc_error": student_t(np.nan_to_num(degrees)) * math.sqrt(total) / summary.divisor,
        "standard_error": summary.standard_error("value"),
        "bits_per_dim": -summary.mean("value") / (model.n_features * math.log(2)),
        "acceptance": summary.mean("acceptance"),
        "log_likelihood_per_point": columns["value"],
        "mc_error_per_point": student_t(n_chains - 1) * np.sqrt(columns["variance"]),
        "acceptance_per_point": columns["acceptance"],
        "binary": not summary.fractional if model.terms.discrete else None,
        **summary.counts,
        "n_chains": n_chains,
        "n_leapfrog": n_leapfrog,
        "seed": explorer.seed,
    }
