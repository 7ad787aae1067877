"""Fill in the missing cells of some files.

The output has a row for each input row, in order: any --id columns, those that
the model set aside, and its features. A gap gets the value that the rest of its
row suggests, and every other cell stays as it is.

example:
  vaeber impute model.safetensors today.csv --id serial -o filled.csv
"""

from argparse import ArgumentParser, Namespace
from typing import Any

from vaeber.batch.conversions import imputing
from vaeber.cli import arguments as shared
from vaeber.cli.conversion import add_job, describe, run_job

__all__ = ["configure", "describe", "run"]


def configure(parser: ArgumentParser) -> None:
    add_job(parser)
    shared.add_data(parser, policies=False)


def run(arguments: Namespace) -> dict[str, Any]:
    return run_job(arguments, imputing, arguments.data, shared.read_options(arguments))
