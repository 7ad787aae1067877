"""The inference gap: log p(x) - ELBO = KL(q(z | x) || p(z | x))."""

import math
from typing import Any

import numpy as np

from vaeber.backends.protocol import Proposal, Scores
from vaeber.data import Array, BackendName, Floats, NanPolicy
from vaeber.data.result import Mean
from vaeber.estimate.chains.annealing import AVERAGED, AnnealedResult, Annealing, Start
from vaeber.estimate.chains.explorer import Explorer
from vaeber.estimate.chains.fitted import Normals
from vaeber.estimate.error_bars import monte_carlo_error
from vaeber.estimate.request import elbo_request
from vaeber.estimate.scorer import Scorer
from vaeber.model.graph import Graph


class GapResult(Mean):
    """How many nats per row the bound is below log p(x). It is biased low."""

    gap: float
    encoder_gap: float
    """The share that a better encoder could win: the best diagonal normal's bound less q's."""
    diagonal_gap: float
    """The rest, which no diagonal q can close. Both are NaN where a fit is too large."""
    log_likelihood: float
    elbo: float
    gap_per_point: Floats
    """Never clipped: noise can take a small gap below zero."""
    encoder_gap_per_point: Floats
    diagonal_gap_per_point: Floats
    elbo_per_point: Floats
    n_unmixed: int
    annealed: AnnealedResult
    _shown = (
        "gap={gap:.4g}, {errors}, encoder_gap={encoder_gap:.4g}, diagonal_gap={diagonal_gap:.4g}, "
        "log_likelihood={log_likelihood:.7g}, elbo={elbo:.7g}, n={n}, n_unmixed={n_unmixed}"
    )


def inference_gap(
    model: Graph,
    x: Any,
    n_steps: int = 500,
    n_chains: int = 16,
    n_leapfrog: int = 5,
    seed: int = 0,
    *,
    n_samples: int = 1024,
    start: Start = "fitted",
    covariates: Any = None,
    nan_policy: NanPolicy | None = None,
    n_threads: int | None = None,
    backend: BackendName = "auto",
    progress: bool = False,
) -> GapResult:
    """`annealed_log_likelihood`, whose arguments these are, less the ELBO at `n_samples`."""
    explorer = Explorer(model, seed, backend, n_threads)
    model.require_encoder("the inference gap needs an encoder")
    annealing = Annealing(explorer, n_steps, n_chains, n_leapfrog, start)
    learner, threads = explorer.learner, explorer.threads
    scorer = Scorer(learner, explorer.model, elbo_request(model, n_samples, seed), threads)

    def both(block: Array) -> Scores:
        fits, q = explorer.fits(block, thorough=True), learner.encode(block, threads, True)
        columns, flags, sums = annealing.scores(block, fits)
        bound = scorer(block, q)
        columns["elbo"] = elbo = bound.columns["elbo"]
        best = np.full(len(block), np.nan)
        if fits:
            diagonal = scorer._replace(with_bar=False)(block, _best_diagonal(Normals(fits)))
            best = np.maximum(elbo, diagonal.columns["elbo"])
        log_p = columns["log_likelihood"]
        columns |= {"gap": log_p - elbo, "encoder_gap": best - elbo, "diagonal_gap": log_p - best}
        return Scores(columns, flags | bound.flags, sums | bound.sums)

    own = "gap", "encoder_gap", "diagonal_gap", "elbo"
    part = explorer.run(
        x, covariates, both, annealing.block_rows, nan_policy, progress, (*AVERAGED, *own)
    )
    annealed = annealing.result(part)
    return GapResult(
        **part.fields(*own),
        mc_error=math.hypot(annealed.mc_error, monte_carlo_error(part.summary, "elbo")),
        standard_error=part.summary.standard_error("gap"),
        log_likelihood=annealed.log_likelihood,
        n_unmixed=annealed.n_unmixed,
        annealed=annealed,
    )


def _best_diagonal(normals: Normals) -> Proposal:
    """The diagonal normal nearest to a full one has its centre and its precision's diagonal."""
    precision = np.square(normals.inverses[:, 0]).sum(axis=-1)
    return Proposal(np.ascontiguousarray(normals.centres[:, 0]), -np.log(precision))
