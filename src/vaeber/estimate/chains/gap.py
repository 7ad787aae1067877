"""The inference gap: log p(x) - ELBO = KL(q(z | x) || p(z | x))."""

import math
from typing import Any

from vaeber.backends.protocol import Scores
from vaeber.data import Array, BackendName, Floats, NanPolicy
from vaeber.data.result import Mean
from vaeber.estimate.bound import choose_rule
from vaeber.estimate.chains.annealing import AVERAGED, AnnealedResult, Annealing, Start
from vaeber.estimate.chains.explorer import Explorer
from vaeber.model.graph import Graph


class GapResult(Mean):
    """How many nats per row the encoder's error costs the bound. It is biased low."""

    gap: float
    log_likelihood: float
    elbo: float
    gap_per_point: Floats
    """Never clipped: noise can take a small gap below zero."""
    elbo_per_point: Floats
    annealed: AnnealedResult
    _shown = "gap={gap:.4g}, {errors}, log_likelihood={log_likelihood:.7g}, elbo={elbo:.7g}, n={n}"


def inference_gap(
    model: Graph,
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
    explorer = Explorer(model, seed, backend, n_threads)
    model.require_encoder("the inference gap needs an encoder")
    annealing = Annealing(explorer, n_steps, n_chains, n_leapfrog, start)
    rule = choose_rule(model, None, n_samples, seed)
    learner, threads = explorer.learner, explorer.threads

    def both(block: Array) -> Scores:
        columns, flags, _ = annealing.scores(block)
        bound = learner.score(block, learner.encode(block, threads), rule, threads)
        columns["elbo"] = elbo = bound.columns["elbo"]
        return Scores(columns | {"gap": columns["log_likelihood"] - elbo}, flags, bound.sums)

    averaged = (*AVERAGED, "elbo", "gap")
    part = explorer.run(x, both, annealing.block_rows, nan_policy, progress, averaged)
    annealed = annealing.result(part)
    return GapResult(
        **part.fields("gap", "elbo"),
        mc_error=math.hypot(annealed.mc_error, part.summary.monte_carlo_error(rule)),
        standard_error=part.summary.standard_error("gap"),
        log_likelihood=annealed.log_likelihood,
        annealed=annealed,
    )
