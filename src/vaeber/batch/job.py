"""A job: files in, a file of as many rows out, in bounded memory, and resumable."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

import vaeber
from vaeber import backends
from vaeber.batch.blocks import Block, joined
from vaeber.batch.cluster import run_on_cluster
from vaeber.batch.inputs import Inputs
from vaeber.batch.outputs import check_output, writer_for
from vaeber.batch.overlap import read_ahead, write_behind
from vaeber.batch.parts import Output, Parts
from vaeber.data import BackendName
from vaeber.data.files import atomic_path
from vaeber.data.tables import array_table
from vaeber.estimate.driver import Part, Task, progress_bar, run_tables
from vaeber.estimate.summary import Summary
from vaeber.model import storage
from vaeber.vae import VAE

Watch: TypeAlias = Callable[[Block, Part], object]


class Done(NamedTuple):
    summary: Summary
    resumed: int
    """The rows that an earlier run had finished."""
    gaps: dict[str, int]
    """The number of missing cells in each column that has any."""


@dataclass
class Job:
    model: VAE
    task: Task
    inputs: Inputs
    columns: Sequence[str]
    """Of the output, with the ids."""
    present: Callable[[Block, Part], Output]
    options: Any
    """All else that decides the output's values."""
    backend: BackendName = "auto"
    progress: bool = False
    scheduler: Any = None

    def run(
        self,
        watch: Watch,
        save: Callable[[int, Block, Part], object] = lambda *new: None,
        finished: Callable[[int, Block], Part | None] = lambda *block: None,
    ) -> Done:
        """Works on the blocks that are not `finished`, and saves them. It watches all, in order."""
        inputs, size = self.inputs, self.task.block_rows
        numbered = enumerate(joined(inputs.blocks(size), self.task.model or self.model, size))
        blocks = read_ahead((block, finished(index, block)) for index, block in numbered)
        if self.scheduler is None:
            parts = ((block, done or self._run_here(block), not done) for block, done in blocks)
        else:
            parts = run_on_cluster(self.task, blocks, self.scheduler)
        summary, resumed, gaps = Summary(0, True, {}, {}), 0, Counter[str]()
        with closing(blocks), closing(parts), progress_bar(self.progress, inputs.n) as advance:
            for index, (block, part, is_new) in enumerate(parts):
                if is_new:
                    save(index, block, part)
                watch(block, part)
                summary += part.summary
                resumed += 0 if is_new else len(block.x)
                if block.x.dtype.kind == "f":
                    gaps += inputs.counted(np.isnan(block.x))
                advance(len(block.x))
        inputs.require_unchanged()
        return Done(summary, resumed, dict(gaps))

    def write(
        self, output: Path, resume: bool, overwrite: bool, watch: Watch = lambda *seen: None
    ) -> Done:
        """`run`, with each block saved as a part, and the parts joined at the end."""
        write = writer_for(output)
        check_output(output, self.inputs.paths, overwrite)
        for name in (name for name, count in Counter(self.columns).items() if count > 1):
            raise ValueError(f"the id column {name!r} has the name of a column of the output")
        parts, count, done = Parts(output.resolve(), self._description()), 0, None

        def counted(block: Block, part: Part) -> None:
            nonlocal count
            count += 1
            watch(block, part)

        def save(index: int, block: Block, part: Part) -> None:
            start(lambda: parts.save(index, block, part.summary, self.present(block, part)))

        with parts.claimed(resume, overwrite):
            try:
                with write_behind() as start:
                    done = self.run(
                        counted, save, parts.finished if resume else lambda *block: None
                    )
                with atomic_path(output, parts.folder) as temporary:
                    write(temporary, self.columns, lambda full: read_ahead(parts.rows(count, full)))
                    check_output(output, self.inputs.paths, overwrite)  # it may exist by now
            except BaseException as error:
                # Bad input must be edited, after which no part of this job can be used again.
                bad_input = isinstance(error, ValueError) and done is None
                if parts.is_empty() or (bad_input and not resume):
                    parts.remove()
                elif not bad_input:
                    note = f"finished parts are in {parts.folder}: `resume=True` completes the job"
                    error.add_note(note)
                raise
            parts.remove()
        return done

    def _run_here(self, block: Block) -> Part:
        table = array_table(block.x, str(block.path))
        return run_tables(self.task, iter([(block.first_row, table)]))

    def _description(self) -> dict[str, Any]:
        backend = backends.select(self.backend)
        kernels = [backend.describe()[key] for key in ("instruction_set", "integer_tile")]
        return {
            "vaeber version": vaeber.__version__,
            "backend or its instruction set": [backend.name, *kernels],
            "model": storage.digest(*storage.contents(self.model)),
            "options": [self.options, asdict(self.inputs.options)],
            "input": self.inputs.stamps,
        }
