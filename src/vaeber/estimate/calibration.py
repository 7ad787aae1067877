"""Turns the scores of held-out rows into the quantiles that a model stores."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from vaeber.data import Array, BackendName, Floats
from vaeber.data.tables import Tables, array_table
from vaeber.estimate.driver import run_tables
from vaeber.estimate.rarity import completed_task
from vaeber.model.graph import Graph
from vaeber.model.quantiles import LEVELS, Quantiles

_REMOVED = (0.25, 0.6)  # of the cells, in trials of how gaps shift the scores
_TRIAL_ROWS, _FEWEST_TRIAL_ROWS, _MOST_COPIES = 1000, 100, 4
_TRIAL_CELLS = 2**16
_TRIAL_WORK = 2**26  # rows times a model's multiply-adds


class HeldOut(NamedTuple):
    model: Graph
    tables: Tables
    """Of prepared rows that it was not trained on."""


def quantiles_of(parts: Sequence[HeldOut], backend: BackendName, threads: int | None) -> Quantiles:
    """Of all parts together."""
    first = parts[0].model
    budget = min(_TRIAL_ROWS, _TRIAL_WORK // first.cost, _TRIAL_CELLS // first.n_columns)
    tried = budget >= _FEWEST_TRIAL_ROWS and not first.indispensable[: first.n_features].all()
    random, real, trials = np.random.default_rng(0), [], []
    for model, tables in parts:
        bare = model.changed(held_out=None)
        task = completed_task(bare, 0, "marginalize", backend, threads, "full")
        task, kept = task._replace(kept=["completed", "n_observed"]), list[Array]()

        def scored(tables: Tables) -> Floats:
            columns = run_tables(task, tables).columns  # noqa: B023
            return np.array([columns["completed"], 1 - columns["n_observed"] / first.n_features])

        real.append(scored(_keeping(tables, kept, wanted := max(1, budget // len(parts)))))
        x = np.tile(np.concatenate(kept, dtype=float), (_MOST_COPIES, 1))[:wanted]
        if steps := model.column_steps:  # a penalty that a gap removes is no shift
            x[:, : model.n_features][steps.outside(x)] = np.nan
        chances = np.where(model.indispensable, 1, random.random(x.shape))
        holed = (np.where(chances < share, np.nan, x) for share in (0, *_REMOVED * tried))
        trials.append([scored(iter([(0, array_table(rows, "x"))])) for rows in holed])
    by_gaps = np.array([_levels(np.hstack(each)) for each in zip(*trials, strict=True)])
    scores, gaps = np.hstack(real)
    return Quantiles.of(scores, gaps, by_gaps)


def _keeping(tables: Tables, kept: list[Array], count: int) -> Tables:
    """Passes them on, and keeps a copy of their first rows."""
    for first_row, table in tables:
        if first_row < count:
            kept.append(table.take(slice(0, min(table.n, count - first_row))).copy())
        yield first_row, table


def _levels(scores_and_gaps: Floats) -> Iterable[float]:
    scores, gaps = scores_and_gaps
    usable = scores[(gaps < 1) & np.isfinite(scores)]
    return [gaps.mean(), *np.quantile(usable if len(usable) else [0], LEVELS)]
