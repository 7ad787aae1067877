"""The ELBO and the importance-weighted estimate: rules applied to each row's proposal."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from vaeber import backends
from vaeber.backends.protocol import Proposal, Rule, Scores
from vaeber.data import checks
from vaeber.data.tables import Table, as_table
from vaeber.data.types import Array, BackendName, NanPolicy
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
    return Task(
        partial(_score, model, rules, backend, checks.threads(n_threads)),
        model,
        block_rows(model, sum(rule.n_samples for rule in rules)),
        checked_policy(nan_policy),
        keys + ["ess"] * ("log_likelihood" in metrics),
        metrics,
        twin,
    )


def given_posterior(model: Graph, mu: Any, logvar: Any) -> list[Table]:
    """The caller's mu and logvar, or nothing where the encoder is to give them."""
    if mu is None and logvar is None:
        model.require_encoder()
        return []
    if mu is None or logvar is None:
        raise ValueError("mu and logvar stand in for the encoder together: pass both")
    m = model.latent_dim
    given = [as_table(mu, "mu", m), as_table(logvar, "logvar", m)]
    if [table.shape for table in given] != [(given[0].n, m)] * 2:
        shapes = " and ".join(str(table.shape) for table in given)
        raise ValueError(f"mu and logvar must both be n x {m}, got {shapes}")
    return given


def blanked(x: Array, given: Sequence[Array]) -> Array:
    """x with NaN in each row whose given mu or logvar is missing."""
    finite = np.isfinite(np.hstack(given)).all(axis=1, keepdims=True)
    return x if finite.all() else np.where(finite, x, np.nan)


def _score(
    model: Graph,
    rules: Sequence[Rule],
    backend: BackendName,
    threads: int,
    x: Array,
    *given: Array,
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
