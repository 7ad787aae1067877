"""Lazy scores of Dask arrays and DataFrames. Needs the `dask` extra."""

from typing import Any, NamedTuple
from uuid import uuid4

import numpy as np

from vaeber.batch.job import ScoreSummary
from vaeber.batch.scorer import Scorer, merge, records
from vaeber.batch.versions import on_this_version, require_on_cluster
from vaeber.data import checks
from vaeber.data.arrays import is_instance
from vaeber.data.extras import require
from vaeber.data.types import BackendName, NanPolicy
from vaeber.estimate.scoring import model_tables
from vaeber.estimate.summary import Summary
from vaeber.vae import VAE

__all__ = ["LazyScores", "score"]

_FAN_IN = 32


class LazyScores(NamedTuple):
    """Dask collections over one task for each chunk of rows."""

    rows: Any
    """A DataFrame with the index of x, or a structured array: elbo, recon, kl."""
    summary: Any
    """A delayed `vaeber.batch.ScoreSummary`."""

    def compute(self, **options: Any) -> tuple[Any, ScoreSummary]:
        """Both in memory, with each row scored once. `options` go to `dask.compute`."""
        _check_cluster(options.get("scheduler"))
        # As delayed chunks, since Dask warns when a DataFrame is computed beside other things.
        chunks = list(self.rows.to_delayed(optimize_graph=False))
        parts, summary = require("dask", "dask").compute(chunks, self.summary, **options)
        if isinstance(parts[0], np.ndarray):
            return np.concatenate(parts), summary
        return require("pandas", "dask").concat(parts), summary


def score(
    model: VAE,
    x: Any,
    n_samples: int = 64,
    seed: int = 0,
    *,
    log_likelihood_samples: int | None = None,
    nan_policy: NanPolicy = "raise",
    backend: BackendName = "auto",
    n_threads: int = 1,
) -> LazyScores:
    """Each row's ELBO, as `model.elbo` gives it, with a task for each chunk of rows.

    Args:
        model: With feature names, it matches a DataFrame's columns by name.
        x: A two-dimensional Dask array, or a Dask DataFrame.
        n_samples: Draws of z for each row.
        seed: With a row's values, fixes its noise.
        log_likelihood_samples: With this many draws, add a column "log_likelihood".
        nan_policy: "raise", "propagate" or "omit", as in `VAE.elbo`.
        backend: "native", "python", or "auto" for the native one where it was built.
        n_threads: For each task. Dask runs a task on every thread of a worker, so more than one
            oversubscribes it.
    """
    dask = require("dask", "dask")
    scorer = Scorer.plan(model, n_samples, log_likelihood_samples, seed, nan_policy, backend)
    threads = checks.count(n_threads, "n_threads", 1, checks.MAX_THREADS)
    is_frame = is_instance(x, "dask.dataframe", "DataFrame")
    if is_frame:
        x = x.optimize()  # which can fuse partitions, and so changes the divisions
        chunks = x.to_delayed(optimize_graph=False)
    elif is_instance(x, "dask.array", "Array"):
        if x.ndim != 2 or x.shape[1] != model.n_features:
            raise ValueError(f"x must be n x {model.n_features}, got shape {x.shape}")
        x = x if x.numblocks[1] == 1 else x.rechunk({1: -1})
        chunks = x.to_delayed().ravel()
    else:
        raise TypeError(f"x must be a Dask array or DataFrame, not {type(x).__name__}")

    _check_cluster(None)
    shared = dask.delayed(scorer, name=f"vaeber-model-{uuid4().hex}", traverse=False)
    task = dask.delayed(on_this_version(_score_chunk), nout=2)
    scored = [task(shared, chunk, number, threads) for number, chunk in enumerate(chunks)]
    # A task with one dependent would be fused into it, and then run again for the summary.
    parts = [dask.delayed(_first)(rows, summary) for rows, summary in scored]
    summaries = [summary for _, summary in scored]
    while len(summaries) > 1:
        starts = range(0, len(summaries), _FAN_IN)
        summaries = [dask.delayed(merge)(*summaries[i : i + _FAN_IN]) for i in starts]

    if is_frame:
        meta, _ = _score_chunk(scorer, x._meta, 0, threads)
        rows = dask.dataframe.from_delayed(parts, meta, x.divisions, verify_meta=False)
    else:
        meta, _ = _score_chunk(scorer, np.empty((0, model.n_features)), 0, threads)
        pieces = zip(parts, x.chunks[0], strict=True)
        arrays = [dask.array.from_delayed(part, (n,), meta=meta) for part, n in pieces]
        rows = dask.array.concatenate(arrays, allow_unknown_chunksizes=True)
    return LazyScores(rows, dask.delayed(_summarise)(shared, summaries[0]))


def _check_cluster(scheduler: Any) -> None:
    """Checks the cluster, if this scheduler or the default one is a cluster."""
    get = require("dask.base", "dask").get_scheduler(scheduler=scheduler)
    client: Any = getattr(get, "__self__", None)
    if is_instance(client, "distributed", "Client") and not client.asynchronous:
        require_on_cluster(client)


def _score_chunk(
    scorer: Scorer, chunk: Any, number: int, threads: int
) -> tuple[Any, tuple[Summary, ...]]:
    n = chunk.shape[0]
    columns = {name: np.empty(n) for name in scorer.columns}
    summaries: tuple[Summary, ...] = ()
    try:
        for _, table in model_tables(scorer.model, chunk) if n else ():
            for start, block in table.blocks(scorer.block_rows):
                scored = scorer.score(block, start, threads)
                for name, values in scored.columns.items():
                    columns[name][start : start + len(block)] = values
                summaries = merge(summaries, scored.summaries)
    except ValueError as error:
        raise ValueError(f"in chunk {number}, {error}") from None
    if is_instance(chunk, "pandas", "DataFrame"):
        return type(chunk)(columns, index=chunk.index), summaries
    return records(columns, [(name, np.float64) for name in columns]), summaries


def _first(rows: Any, summary: object) -> Any:
    return rows


def _summarise(scorer: Scorer, summaries: tuple[Summary, ...]) -> ScoreSummary:
    if not summaries:
        raise ValueError("x is empty")
    return ScoreSummary(**scorer.fields(summaries))
