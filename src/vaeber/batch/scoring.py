"""The job that scores files."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from vaeber.backends.protocol import Points, Precision
from vaeber.batch.blocks import Block
from vaeber.batch.inputs import Inputs
from vaeber.batch.job import Job
from vaeber.batch.outputs import check_output
from vaeber.batch.parts import Output
from vaeber.batch.scores import ScoreSummary, job_requests, job_summary, job_task
from vaeber.batch.worst import MAX_TOP, Worst
from vaeber.data import Array, BackendName, checks
from vaeber.data.files import PathLike
from vaeber.data.formats.options import ReadOptions
from vaeber.estimate.driver import Part, policy_for
from vaeber.estimate.request import ProposalName, Request
from vaeber.vae import VAE, load

_CAUSES = ("overflow", "missing: {}", "infinite: {}", "impossible: {}", "unseen: {}")
_AFTER_REASON = ("n_observed", "p_value")


def score_files(
    model: VAE | PathLike,
    inputs: PathLike | Sequence[PathLike],
    output: PathLike | None = None,
    *,
    read: ReadOptions | None = None,
    n_samples: int | None = None,
    log_likelihood: bool = False,
    log_likelihood_samples: int | None = None,
    proposal: ProposalName = "fitted",
    tolerance: float | None = None,
    noise: Points | None = None,
    precision: Precision = "auto",
    seed: int = 0,
    top: int = 0,
    nan_policy: Literal["omit", "raise", "marginalize"] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    scheduler: Any = None,
    backend: BackendName = "auto",
    n_threads: int | None = None,
    progress: bool = False,
) -> ScoreSummary:
    """The job that `vaeber score` runs: one output row for each input row, in order.

    Args:
        model: With feature names, it matches columns by name.
        inputs: .npy, IDX, Parquet, CSV or TSV files, or folders of Parquet parts.
        output: A .csv, .parquet or .npy file, which appears whole or not at all.
        read: Id columns, the layout of text files, and input steps to replace the model's.
        n_samples: As in `VAE.elbo`, like every other argument that is not listed here.
        log_likelihood: Also estimate each row's log p(x), with `VAE.log_likelihood`'s `proposal`.
        log_likelihood_samples: Its `n_samples`, which turns it on too.
        top: How many of the rarest rows the summary lists and explains.
        nan_policy: For a row with a missing value: "omit" gives it an empty score and a reason.
            That is the default, unless the model `takes_gaps`.
        resume: Keep the finished parts of an interrupted run of the same job.
        overwrite: Replace an existing output. An input is never replaced.
        scheduler: The address of a Dask scheduler, or a `distributed.Client`.
        n_threads: As in `VAE.elbo`. On a cluster it counts for each task, and defaults to 1.
    """
    if isinstance(model, (str, os.PathLike)):
        if output is not None:
            check_output(output, [model], overwrite)
        model = load(model)
    weighted = log_likelihood, log_likelihood_samples, proposal
    requests = job_requests(model, n_samples, seed, *weighted, tolerance, noise, precision)
    if output is None and resume:
        raise ValueError("`resume=True` needs the output of the job that it completes")
    running = backend, n_threads, progress, scheduler
    scoring = Scoring(model, requests, inputs, read or ReadOptions(), nan_policy, top, *running)
    return scoring.run(None if output is None else Path(output), resume, overwrite)


class Scoring:
    def __init__(
        self,
        model: VAE,
        requests: list[Request],
        paths: Any,
        read: ReadOptions,
        nan_policy: Any,
        top: int,
        backend: BackendName,
        n_threads: int | None,
        progress: bool,
        scheduler: Any = None,
    ) -> None:
        policy = policy_for(model, nan_policy, "omit")
        checks.choice(policy, "nan_policy", ("omit", "raise", "marginalize"))
        self.inputs, self.requests = Inputs(paths, read, model, policy), requests
        self.model, self.marginal = model.with_input_steps(None), policy == "marginalize"
        self.worst = Worst(checks.count(top, "top", 0, MAX_TOP), self.model, backend, n_threads)
        # A worker runs a call on each of its threads, so by default a call takes one thread.
        threads = 1 if n_threads is None and scheduler else n_threads
        task = job_task(self.model, requests, policy, backend, threads)
        names = list(task.kept or ())
        columns = [*read.ids, *sorted([*names, "reason"], key=lambda name: name in _AFTER_REASON)]
        task = task._replace(nan_policy="omit", kept=names + ["completed"] * self.marginal)
        running = backend, progress, scheduler
        self.job = Job(
            model, task, self.inputs, columns, self._present, [requests, policy], *running
        )

    def run(
        self, output: Path | None, resume: bool = False, overwrite: bool = False, watch: Any = None
    ) -> ScoreSummary:
        """`watch` gets the scores that rank the rows, which are over all of their cells."""

        impossible, steps = Counter[str](), self.model.column_steps

        def seen(block: Block, part: Part) -> None:
            if steps and part.summary.impossible:
                impossible.update(self.inputs.counted(steps.outside(block.x)))
            columns = dict(part.columns)
            scores = columns.pop("completed", columns["elbo"])
            self.worst.add(block, scores, columns)
            if watch:
                watch(scores)

        done = self.job.write(output, resume, overwrite, seen) if output else self.job.run(seen)
        top = self.worst.explained(self.inputs.labels, self.requests[0].rule.seed)
        notes = {"n_resumed": done.resumed, "top": top, **self.inputs.notes}
        notes |= {"gaps": done.gaps, "impossible": dict(impossible)}
        return job_summary(self.model, self.requests, done.summary, **notes)

    def _present(self, block: Block, part: Part) -> Output:
        """With each row's reason: its place in `_CAUSES`, and the first column that has it."""
        x, elbo, model = block.x, part.columns["elbo"], self.model
        causes = np.where(np.isinf(elbo), 0, -1)
        if part.summary.impossible and model.column_steps:
            outside = model.column_steps.outside(x)
            column = outside[rows := np.flatnonzero(outside.any(axis=1))].argmax(axis=1)
            unseen = np.isin(column, list(model.coding.vocabularies if model.coding else ()))
            causes[rows] = len(_CAUSES) * column + 3 + unseen
        rows = np.flatnonzero(np.isnan(elbo))
        column = model.lacking(x[rows], self.marginal).argmax(axis=1)
        causes[rows] = len(_CAUSES) * column + 1 + np.isinf(x[rows, column])
        return Output(part.columns, block.ids, *_reasons(causes, self.inputs.labels))


def _reasons(causes: Array, labels: Sequence[str]) -> tuple[Array, Array]:
    distinct, places = np.unique(causes[rows := np.flatnonzero(causes >= 0)], return_inverse=True)
    pairs = (divmod(code, len(_CAUSES)) for code in distinct.tolist())
    codes = np.zeros(len(causes), np.min_scalar_type(len(distinct)))
    codes[rows] = places + 1
    return np.array(["", *(_CAUSES[k].format(labels[column][:60]) for column, k in pairs)]), codes
