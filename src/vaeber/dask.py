"""Lazy scores of Dask arrays and DataFrames. Needs the `dask` extra."""

import math
from functools import partial, reduce
from operator import add
from typing import Any, NamedTuple

import numpy as np

from vaeber.backends.protocol import Points, Precision
from vaeber.batch.cluster import delay, require_on_cluster
from vaeber.batch.scores import ScoreSummary, job_requests, job_summary, job_task, records
from vaeber.data import Array, BackendName, NanPolicy, checks
from vaeber.data.arrays import is_instance
from vaeber.data.covariates import covariate_table
from vaeber.data.extras import require
from vaeber.estimate.request import ProposalName
from vaeber.vae import VAE

__all__ = ["LazyScores", "score"]

_FAN_IN = 32


class LazyScores(NamedTuple):
    """Dask collections over one task for each chunk of rows."""

    rows: Any
    """A DataFrame with the index of x, or a structured array: elbo, recon, kl and so on."""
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
    n_samples: int | None = None,
    seed: int = 0,
    *,
    covariates: Any = None,
    log_likelihood: bool = False,
    log_likelihood_samples: int | None = None,
    proposal: ProposalName = "fitted",
    tolerance: float | None = None,
    noise: Points | None = None,
    precision: Precision = "auto",
    nan_policy: NanPolicy | None = None,
    backend: BackendName = "auto",
    n_threads: int = 1,
) -> LazyScores:
    """Each row's ELBO, as `model.elbo` gives it, with a task for each chunk of rows.

    Args:
        model: With feature names, it matches a DataFrame's columns by name.
        x: A Dask array of rows, or a Dask DataFrame.
        covariates: An array for an array, or a DataFrame or Series with the partitions of x. Left
            out, they are columns of x, as in `VAE.elbo`.
        n_samples: As in `VAE.elbo`, like every other argument that is not listed here.
        log_likelihood: Add "log_likelihood" and "pareto_k", with `VAE.log_likelihood`'s `proposal`.
        log_likelihood_samples: Its `n_samples`, which turns it on too.
        n_threads: For each task. Dask runs a task on every thread of a worker, so more than one
            oversubscribes it.
    """
    dask = require("dask", "dask")
    weighted = log_likelihood, log_likelihood_samples, proposal
    requests = job_requests(model, n_samples, seed, *weighted, tolerance, noise, precision)
    task = job_task(model, requests, nan_policy, backend, checks.count(n_threads, "n_threads"))
    is_frame = is_instance(x, "dask.dataframe", "DataFrame")
    if is_frame:
        x = x.optimize()  # which can fuse partitions, and so changes the divisions
        chunks = x.to_delayed(optimize_graph=False)
    elif is_instance(x, "dask.array", "Array"):
        width = model.n_columns if covariates is None else model.n_features
        if x.ndim < 2 or math.prod(x.shape[1:]) != width:
            advice = ", or come with `covariates`" * (width > model.n_features)
            raise ValueError(f"x must be n x {width}{advice}, got shape {x.shape}")
        chunks = _row_chunks(x)
    else:
        raise TypeError(f"x must be a Dask array or DataFrame, not {type(x).__name__}")

    _check_cluster(None)
    call, pieces, summaries = delay(task), [], []
    others = [None] * len(chunks) if covariates is None else _beside(model, x, covariates, is_frame)
    for number, (chunk, own) in enumerate(zip(chunks, others, strict=True)):
        columns, summary = call(chunk, f"chunk {number} of x", 0, own)
        pieces.append(dask.delayed(_as_rows)(columns, chunk.index if is_frame else None, summary))
        summaries.append(summary)
    while len(summaries) > 1:
        starts = range(0, len(summaries), _FAN_IN)
        summaries = [dask.delayed(reduce)(add, summaries[i : i + _FAN_IN]) for i in starts]

    empty = {key: np.empty(0) for key in task.kept or ()}
    meta = _as_rows(empty, x._meta.index if is_frame else None)
    if is_frame:
        rows = dask.dataframe.from_delayed(pieces, meta, x.divisions, verify_meta=False)
    else:
        sized = zip(pieces, x.chunks[0], strict=True)
        arrays = [dask.array.from_delayed(piece, (n,), meta=meta) for piece, n in sized]
        rows = dask.array.concatenate(arrays, allow_unknown_chunksizes=True)
    return LazyScores(rows, dask.delayed(partial(job_summary, model, requests))(summaries[0]))


def _row_chunks(array: Any) -> Any:
    whole = math.prod(array.numblocks[1:]) == 1
    array = array if whole else array.rechunk(dict.fromkeys(range(1, array.ndim), -1))
    return array.to_delayed().ravel()


def _beside(model: VAE, x: Any, covariates: Any, is_frame: bool) -> Any:
    """The covariates of each chunk of x."""
    if not is_frame:
        if is_instance(covariates, "dask.dataframe", "DataFrame", "Series"):
            raise TypeError("beside a Dask array, covariates must be an array or lie in memory")
        if not is_instance(covariates, "dask.array", "Array"):
            values = covariate_table(covariates, model.n_covariates, model.covariate_names).whole()
            covariates = require("dask.array", "dask").from_array(values)
        if covariates.shape[:1] != x.shape[:1]:
            raise ValueError(
                f"x has {x.shape[0]} rows, but covariates has shape {covariates.shape}"
            )
        return _row_chunks(covariates.rechunk({0: x.chunks[0]}))
    if not is_instance(covariates, "dask.dataframe", "DataFrame", "Series"):
        raise TypeError("beside a Dask DataFrame, covariates must be one too, or a Dask Series")
    if (covariates := covariates.optimize()).divisions != x.divisions:
        raise ValueError("covariates must have the partitions of x; or join them to x as columns")
    return covariates.to_delayed(optimize_graph=False)


def _check_cluster(scheduler: Any) -> None:
    """Checks the cluster, if this scheduler or the default one is a cluster."""
    get = require("dask.base", "dask").get_scheduler(scheduler=scheduler)
    client: Any = getattr(get, "__self__", None)
    if is_instance(client, "distributed", "Client") and not client.asynchronous:
        require_on_cluster(client)


def _as_rows(columns: dict[str, Array], index: Any, summary: object = None) -> Any:
    """Taking the summary too keeps Dask from fusing the scoring into this, and so repeating it."""
    if index is None:
        return records(columns, [(name, np.float64) for name in columns])
    return require("pandas", "dask").DataFrame(columns, index=index)
