"""What `VAE.elbo` and `VAE.log_likelihood` return. Values are nats per row; higher is better."""

import math
from typing import Any

import numpy as np

from vaeber.data import Array, Floats, checks
from vaeber.data.bad_rows import warn
from vaeber.data.result import Mean
from vaeber.estimate.driver import Part
from vaeber.estimate.effort import MOST_PASSES
from vaeber.estimate.error_bars import monte_carlo_error
from vaeber.estimate.request import Request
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
    n_impossible: int
    """The rows with a value outside a family that `fit` chose, which costs a penalty."""
    n_marginalized: int
    """The rows that were scored on some of their cells."""
    n_observed_per_point: Floats
    """The cells behind each row's score, if `nan_policy` is "marginalize"."""
    n_samples: int
    """The passes of the decoder behind a row's value. Where rows may get more, it is the floor."""
    passes: float
    """The mean passes a row, with its fits and pilots, and without the error bar's."""
    passes_per_point: Floats
    tolerance: float | None
    n_capped: int
    """The rows that needed more work for the `tolerance` than a row may get."""
    replicates: int
    estimator: str
    noise: str
    seed: int


class ElboResult(Estimate):
    """An unbiased estimate of the evidence lower bound."""

    _shown = (
        "elbo={elbo:.7g}, {errors}, recon={recon:.7g}, kl={kl:.7g}, estimator={estimator!r}, "
        "n={n}, n_samples={n_samples}, passes={passes:.0f}, noise={noise!r}"
    )

    def total(self, n_rows: int) -> float:
        """The bound of a data set of `n_rows` from which these rows are a minibatch (Eq. 8)."""
        return checks.count(n_rows, "n_rows") * self.elbo


class LogLikelihoodResult(Estimate):
    """The log of an unbiased estimate of p(x): biased low, by about half its variance or more."""

    log_likelihood: float
    log_likelihood_per_point: Floats
    bits_per_dim: float
    ess: float
    ess_per_point: Floats
    """The effective sample size, from 1 to the draws behind the row's value."""
    pareto_k_per_point: Floats
    unreliable_per_point: Array
    """Whether the row's Pareto k is above min(1 - 1 / log10(draws), 0.7), and its `ess` is at most
    about half of its draws."""
    n_unreliable: int
    proposal: str
    curve: Floats
    """The mean estimate after each number of draws in `curve_draws`."""
    curve_draws: Array
    _shown = (
        "log_likelihood={log_likelihood:.7g}, {errors}, ess={ess:.3g}, n={n}, "
        "n_unreliable={n_unreliable}, n_samples={n_samples}, passes={passes:.0f}, "
        "proposal={proposal!r}"
    )


@np.errstate(all="ignore")
def summary_fields(model: Graph, request: Request, summary: Summary) -> dict[str, Any]:
    """Every field of a result but the per-row ones, with the headline value first."""
    rule, passes = request.rule, f"{request.rule.metric} passes"
    value, recon, kl = summary.mean(rule.metric), summary.mean("recon"), summary.mean("kl")
    latent = summary.mean("latent")
    mu, latent_kl = latent[0], latent[2]
    if summary.overflowed and summary.divisor > 0:
        latent_kl[np.isnan(latent_kl)] = np.inf
    mu_variance = np.maximum(latent[1] - mu * mu, 0)
    fields = {rule.metric: value}
    if rule.estimator == "importance":
        fields |= {
            "bits_per_dim": -value / (model.n_features * math.log(2)),
            "ess": summary.mean("ess"),
            "curve": summary.mean("curve"),
            "curve_draws": np.array(rule.curve_draws),
            "n_unreliable": summary.sums["unreliable"],
            "proposal": request.proposal,
            "elbo": recon - kl,
        }
    return fields | {
        "recon": recon,
        "kl": kl,
        "mc_error": monte_carlo_error(summary, rule.metric),
        "standard_error": summary.standard_error(rule.metric),
        "kl_per_latent": latent_kl if model.prior.components == 1 else None,
        "mu_variance": mu_variance,
        "active_units": int(np.count_nonzero(mu_variance > ACTIVE_VARIANCE)),
        "binary": summary.binary(model),
        **summary.counts,
        **request.fields,
        "passes": summary.mean(passes) if passes in summary.sums else rule.n_samples,
        "n_impossible": summary.impossible,
        "n_marginalized": summary.sums.get("marginalized", 0),
        "n_capped": summary.sums.get(f"{rule.metric} capped", 0),
    }


def result_fields(model: Graph, request: Request, part: Part) -> dict[str, Any]:
    """Every field of a result."""
    (columns, summary), rule = part, request.rule
    warn_of_rows(summary, request)
    if "elbo" not in columns:
        columns["elbo"] = columns["recon"] - columns["kl"]
    if f"{rule.metric} passes" in columns:
        columns["passes"] = columns.pop(f"{rule.metric} passes")
    else:  # one number for all rows
        columns["passes"] = np.ndarray(summary.n, float, np.float64(rule.n_samples), strides=0)
    per_point = {f"{key}_per_point": column for key, column in columns.items()}
    return summary_fields(model, request, summary) | per_point


def warn_of_rows(summary: Summary, request: Request) -> None:
    """One warning for each kind of doubtful row."""
    summary.warn_of_overflow()
    if count := summary.sums.get("unreliable"):
        warn(
            f"the log-likelihood of {count:,} of {summary.scored:,} rows is unreliable, and more "
            "likely low than high: a few draws hold much of their weight (a high Pareto k)"
        )
    if count := summary.sums.get(f"{request.rule.metric} capped"):
        warn(
            f"{count:,} of {summary.scored:,} rows may miss the tolerance of {request.tolerance:g} "
            f"nats, since it gives a row at most {MOST_PASSES:,} passes; `n_samples` can give more"
        )
