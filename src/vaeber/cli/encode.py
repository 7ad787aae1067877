"""Write each row's latents.

The output has a row for each input row, in order: any --id columns, then the
means mu0, mu1, ... and the log-variances logvar0, logvar1, ... of its posterior.

example:
  vaeber encode model.safetensors today.csv --id serial -o latents.parquet
"""

from argparse import ArgumentParser, Namespace
from typing import Any

from vaeber.batch.conversions import encoding
from vaeber.cli import arguments as shared
from vaeber.cli.conversion import add_job, describe, run_job

__all__ = ["configure", "describe", "run"]


def configure(parser: ArgumentParser) -> None:
    add_job(parser)
    shared.add_data(parser)


def run(arguments: Namespace) -> dict[str, Any]:
    read = shared.read_options(arguments)
    return run_job(arguments, encoding, arguments.data, read, arguments.nan_policy)
