"""The ELBO and the importance-weighted estimate: rules applied to each row's proposal."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from vaeber import backends
from vaeber.backends.protocol import PROMISED_NATS, Engine, Proposal, Scores
from vaeber.data import Array, BackendName, NanPolicy, checks
from vaeber.data.tables import Table, as_table
from vaeber.estimate.driver import Check, Task, merged, policy_for
from vaeber.estimate.effort import Chooser, block_cells
from vaeber.estimate.marginal import Posterior, posteriors, with_gaps
from vaeber.estimate.request import Request
from vaeber.estimate.scorer import Scorer
from vaeber.model.graph import Graph

_BLOCK_CELLS = 2**20  # bounds the memory for the proposals
_BLOCK_ROWS = 2**17
_BLOCK_WORK = 2**38  # multiply-adds: a few seconds on one core, so that progress shows
_COMPLETIONS = 3  # whose median counts, so that one odd draw does not make a row look rare


def block_rows(model: Graph, passes: int, cells: int = 0) -> int:
    """How many rows go to the backend at once, if each takes so many passes and numbers."""
    by_work = _BLOCK_WORK // (model.cost * passes)
    return max(1, min(_BLOCK_ROWS, _BLOCK_CELLS // (cells or 2 * model.latent_dim), by_work))


def bound_task(
    model: Graph,
    requests: Sequence[Request],
    nan_policy: NanPolicy | None,
    backend: BackendName,
    n_threads: int | None,
    check: bool = False,
    completes: bool = False,
) -> Task:
    """It gives the columns of each request, and the first one's "recon" and "kl". It pickles.

    If it `completes`, it adds "completed": the ELBO of each row once its gaps hold draws.
    """
    model, metrics = backends.precise(model, backend), [each.rule.metric for each in requests]
    keys, threads, twin = [*metrics, "recon", "kl"], checks.threads(n_threads), None
    marginal = (nan_policy := policy_for(model, nan_policy)) == "marginalize"
    work = _Work(model, requests, backend, threads, marginal, completes)
    if check and backends.select(backend).name == "native":
        nats = PROMISED_NATS * (work.engine is not backends.engine(model, backend))
        limits = 2e-4 if model.dtype == np.float32 else 1e-9, nats
        twin = Check(replace(work, replay=True), keys, *limits)
    passes = sum(each.rule.n_samples * (8 if each.adapts else 1) for each in requests)
    size = block_rows(model, passes, max(block_cells(model, each) for each in requests))
    averaged = keys + ["ess"] * ("log_likelihood" in metrics) + ["n_observed"] * marginal
    averaged += [f"{each.rule.metric} passes" for each in requests if each.adapts or marginal]
    return Task(work, model, size, nan_policy, averaged, metrics, twin)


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


@dataclass(slots=True)
class _Work:
    model: Graph
    requests: Sequence[Request]
    backend: BackendName
    threads: int
    marginal: bool
    completes: bool
    replay: bool = False
    """The backend makes each row's choices again, and the twin gives the values."""

    def __call__(self, x: Array, *given: Array) -> Scores:
        if not self.marginal:
            return self._whole(x, *given)
        gaps = with_gaps(self.model, x)
        scores = self._whole(x, *given) if given or not len(gaps) else self._apart(x, gaps)
        observed = np.isfinite(x[:, : self.model.n_features])
        scores.columns["n_observed"] = observed.sum(axis=1, dtype=np.float64)
        scores.sums["marginalized"] = len(gaps)
        return scores

    @property
    def engine(self) -> Engine:
        return backends.engine(self.model, self.backend, self.requests[0].precision)

    @property
    def chooser(self) -> Engine:
        """In floats, so that a row's points do not depend on the precision."""
        return backends.engine(self.model, self.backend)

    def _apart(self, x: Array, gaps: Array) -> Scores:
        seed = self.requests[0].rule.seed
        groups = posteriors(self.chooser, self.model, x, gaps, seed, self.threads)
        parts = [(rows, self._with_gaps(posterior)) for rows, posterior in groups]
        if len(others := np.delete(np.arange(len(x)), gaps)):
            parts.append((others, self._whole(x[others])))
        return merged(len(x), parts)

    def _whole(self, x: Array, *given: Array) -> Scores:
        model = self.model
        if given:
            usable = model.usable(x, self.marginal)
            x = blanked(x, given)
            usable &= np.isfinite(np.hstack(given)).all(axis=1)
            # Clipped, a value too large for the dtype overflows the bound instead of making it NaN.
            largest = np.finfo(model.dtype).max
            mu, logvar = (np.clip(a, -largest, largest).astype(model.dtype, "C") for a in given)
            mu[~usable] = np.nan
            q = chosen = Proposal(mu, logvar)
        else:
            q = chosen = self.engine.encode(x, self.threads)
            q = backends.engine(model, "python").encode(x, self.threads) if self.replay else q
        scores = self._scores(x, q, chosen, self.requests)
        if self.completes:
            scores.columns["completed"] = scores.columns["elbo"]
        return scores

    def _with_gaps(self, posterior: Posterior) -> Scores:
        model, x = self.model, posterior.x
        requests = [request.for_gaps(model) for request in self.requests]
        scores = self._scores(x, posterior.q, posterior.q, requests, posterior.effort)
        if self.completes:
            alone = replace(self, requests=[self.requests[0]._replace(replicates=1)])
            drawn = alone._whole(np.vstack(posterior.completions(_COMPLETIONS))).columns["elbo"]
            middle = np.sort(drawn.reshape(_COMPLETIONS, -1), axis=0)[_COMPLETIONS // 2]
            if model.held_out:
                middle = model.held_out.aligned(middle, np.isnan(x).sum(axis=1) / model.n_features)
            scores.columns["completed"] = middle
        return scores

    def _scores(
        self,
        x: Array,
        q: Proposal,
        chosen: Proposal,
        requests: Sequence[Request],
        fitted: Any = None,
    ) -> Scores:
        """Efforts are chosen from `chosen`. The bound can use one that has been `fitted`."""
        model, parts = self.model, []
        engine = backends.engine(model, "python") if self.replay else self.engine
        for request in requests:
            rule = request.rule
            effort = fitted if rule.metric == "elbo" and request.tolerance is None else None
            if request.adapts and effort is None:
                effort = Chooser(self.chooser, model, request, self.threads)(x, chosen)
            parts.append(
                Scorer(engine, model, request, self.threads, not self.replay)(x, q, effort)
            )
            if self.marginal and not request.adapts:
                parts[-1].columns[f"{rule.metric} passes"] = np.full(len(x), float(rule.n_samples))
        scores = parts[0]
        for columns, flags, sums in parts[1:]:
            scores = Scores(columns | scores.columns, flags | scores.flags, sums | scores.sums)
        return scores
