"""Gives rows the work that is chosen for them, and sums what is known of their errors."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from vaeber.backends.keys import side_seed
from vaeber.backends.protocol import Engine, Proposal, Rule, Scores, take
from vaeber.data import Array, Floats
from vaeber.data.bad_rows import Flag
from vaeber.estimate.driver import merged
from vaeber.estimate.effort import FIRST_SPARE, Chooser, Effort
from vaeber.estimate.error_bars import replicate_sums, spare_sums
from vaeber.estimate.request import SPARE_RUNS, Request
from vaeber.model.graph import Graph


class Scorer(NamedTuple):
    engine: Engine
    model: Graph
    request: Request
    threads: int
    with_bar: bool = True

    def __call__(self, x: Array, q: Proposal, effort: Effort | None = None) -> Scores:
        """With the `effort` given, or else the one that this engine chooses."""
        if self.request.adapts:
            chooser = Chooser(self.engine, self.model, self.request, self.threads)
            scores = self._each(x, q, effort or chooser(x, q))
        else:
            scores = self._alike(x, q, self.request.rule, None)
        del scores.columns["key"]
        return scores

    def _each(self, x: Array, q: Proposal, effort: Effort) -> Scores:
        request, parts, passes = self.request, [], effort.passes.astype(np.float64)
        for doublings in np.unique(effort.doublings).tolist():
            rows, rule = effort.doublings == doublings, request.times(1 << doublings)
            parts.append((rows, self._alike(x[rows], take(q, rows), rule, effort.of(rows))))
            passes[rows] += rule.n_samples
        columns, flags, sums = scores = merged(len(x), parts)
        metric = request.rule.metric
        columns[f"{metric} passes"] = np.where(flags & Flag.UNSCORED, np.nan, passes)
        sums[f"{metric} capped"] = int(np.count_nonzero(effort.capped))

        def refit(rows: Array, seeds: Array) -> Floats:
            values = np.empty(len(rows))
            for seed in np.unique(seeds).tolist():
                own, other = (
                    rows[seeds == seed],
                    request._replace(rule=request.rule._replace(seed=seed)),
                )
                scorer = self._replace(request=other, with_bar=False)
                values[seeds == seed] = scorer(x[own], take(q, own)).columns[metric]
            return values

        if self.with_bar and request.rule.replicates > 1:
            self._add_spares(scores, effort.strayed > 0, effort.strayed, SPARE_RUNS, refit)
        return scores

    def _alike(self, x: Array, q: Proposal, rule: Rule, effort: Effort | None) -> Scores:
        """For rows that share a rule."""
        mixture = effort.mixture if effort else None
        columns, _, sums = scores = self.engine.score(x, q, rule, self.threads, mixture)
        if rule.estimator == "importance":
            columns["unreliable"] = _unreliable(columns["pareto_k"], columns["ess"], rule.n_samples)
            sums["unreliable"] = int(np.count_nonzero(columns["unreliable"]))

        def rerun(rows: Array, seeds: Array) -> Floats:
            again = self.engine.score(x[rows], take(q, rows), rule, self.threads, None, seeds)
            return again.columns[rule.metric]

        if self.with_bar and (most := self.request.spare_runs(rule)):
            self._add_spares(scores, True, columns["spread"], most, rerun)
        elif self.with_bar and rule.replicates > 1:
            own = np.isfinite(columns[rule.metric]) & (effort is None or effort.strayed == 0)
            found = replicate_sums(columns["key"][own], columns["without"][own])
            sums[f"{rule.metric} replicates"] = found
        columns.pop("spread", None)
        columns.pop("without", None)
        return scores

    def _add_spares(
        self, scores: Scores, among: Any, spread: Floats, most: int, again: Callable[..., Floats]
    ) -> None:
        """The error bar of some rows, from `again(rows, seeds)` on a sample of them."""
        rule = self.request.rule
        keys, values = scores.columns["key"], scores.columns[rule.metric]

        def rerun(picked: Array, runs: Array) -> Floats:
            seeds = [side_seed(rule.seed, FIRST_SPARE + run) for run in range(most)]
            return again(rows[picked], np.array(seeds, np.uint64)[runs])

        if len(rows := (np.isfinite(values) & among).nonzero()[0]):
            found = spare_sums(keys[rows], values[rows], spread[rows], most, rerun)
            scores.sums[f"{rule.metric} spares"] = found


def _unreliable(pareto_k: Floats, ess: Floats, draws: int) -> Array:
    """The limit on k is that of Vehtari, Simpson, Gelman, Yao and Gabry (2024). k knows no scale,
    so alone it would also mark weights that are nearly equal. A row that overflowed has no ess."""
    limit = min(0.7, 1 - 1 / math.log10(max(2, draws)))
    return np.asarray((pareto_k > limit) & (ess > 0) & (ess < draws / 2 + 1))
