"""The inference gap: log p(x) - ELBO = KL(q(z | x) || p(z | x))."""

import math
from typing import Any

import numpy as np

from vaeber.backends.protocol import BUCKETS
from vaeber.data.result import Result
from vaeber.data.types import Array, BackendName, Floats, NanPolicy
from vaeber.estimate.chains.annealing import AnnealedResult, Annealing, Start
from vaeber.estimate.chains.job import Columns, Job
from vaeber.estimate.rule import plan_draws
from vaeber.estimate.scoring import Scoring
from vaeber.estimate.summary import monte_carlo_error
from vaeber.vae import VAE


class GapResult(Result):
    """How many nats per row the encoder's error costs the bound. It is biased low."""

    gap: float
    mc_error: float
    """Half the width of a 95% interval for the noise of both estimates."""
    standard_error: float
    """Of the mean over rows, as a sample from a larger population."""
    log_likelihood: float
    elbo: float
    gap_per_point: Floats
    """Never clipped: noise can take a small gap below zero."""
    elbo_per_point: Floats
    annealed: AnnealedResult
    n: int
    n_missing: int

    def __repr__(self) -> str:
        return (
            f"GapResult(gap={self.gap:.4g}, mc_error={self.mc_error:.3g}, "
            f"standard_error={self.standard_error:.3g}, log_likelihood={self.log_likelihood:.7g}, "
            f"elbo={self.elbo:.7g}, n={self.n})"
        )


def inference_gap(
    model: VAE,
    x: Any,
    n_steps: int = 500,
    n_chains: int = 16,
    n_leapfrog: int = 5,
    seed: int = 0,
    *,
    n_samples: int = 1024,
    start: Start = "prior",
    nan_policy: NanPolicy = "raise",
    n_threads: int | None = None,
    backend: BackendName = "auto",
    progress: bool = False,
) -> GapResult:
    """`annealed_log_likelihood`, whose arguments these are, less the ELBO at `n_samples` draws."""
    job = Job(model, seed, backend, n_threads)
    job.require_encoder("the inference gap")
    annealing = Annealing.plan(job, n_steps, n_chains, n_leapfrog, start)
    draws = plan_draws(model, None, n_samples, seed)
    scoring = Scoring(job.model, job.learner, draws, threads=job.threads)
    buckets = np.zeros((BUCKETS, draws.replicates))

    def both(block: Array) -> Columns:
        columns, scores = annealing.columns(block), scoring.score(block)
        buckets[:] += scores.buckets
        return columns | {"elbo": scores.value, "gap": columns["value"] - scores.value}

    rows = job.run(x, both, annealing.block_rows, nan_policy, progress)
    annealed = annealing.result(rows)
    elbo_error = monte_carlo_error(buckets, len(rows.scored["elbo"]), draws.estimator)
    return GapResult(
        gap=rows.mean("gap"),
        mc_error=math.hypot(annealed.mc_error, elbo_error),
        standard_error=rows.standard_error("gap"),
        log_likelihood=annealed.log_likelihood,
        elbo=rows.mean("elbo"),
        gap_per_point=rows.per_point(rows.scored["gap"]),
        elbo_per_point=rows.per_point(rows.scored["elbo"]),
        annealed=annealed,
        **rows.counts,
    )
