"""What a job computes for each row and for all of them, in files and in Dask collections alike."""

from typing import Any

import numpy as np

from vaeber.backends.protocol import Points, Precision
from vaeber.data import Array, BackendName, NanPolicy
from vaeber.data.result import Mean
from vaeber.estimate.bound import bound_task
from vaeber.estimate.driver import Task
from vaeber.estimate.rarity import drift_fields, rated
from vaeber.estimate.request import (
    ProposalName,
    Request,
    checked_proposal,
    elbo_request,
    log_likelihood_request,
)
from vaeber.estimate.results import summary_fields
from vaeber.estimate.summary import Summary
from vaeber.model.graph import require_model
from vaeber.vae import VAE


class ScoreSummary(Mean):
    """The fields of an `ElboResult` but the per-row ones; see docs/batch.md for the others."""

    elbo: float
    recon: float
    kl: float

    @property
    def _shown(self) -> str:  # type: ignore[override]
        shown = "elbo={elbo:.7g}, {errors}, n={n}, n_missing={n_missing}"
        if "log_likelihood" in self:
            shown += ", log_likelihood={log_likelihood:.7g}, n_unreliable={n_unreliable}"
        shown += ", rare_share={rare_share:.3g}, drifted={drifted}" * ("drifted" in self)
        return shown + ", n_capped={n_capped}" if self["n_capped"] else shown


def job_requests(
    model: VAE,
    n_samples: int | None,
    seed: int,
    log_likelihood: bool,
    log_likelihood_samples: int | None,
    proposal: ProposalName,
    tolerance: float | None,
    noise: Points | None,
    precision: Precision,
) -> list[Request]:
    """For the ELBO, and on request for the log-likelihood."""
    require_model(model, "model")
    model.require_encoder()
    checked_proposal(proposal)
    requests = [elbo_request(model, n_samples, seed, None, noise, None, tolerance, precision)]
    if log_likelihood or log_likelihood_samples is not None:
        options = proposal, noise, None, tolerance, precision
        requests.append(log_likelihood_request(model, log_likelihood_samples, seed, *options))
    return requests


def job_task(
    model: VAE,
    requests: list[Request],
    nan_policy: NanPolicy | None,
    backend: BackendName,
    threads: int | None,
) -> Task:
    task = bound_task(model, requests, nan_policy, backend, threads, completes=True)
    columns = ["elbo", "recon", "kl", *["log_likelihood", "pareto_k"] * (len(requests) - 1)]
    columns += ["n_observed"] * (task.nan_policy == "marginalize")
    if model.held_out:
        task, columns = rated(task, requests[0], backend, threads), [*columns, "p_value"]
    return task._replace(kept=columns)


def job_summary(model: VAE, requests: list[Request], summary: Summary, **more: Any) -> ScoreSummary:
    if not summary.n:
        raise ValueError("x is empty")
    bound, *weighted = (summary_fields(model, request, summary) for request in requests)
    for fields in weighted:
        own = "log_likelihood", "bits_per_dim", "ess", "n_unreliable", "proposal"
        bound |= {key: fields[key] for key in own}
        bound["log_likelihood_mc_error"] = fields["mc_error"]
        bound["log_likelihood_samples"] = fields["n_samples"]
        bound["log_likelihood_passes"] = fields["passes"]
        bound["n_capped"] += fields["n_capped"]
    return ScoreSummary(
        **bound, n_overflowed=summary.overflowed, **drift_fields(model, summary), **more
    )


def records(columns: dict[str, Array], dtype: Any) -> Array:
    """Columns as one structured array. Fields without a column are zero or empty."""
    rows = np.zeros(len(next(iter(columns.values()))), dtype)
    for name, values in columns.items():
        rows[name] = values
    return rows
