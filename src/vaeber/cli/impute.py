"""Fill in the missing cells of some files.

The output has the input's rows and columns, less any that you --ignore. A gap in
a feature gets the value that the rest of its row suggests. Every other cell
keeps its value, and a feature's true and false become 1 and 0.

example:
  vaeber impute model.safetensors today.csv -o filled.csv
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
