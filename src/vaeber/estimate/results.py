"""What `VAE.elbo` and `VAE.log_likelihood` return. Values are nats per row; higher is better."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from vaeber.backends.protocol import Draws, curve_draws
from vaeber.data import checks
from vaeber.data.result import Result
from vaeber.data.types import Array, Floats, NanPolicy
from vaeber.estimate.summary import Summary, monte_carlo_error
from vaeber.model import Network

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

    def _errors(self) -> str:
        few = " (one replicate: too few draws for an error bar)" if self.replicates < 2 else ""
        return f"mc_error={self.mc_error:.3g}{few}, standard_error={self.standard_error:.3g}"


class ElboResult(Estimate):
    """An unbiased estimate of the evidence lower bound."""

    def total(self, n_rows: int) -> float:
        """The bound of a data set of `n_rows` from which these rows are a minibatch (Eq. 8)."""
        return checks.count(n_rows, "n_rows") * self.elbo

    def __repr__(self) -> str:
        return (
            f"ElboResult(elbo={self.elbo:.7g}, {self._errors()}, recon={self.recon:.7g}, "
            f"kl={self.kl:.7g}, estimator={self.estimator!r}, n={self.n}, "
            f"n_samples={self.n_samples})"
        )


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

    def __repr__(self) -> str:
        return (
            f"LogLikelihoodResult(log_likelihood={self.log_likelihood:.7g} (biased low), "
            f"{self._errors()}, ess={self.ess:.3g}, n={self.n}, n_samples={self.n_samples})"
        )


@np.errstate(all="ignore")
def summary_fields(
    network: Network, draws: Draws, summary: Summary, nan_policy: NanPolicy
) -> dict[str, Any]:
    """Every field of a result but the per-row ones, with the headline value first."""
    scored = summary.value.count
    rows = scored if scored and (nan_policy == "omit" or not summary.unscored) else math.nan
    value, recon, kl = summary.value.total / rows, summary.recon / rows, summary.kl / rows
    mu, mu_squared, latent_kl = summary.latent / rows
    if summary.overflowed and rows == scored:
        latent_kl[np.isnan(latent_kl)] = np.inf
    mu_variance = np.maximum(mu_squared - mu**2, 0)
    fields: dict[str, Any] = {"elbo": value}
    if draws.estimator == "importance":
        fields = {
            "log_likelihood": value,
            "bits_per_dim": -value / (network.n_features * math.log(2)),
            "ess": summary.ess / rows,
            "curve": summary.curve / rows,
            "curve_draws": np.array(curve_draws(draws.n_samples)),
            "elbo": recon - kl,
        }
    return fields | {
        "recon": recon,
        "kl": kl,
        "mc_error": monte_carlo_error(summary.buckets, rows, draws.estimator),
        "standard_error": summary.value.standard_error if rows == scored else math.nan,
        "kl_per_latent": latent_kl if network.prior.components == 1 else None,
        "mu_variance": mu_variance,
        "active_units": int(np.count_nonzero(mu_variance > ACTIVE_VARIANCE)),
        "binary": not summary.not_binary if network.is_bernoulli else None,
        "n": scored + summary.unscored,
        "n_missing": summary.unscored,
        "n_samples": draws.n_samples,
        "replicates": draws.replicates,
        "estimator": draws.estimator,
        "noise": draws.noise,
        "seed": draws.seed,
    }


def per_point_fields(draws: Draws, columns: Mapping[str, Floats]) -> dict[str, Floats]:
    """The per-row fields of a result, from the columns of `Scores`."""
    value, recon, kl = columns["value"], columns["recon"], columns["kl"]
    fields = {"elbo_per_point": value, "recon_per_point": recon, "kl_per_point": kl}
    if draws.estimator == "importance":
        fields["elbo_per_point"] = recon - kl
        fields |= {"log_likelihood_per_point": value, "ess_per_point": columns["ess"]}
    return fields
