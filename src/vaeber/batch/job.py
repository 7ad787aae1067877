"""A scoring job: files in, a file of scores out, in bounded memory, and resumable."""

import os
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

import vaeber
from vaeber import backends
from vaeber.backends.protocol import Points
from vaeber.batch.cluster import run_on_cluster
from vaeber.batch.inputs import Block, Inputs
from vaeber.batch.outputs import check_output, writer_for
from vaeber.batch.overlap import read_ahead, write_behind
from vaeber.batch.parts import Parts
from vaeber.batch.scores import ScoreSummary, job_requests, job_summary, job_task
from vaeber.batch.worst import MAX_TOP, Worst
from vaeber.data import BackendName, checks
from vaeber.data.files import PathLike, atomic_path
from vaeber.data.formats.options import ReadOptions
from vaeber.data.tables import array_table
from vaeber.estimate.driver import Part, progress_bar, run_tables
from vaeber.estimate.request import ProposalName, Request
from vaeber.estimate.summary import Summary
from vaeber.model import storage
from vaeber.vae import VAE, load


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
    seed: int = 0,
    top: int = 0,
    nan_policy: Literal["omit", "raise"] = "omit",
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
        n_samples: As in `VAE.elbo`, like `seed`, `tolerance`, `noise`, `backend` and `progress`.
        log_likelihood: Also estimate each row's log p(x), with `VAE.log_likelihood`'s `proposal`.
        log_likelihood_samples: Its `n_samples`, which turns it on too.
        top: How many of the lowest-scoring rows the summary lists.
        nan_policy: For a row with a missing value: "omit" gives it an empty score and a reason.
        resume: Keep the finished parts of an interrupted run of the same job.
        overwrite: Replace an existing output. An input is never replaced.
        scheduler: The address of a Dask scheduler, or a `distributed.Client`.
        n_threads: As in `VAE.elbo`. On a cluster it counts for each task, and defaults to 1.
    """
    checks.choice(nan_policy, "nan_policy", ("omit", "raise"))
    if isinstance(model, (str, os.PathLike)):
        if output is not None:
            check_output(output, [model], overwrite)
        model = load(model)
    requests = job_requests(
        model, n_samples, seed, log_likelihood, log_likelihood_samples, proposal, tolerance, noise
    )
    source = Inputs(inputs, read or ReadOptions(), model, nan_policy)
    job = Job(model, requests, source, top, backend, n_threads, progress, scheduler)
    if output is None and resume:
        raise ValueError("`resume=True` needs the output of the job that it completes")
    return job.run() if output is None else job.write(Path(output), resume, overwrite)


@dataclass
class Job:
    model: VAE
    requests: list[Request]
    inputs: Inputs
    top: int
    backend: BackendName
    n_threads: int | None
    progress: bool
    scheduler: Any = None

    def __post_init__(self) -> None:
        self.top = checks.count(self.top, "top", 0, MAX_TOP)
        # A worker runs a call on each of its threads, so by default a call takes one thread.
        threads = 1 if self.n_threads is None and self.scheduler else self.n_threads
        prepared = self.model.with_input_steps(None)  # the inputs apply the steps
        self.task = job_task(prepared, self.requests, "omit", self.backend, threads)

    def run(
        self,
        keep: Callable[[Block, Part, bool], object] = lambda *result: None,
        finished: Callable[[int, Block], Part | None] = lambda *block: None,
    ) -> ScoreSummary:
        """Scores the blocks that are not `finished`, and hands all of them to `keep` in order."""
        inputs, worst = self.inputs, Worst(self.top)
        numbered = enumerate(inputs.blocks(self.task.block_rows))
        blocks = read_ahead((block, finished(index, block)) for index, block in numbered)
        if self.scheduler is None:
            parts = ((block, done or self._run_here(block), not done) for block, done in blocks)
        else:
            parts = run_on_cluster(self.task, blocks, self.scheduler)
        summary, resumed = Summary(0, True, {}, {}), 0
        with closing(blocks), closing(parts), progress_bar(self.progress, inputs.n) as advance:
            for block, part, is_new in parts:
                keep(block, part, is_new)
                summary += part.summary
                worst.add(block, part.columns)
                resumed += 0 if is_new else len(block.x)
                advance(len(block.x))
        inputs.require_unchanged()
        top = worst.explain(self.model, inputs.labels, self.backend)
        notes = {"n_resumed": resumed, "top": top, **inputs.notes}
        return job_summary(self.model, self.requests, summary, **notes)

    def write(self, output: Path, resume: bool, overwrite: bool) -> ScoreSummary:
        """`run`, with each block saved as a part, and the parts joined at the end."""
        write, columns = writer_for(output), self.task.kept or ()
        check_output(output, self.inputs.paths, overwrite)
        for name in {*self.inputs.options.ids} & {*columns, "reason"}:
            raise ValueError(f"the id column {name!r} has the name of a column of the output")
        parts = Parts(output.resolve(), self._description(), columns)
        count, summary = 0, None

        def keep(block: Block, part: Part, is_new: bool) -> None:
            nonlocal count
            if is_new:
                start(parts.save, count, block, part, self.inputs.labels)
            count += 1

        with parts.claimed(resume, overwrite):
            try:
                with write_behind() as start:
                    summary = self.run(keep, parts.finished) if resume else self.run(keep)
                with atomic_path(output, parts.folder) as temporary:
                    write(temporary, lambda scores: read_ahead(parts.rows(count, scores)))
                    check_output(output, self.inputs.paths, overwrite)  # it may exist by now
            except BaseException as error:
                # Bad input must be edited, after which no part of this job can be used again.
                bad_input = isinstance(error, ValueError) and summary is None
                if parts.is_empty() or (bad_input and not resume):
                    parts.remove()
                elif not bad_input:
                    note = f"finished parts are in {parts.folder}: `resume=True` completes the job"
                    error.add_note(note)
                raise
            parts.remove()
        return summary

    def _run_here(self, block: Block) -> Part:
        return run_tables(
            self.task, iter([(block.first_row, array_table(block.x, str(block.path)))])
        )

    def _description(self) -> dict[str, Any]:
        backend = backends.select(self.backend)
        return {
            "vaeber version": vaeber.__version__,
            "backend or its instruction set": [backend.name, backend.describe()["instruction_set"]],
            "model": storage.digest(*storage.contents(self.model)),
            "options": [self.requests, asdict(self.inputs.options)],
            "input": self.inputs.stamps,
        }
