"""What a job computes for each row and for all of them, in files and in Dask collections alike."""

from typing import Any

import numpy as np

from vaeber.backends.protocol import Rule
from vaeber.data import Array, BackendName, NanPolicy
from vaeber.data.result import Mean
from vaeber.estimate.bound import bound_task, choose_rule
from vaeber.estimate.driver import Task
from vaeber.estimate.results import summary_fields
from vaeber.estimate.summary import Summary
from vaeber.model.graph import require_model
from vaeber.vae import VAE


class ScoreSummary(Mean):
    """The fields of an `ElboResult` but the per-row ones; see docs/batch.md for the others."""

    elbo: float
    recon: float
    kl: float
    _shown = "elbo={elbo:.7g}, {errors}, n={n}, n_missing={n_missing}"


def job_rules(model: VAE, n_samples: int, weighted_samples: int | None, seed: int) -> list[Rule]:
    """For the ELBO, and on request for the log-likelihood."""
    require_model(model, "model")
    model.require_encoder()
    rules = [choose_rule(model, None, n_samples, seed)]
    if weighted_samples is not None:
        rules.append(choose_rule(model, "importance", weighted_samples, seed))
    return rules


def job_task(
    model: VAE, rules: list[Rule], nan_policy: NanPolicy, backend: BackendName, threads: int | None
) -> Task:
    columns = ["elbo", "recon", "kl", *(rule.metric for rule in rules[1:])]
    return bound_task(model, rules, nan_policy, backend, threads)._replace(kept=columns)


def job_summary(model: VAE, rules: list[Rule], summary: Summary, **more: Any) -> ScoreSummary:
    if not summary.n:
        raise ValueError("x is empty")
    bound, *weighted = (summary_fields(model, rule, summary) for rule in rules)
    for fields in weighted:
        bound |= {key: fields[key] for key in ("log_likelihood", "bits_per_dim", "ess")}
        bound["log_likelihood_mc_error"] = fields["mc_error"]
        bound["log_likelihood_samples"] = fields["n_samples"]
    return ScoreSummary(**bound, n_overflowed=summary.overflowed, **more)


def records(columns: dict[str, Array], dtype: Any) -> Array:
    """Columns as one structured array. Fields without a column are zero or empty."""
    rows = np.zeros(len(columns["elbo"]), dtype)
    for name, values in columns.items():
        rows[name] = values
    return rows
