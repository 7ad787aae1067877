"""Gives rows the work that is chosen for them, and sums what is known of their errors."""

from typing import Any, NamedTuple

import numpy as np

from vaeber.backends.keys import side_seed
from vaeber.backends.protocol import Engine, Proposal, Rule, Scores, take
from vaeber.data import Array, Floats
from vaeber.data.bad_rows import Flag
from vaeber.estimate.effort import FIRST_SPARE, Chooser, Effort
from vaeber.estimate.error_bars import replicate_sums, spare_sums
from vaeber.estimate.request import SPARE_RUNS, Request
from vaeber.estimate.summary import added
from vaeber.model.graph import Graph


class Scorer(NamedTuple):
    engine: Engine
    model: Graph
    request: Request
    threads: int
    with_bar: bool = True

    def __call__(self, x: Array, q: Proposal, effort: Effort | None = None) -> Scores:
        """With the `effort` given, or else the one that this engine chooses."""
        if not self.request.adapts:
            return self._alike(x, q, self.request.rule, None)
        effort = effort or Chooser(self.engine, self.model, self.request, self.threads)(x, q)
        metric, columns, sums = self.request.rule.metric, dict[str, Array](), dict[str, Any]()
        flags, passes = np.empty(len(x), np.uint8), effort.passes.astype(np.float64)
        for doublings in np.unique(effort.doublings).tolist():
            rows, rule = effort.doublings == doublings, self.request.times(1 << doublings)
            values, flags[rows], more = self._alike(x[rows], take(q, rows), rule, effort.of(rows))
            for key, column in values.items():
                columns.setdefault(key, np.empty(len(x), column.dtype))[rows] = column
            sums = added(sums, more)
            passes[rows] += rule.n_samples
        columns[f"{metric} passes"] = np.where(flags & Flag.UNSCORED, np.nan, passes)
        sums[f"{metric} capped"] = int(np.count_nonzero(effort.capped))
        return Scores(columns, flags, sums)

    def _alike(self, x: Array, q: Proposal, rule: Rule, effort: Effort | None) -> Scores:
        """For rows that share a rule."""
        mixture = effort.mixture if effort else None
        columns, flags, sums = scores = self.engine.score(x, q, rule, self.threads, mixture)
        keys, spread, without = (columns.pop(key, flags) for key in ("key", "spread", "without"))
        metric, most, values = rule.metric, self.request.spare_runs(rule), columns[rule.metric]
        if rule.estimator == "importance":
            columns["unreliable"] = (columns["pareto_k"] > _k_limit(rule)) & np.isfinite(values)
            sums["unreliable"] = int(np.count_nonzero(columns["unreliable"]))
        if not self.with_bar or not (most or rule.replicates > 1):
            return scores

        spared = finite = np.isfinite(values)
        if not most:
            most, spread = SPARE_RUNS, effort.strayed if effort else np.zeros(len(x))
            spared, own = finite & (spread > 0), finite & (spread == 0)
            sums[f"{metric} replicates"] = replicate_sums(keys[own], without[own])
        rows = np.flatnonzero(spared)

        def rerun(picked: Array, run: int) -> Floats:
            again, seed = (
                (x[rows[picked]], take(q, rows[picked])),
                side_seed(rule.seed, FIRST_SPARE + run),
            )
            if mixture:  # with new fits too
                request = self.request._replace(rule=self.request.rule._replace(seed=seed))
                return self._replace(request=request, with_bar=False)(*again).columns[metric]
            return self.engine.score(*again, rule._replace(seed=seed), self.threads).columns[metric]

        if len(rows):
            sums[f"{metric} spares"] = spare_sums(
                keys[rows], values[rows], spread[rows], most, rerun
            )
        return scores


def _k_limit(rule: Rule) -> float:
    """Vehtari, Simpson, Gelman, Yao and Gabry (2024)."""
    return min(0.7, 1 - 1 / float(np.log10(max(2, rule.n_samples))))
