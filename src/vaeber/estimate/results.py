"""What `VAE.elbo` and `VAE.log_likelihood` return. Values are nats per row; higher is better."""

import math
from typing import Any

import numpy as np

from vaeber.backends.protocol import Rule
from vaeber.data import checks
from vaeber.data.result import Result
from vaeber.data.types import Array, Floats
from vaeber.estimate.driver import Part
from vaeber.estimate.summary import Summary
from vaeber.model.graph import Graph

ACTIVE_VARIANCE = 0.01
"""A latent is active when its posterior mean varies more than this (Burda et al. 2016)."""


class Estimate(Result):
    """The fields that both estimates have."""

    elbo: float
    recon: float
    kl: float
    """In closed form under estimator B; otherwise sampled, and then it can be negative."""
    mc_error: float
    """Half the width of a 95% interval for the draws' noise; NaN with a single replicate."""
    standard_error: float
    """Of the mean over rows, as a sample from a larger population."""
    elbo_per_point: Floats
    recon_per_point: Floats
    kl_per_point: Floats
    kl_per_latent: Floats | None
    """In closed form under every estimator; None under a mixture prior."""
    mu_variance: Floats
    active_units: int
    binary: bool | None
    """Whether Bernoulli data held only 0 and 1. If not, the values are no log-probabilities."""
    n: int
    n_missing: int
    n_samples: int
    replicates: int
    estimator: str
    noise: str
    seed: int

    def __repr__(self) -> str:
        few = " (one replicate: too few draws for an error bar)" if self.replicates < 2 else ""
        errors = f"mc_error={self.mc_error:.3g}{few}, standard_error={self.standard_error:.3g}"
        return f"{type(self).__name__}({self._shown.format(errors=errors, **self)})"


class ElboResult(Estimate):
    """An unbiased estimate of the evidence lower bound."""

    _shown = (
        "elbo={elbo:.7g}, {errors}, recon={recon:.7g}, kl={kl:.7g}, estimator={estimator!r}, "
        "n={n}, n_samples={n_samples}"
    )

    def total(self, n_rows: int) -> float:
        """The bound of a data set of `n_rows` from which these rows are a minibatch (Eq. 8)."""
        return checks.count(n_rows, "n_rows") * self.elbo


class LogLikelihoodResult(Estimate):
    """An importance-weighted estimate of log p(x). It is biased low, less so with more draws."""

    log_likelihood: float
    log_likelihood_per_point: Floats
    bits_per_dim: float
    ess: float
    ess_per_point: Floats
    """The effective sample size, from 1 to `n_samples`."""
    curve: Floats
    """The mean estimate after each number of draws in `curve_draws`."""
    curve_draws: Array
    _shown = (
        "log_likelihood={log_likelihood:.7g} (biased low), {errors}, ess={ess:.3g}, n={n}, "
        "n_samples={n_samples}"
    )


@np.errstate(all="ignore")
def summary_fields(model: Graph, rule: Rule, summary: Summary) -> dict[str, Any]:
    """Every field of a result but the per-row ones, with the headline value first."""
    value, recon, kl = summary.mean(rule.metric), summary.mean("recon"), summary.mean("kl")
    mu, mu_squared, latent_kl = summary.mean("latent")
    if summary.overflowed and summary.divisor > 0:
        latent_kl[np.isnan(latent_kl)] = np.inf
    mu_variance = np.maximum(mu_squared - mu**2, 0)
    fields = {rule.metric: value}
    if rule.estimator == "importance":
        fields |= {
            "bits_per_dim": -value / (model.n_features * math.log(2)),
            "ess": summary.mean("ess"),
            "curve": summary.mean("curve"),
            "curve_draws": np.array(rule.curve_draws),
            "elbo": recon - kl,
        }
    return fields | {
        "recon": recon,
        "kl": kl,
        "mc_error": summary.monte_carlo_error(rule),
        "standard_error": summary.standard_error(rule.metric),
        "kl_per_latent": latent_kl if model.prior.components == 1 else None,
        "mu_variance": mu_variance,
        "active_units": int(np.count_nonzero(mu_variance > ACTIVE_VARIANCE)),
        "binary": not summary.fractional if model.terms.discrete else None,
        **summary.counts,
        **rule._asdict(),
    }


def result_fields(model: Graph, rule: Rule, part: Part) -> dict[str, Any]:
    """Every field of a result."""
    columns, summary = part
    summary.warn_of_overflow()
    if "elbo" not in columns:
        columns["elbo"] = columns["recon"] - columns["kl"]
    per_point = {f"{key}_per_point": column for key, column in columns.items()}
    return summary_fields(model, rule, summary) | per_point
