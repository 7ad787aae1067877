"""What `encode`, `impute` and `sample` share."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from vaeber.batch.job import Job
from vaeber.batch.outputs import check_output
from vaeber.cli import arguments as shared
from vaeber.cli.display import cautions, counted
from vaeber.vae import load


def add_job(parser: ArgumentParser) -> None:
    shared.add_model(parser)
    shared.add_output(parser, "OUT", "a .csv, .parquet or .npy file")
    shared.add_resume(parser)


def run_job(arguments: Namespace, make: Callable[..., Job], *own: Any) -> dict[str, Any]:
    check_output(arguments.output, [arguments.model], arguments.overwrite)
    job = make(load(arguments.model), *own, **shared.picked(arguments, ""))
    job = replace(job, backend=arguments.backend, progress=shared.shows_progress(arguments))
    summary, resumed, gaps = job.write(
        Path(arguments.output), arguments.resume, arguments.overwrite
    )
    counts = {"n": summary.n, "n_incomplete": summary.missing, "n_resumed": resumed}
    return {"output": arguments.output, **counts, "gaps": gaps, **job.inputs.notes}


def describe(result: dict[str, Any]) -> Iterator[str]:
    yield from cautions(result)
    yield f"Wrote {counted(result['n'], 'row')} to {result['output']}"
