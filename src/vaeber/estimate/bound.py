"""The ELBO and the importance-weighted estimate: rules applied to each row's proposal."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from vaeber import backends
from vaeber.backends.protocol import Proposal, Scores
from vaeber.data import Array, BackendName, NanPolicy, checks
from vaeber.data.tables import Table, as_table
from vaeber.estimate.driver import Check, Task, checked_policy
from vaeber.estimate.effort import Chooser, block_cells
from vaeber.estimate.request import Request
from vaeber.estimate.scorer import Scorer
from vaeber.model.graph import Graph

_BLOCK_CELLS = 2**20  # bounds the memory for the proposals
_BLOCK_ROWS = 2**17
_BLOCK_WORK = 2**38  # multiply-adds: a few seconds on one core, so that progress shows
_CHECK_TOLERANCE = {4: 2e-4, 8: 1e-9}  # by bytes a weight


def block_rows(model: Graph, passes: int, cells: int = 0) -> int:
    """How many rows go to the backend at once, if each takes so many passes and numbers."""
    by_work = _BLOCK_WORK // (model.cost * passes)
    return max(1, min(_BLOCK_ROWS, _BLOCK_CELLS // (cells or 2 * model.latent_dim), by_work))


def bound_task(
    model: Graph,
    requests: Sequence[Request],
    nan_policy: NanPolicy,
    backend: BackendName,
    n_threads: int | None,
    check: bool = False,
) -> Task:
    """It gives the columns of each request, and the first one's "recon" and "kl". It pickles."""
    model, metrics = backends.precise(model, backend), [each.rule.metric for each in requests]
    keys, threads, twin = [*metrics, "recon", "kl"], checks.threads(n_threads), None
    if check and backends.select(backend).name == "native":
        tolerance = _CHECK_TOLERANCE[model.dtype.itemsize]
        twin = Check(partial(_score, model, requests, backend, threads, True), keys, tolerance)
    work = partial(_score, model, requests, backend, threads, False)
    passes = sum(each.rule.n_samples * (8 if each.adapts else 1) for each in requests)
    size = block_rows(model, passes, max(block_cells(model, each) for each in requests))
    averaged = keys + ["ess"] * ("log_likelihood" in metrics)
    averaged += [f"{each.rule.metric} passes" for each in requests if each.adapts]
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
    model: Graph,
    requests: Sequence[Request],
    backend: BackendName,
    threads: int,
    replay: bool,
    x: Array,
    *given: Array,
) -> Scores:
    """In a replay, the backend makes each row's choices again, and the twin gives the values."""
    engine = backends.engine(model, "python" if replay else backend)
    if given:
        # Clipped, a value too large for the dtype overflows the bound instead of making it NaN.
        largest, x = np.finfo(model.dtype).max, blanked(x, given)
        q = Proposal(*(np.clip(part, -largest, largest).astype(model.dtype, "C") for part in given))
    else:
        q = engine.encode(x, threads)
    parts = []
    for request in requests:
        effort = None
        if replay and request.adapts:
            chooser = backends.engine(model, backend)
            own = q if given else chooser.encode(x, threads)
            effort = Chooser(chooser, model, request, threads)(x, own)
        parts.append(Scorer(engine, model, request, threads, not replay)(x, q, effort))
    scores = parts[0]
    for columns, flags, sums in parts[1:]:
        scores = Scores(columns | scores.columns, flags | scores.flags, sums | scores.sums)
    return scores
