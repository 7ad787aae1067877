"""Draw new rows from a model.

example:
  vaeber sample model.safetensors -n 1000 -o synthetic.csv
"""

from argparse import ArgumentParser, Namespace
from typing import Any

from vaeber.batch.conversions import sampling
from vaeber.cli import arguments as shared
from vaeber.cli.conversion import add_job, describe, run_job

__all__ = ["configure", "describe", "run"]


def configure(parser: ArgumentParser) -> None:
    add_job(parser)
    add = parser.add_argument
    add("-n", "--rows", type=int, default=1000, metavar="N", help="how many (default: 1000)")
    add("--seed", type=int, default=0, help="fixes the draws (default: 0)")
    text = "the covariates of every row, in the model's order"
    add("--given", type=float, nargs="+", default=[], metavar="VALUE", help=text)
    text = "the counts that a multinomial shares out, or that the decoder reads (default: 1)"
    add("--total", type=int, default=1, metavar="N", help=text)
    shared.add_running(parser)


def run(arguments: Namespace) -> dict[str, Any]:
    own = arguments.rows, arguments.seed, arguments.given, arguments.total
    return run_job(arguments, sampling, *own)
