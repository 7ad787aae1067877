"""What `VAE.elbo` and `VAE.log_likelihood` return. Values are nats per row; higher is better."""

import math
from typing import Any

import numpy as np

from vaeber.backends.protocol import Rule
from vaeber.data import Array, Floats, checks
from vaeber.data.result import Mean
from vaeber.estimate.driver import Part
from vaeber.estimate.summary import Summary
from vaeber.model.graph import Graph

ACTIVE_VARIANCE = 0.01
"""A latent is active when its posterior mean varies more than this (Burda et al. 2016)."""


class Estimate(Mean):
    """The fields that both estimates have."""

    elbo: float
    recon: float
    kl: float
    """In closed form under estimator B; otherwise sampled, and then it can be negative."""
    elbo_per_point: Floats
    recon_per_point: Floats
    kl_per_point: Floats
    kl_per_latent: Floats | None
    """In closed form under every estimator; None under a mixture prior."""
    mu_variance: Floats
    active_units: int
    binary: bool | None
    """Whether Bernoulli data held only 0 and 1. If not, the values are no log-probabilities."""
    n_samples: int
    replicates: int
    estimator: str
    noise: str
    seed: int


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
        "binary": summary.binary(model),
        **summary.counts,
        **rule._asdict(),
    }


def result_fields(model: Graph, rule: Rule, part: Part) -> dict[str, Any]:
    """Every field of a result."""
    columns, summary = part
    summary.warn_of_overflow()
    if "elbo" not in columns:
        columns["elbo"] = columns["recon"] - columns["kl"]
    return summary_fields(model, rule, summary) | {f"{k}_per_point": v for k, v in columns.items()}
