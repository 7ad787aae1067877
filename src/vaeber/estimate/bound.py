"""The ELBO and the importance-weighted estimate: rules applied to each row's proposal."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from vaeber import backends
from vaeber.backends import sobol
from vaeber.backends.protocol import MAX_REPLICATES, Estimator, Proposal, Rule, Scores
from vaeber.data import Array, BackendName, NanPolicy, Noise, checks
from vaeber.data.tables import Table, as_table
from vaeber.estimate.driver import Check, Task, checked_policy
from vaeber.model.graph import Graph

_BLOCK_LATENTS = 2**19  # bounds the memory for mu and logvar
_BLOCK_ROWS = 2**17
_BLOCK_WORK = 2**38  # multiply-adds: a few seconds on one core, so that progress shows
_CHECK_TOLERANCE = {4: 2e-4, 8: 1e-9}  # by bytes a weight


def block_rows(model: Graph, n_samples: int) -> int:
    """How many rows go to the backend at once."""
    by_work = _BLOCK_WORK // (model.n_parameters * n_samples)
    return max(1, min(_BLOCK_ROWS, _BLOCK_LATENTS // model.latent_dim, by_work))


def bound_task(
    model: Graph,
    rules: Sequence[Rule],
    nan_policy: NanPolicy,
    backend: BackendName,
    n_threads: int | None,
    check: bool = False,
) -> Task:
    """Its columns are each rule's metric, and the first one's "recon" and "kl". It pickles."""
    model, metrics = backends.precise(model, backend), [rule.metric for rule in rules]
    keys, twin = [*metrics, "recon", "kl"], None
    if check and backends.select(backend).name == "native":
        tolerance = _CHECK_TOLERANCE[model.dtype.itemsize]
        twin = Check(partial(_score, model, rules, "python", 0), keys, tolerance)
    work = partial(_score, model, rules, backend, checks.threads(n_threads))
    size = block_rows(model, sum(rule.n_samples for rule in rules))
    averaged = keys + ["ess"] * ("log_likelihood" in metrics)
    return Task(work, model, size, checked_policy(nan_policy), averaged, metrics, twin)


def given_posterior(model: Graph, mu: Any, logvar: Any) -> list[Table]:
    """The caller's mu and logvar, or nothing where the encoder is to give them."""
    if mu is None and logvar is None:
        model.require_encoder()
        return []
    if mu is None or logvar is None:
        raise ValueError("mu and logvar stand in for the encoder together: pass both")
    m = model.latent_dim
    given = [as_table(mu, "mu", m), as_table(logvar, "logvar", m)]
    if (shapes := [table.shape for table in given]) != [(given[0].n, m)] * 2:
        raise ValueError(f"mu and logvar must both be n x {m}, got {shapes[0]} and {shapes[1]}")
    return given


def blanked(x: Array, given: Sequence[Array]) -> Array:
    """x with NaN in each row whose given mu or logvar is missing."""
    finite = np.isfinite(np.hstack(given)).all(axis=1, keepdims=True)
    return x if finite.all() else np.where(finite, x, np.nan)


def _score(
    model: Graph, rules: Sequence[Rule], backend: BackendName, threads: int, x: Array, *given: Array
) -> Scores:
    engine = backends.engine(model, backend)
    if given:
        # Clipped, a value too large for the dtype overflows the bound instead of making it NaN.
        largest, x = np.finfo(model.dtype).max, blanked(x, given)
        narrowed = (np.clip(part, -largest, largest).astype(model.dtype, "C") for part in given)
        proposal = Proposal(*narrowed)
    else:
        proposal = engine.encode(x, threads)
    scores = engine.score(x, proposal, rules[0], threads)
    for rule in rules[1:]:
        columns, _, sums = engine.score(x, proposal, rule, threads)
        scores = Scores(columns | scores.columns, scores.flags, sums | scores.sums)
    return scores


def choose_rule(
    model: Graph,
    estimator: Estimator | None,
    n_samples: Any,
    seed: Any = 0,
    noise: Noise = "sobol",
    replicates: Any = None,
) -> Rule:
    """The default estimator is B where the prior has a closed-form KL, and else A."""
    mixture = model.prior.components > 1
    if estimator is None:
        estimator = "A" if mixture else "B"
    if checks.choice(estimator, "estimator", ("A", "B", "importance")) == "B" and mixture:
        raise ValueError(
            "estimator 'B' needs the KL in closed form, and a mixture prior has none; "
            "use estimator='A'"
        )
    checks.choice(noise, "noise", ("sobol", "random"))
    if noise == "sobol" and model.latent_dim > sobol.MAX_DIMENSIONS:
        raise ValueError(f"past {sobol.MAX_DIMENSIONS:,} latents, pass noise='random'")
    count = checks.count(n_samples, "n_samples", 1, checks.MAX_DRAWS)
    if replicates is None:
        replicates = min(count, _default_replicates(estimator, count, noise))
    replicates = checks.count(replicates, "replicates", 1, min(count, MAX_REPLICATES))
    return Rule(estimator, count, checks.seed(seed), noise, replicates)


def _default_replicates(estimator: Estimator, n_samples: int, noise: Noise) -> int:
    """More replicates steady the error bar, but shorten each Sobol' run and so cost accuracy."""
    if estimator == "importance":
        return 4
    if noise == "random" or n_samples >= 2048:
        return 8
    return 4 if n_samples >= 256 else 2
