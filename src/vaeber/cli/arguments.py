"""Arguments that several commands share."""

import importlib.util
import sys
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Iterator
from dataclasses import fields
from typing import Any

from vaeber.batch.inputs import Inputs
from vaeber.data.formats.options import THOUSANDS, ReadOptions
from vaeber.data.tables import Table, array_table
from vaeber.estimate.driver import progress_bar
from vaeber.model.graph import Graph


def add_data(parser: ArgumentParser, policies: bool = True) -> None:
    """The data files, how to read them, and what to run on."""
    text = ".npy, IDX, Parquet, CSV or TSV, or a folder of Parquet parts"
    parser.add_argument("data", nargs="+", metavar="DATA", help=text)
    add = parser.add_argument_group("reading data").add_argument
    repeated: dict[str, Any] = {"action": "append", "default": [], "metavar": "COLUMN"}
    add("--id", dest="ids", help="a column that names rows; repeatable", **repeated)
    add("--ignore", help="another column that is no feature; repeatable", **repeated)
    text = "a column that the networks read and do not model; repeatable"
    add("--covariate", dest="covariates", help=text, **repeated)
    add("--scale", type=float, metavar="S", help="divide every value by S, such as 255 for pixels")
    add("--binarize", type=float, metavar="T", help="then make values above T 1, and the rest 0")
    text = "further words or numbers that mean a missing value, such as -9999"
    add("--na-values", nargs="+", action="extend", default=[], metavar="VALUE", help=text)
    text = (
        "for a row with missing values: use the cells that it has (the default in fit, and for a "
        "model that was fitted to such rows), pass over it and count it (else the default), or stop"
    )
    if policies:
        add("--nan-policy", choices=("marginalize", "omit", "raise"), help=text)

    add = parser.add_argument_group("layout of text files (detected by default)").add_argument
    add("--header", action=BooleanOptionalAction, help="whether a line names the columns")
    add("--skip-rows", type=int, default=0, metavar="N", help="lines to pass over at the top")
    add("--delimiter", type=_delimiter, metavar="CHAR", help="between fields; or 'tab' or 'spaces'")
    add("--decimal", choices=(".", ","), metavar="MARK", help="the decimal mark: . or ,")
    text = "the separator in numbers such as 3,750; never detected"
    add("--thousands", choices=THOUSANDS, metavar="MARK", help=text)
    add("--encoding", default="utf-8", metavar="NAME", help="never detected (default: utf-8)")
    text = "rows of bare separators (default: keep them as missing, except at the file's end)"
    add("--empty-rows", choices=("keep", "skip"), help=text)
    add_running(parser)


def add_running(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("running").add_argument
    add("--threads", dest="n_threads", type=int, metavar="N", help="default: all available")
    add("--backend", choices=("auto", "native", "python"), default="auto", help="default: auto")
    add("--no-progress", action="store_true", help="show no progress bar on a terminal")


def add_model(parser: ArgumentParser, name: str = "model") -> None:
    parser.add_argument(name, metavar=name.upper(), help="a file from `vaeber fit` or VAE.save")


def add_draws(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("accuracy").add_argument
    text = "give each row the work that brings its error under this"
    add("--tolerance", type=float, metavar="NATS", help=text)
    text = "a budget of decoder passes for each ELBO (default: 64, or one frame)"
    add("--n-samples", type=int, metavar="L", help=text)
    text = "default: cubature where a frame fits the budget, else sobol"
    add("--noise", choices=("cubature", "sobol", "random"), help=text)
    text = "auto (the default) may move a score by 0.002 nats, for speed"
    add("--precision", choices=("auto", "full"), default="auto", help=text)
    add("--seed", type=int, default=0, help="fixes the draws (default: 0)")
    add("--log-likelihood", action="store_true", help="estimate log p(x) by importance sampling")
    text = "its draws; turns it on too (default: 512 or more, or 5000 from the encoder)"
    add("--log-likelihood-samples", type=int, metavar="K", help=text)
    text = "fitted to each row (the default), or the encoder's, as in papers; turns it on too"
    add("--proposal", choices=("fitted", "encoder"), help=text)


def add_output(parser: ArgumentParser, metavar: str, text: str, required: bool = True) -> None:
    parser.add_argument("-o", "--output", required=required, metavar=metavar, help=text)
    parser.add_argument("--overwrite", action="store_true", help="replace an existing output")


def add_resume(parser: ArgumentParser) -> None:
    text = "complete an interrupted run of the same job"
    parser.add_argument("--resume", action="store_true", help=text)


def draws(arguments: Namespace) -> dict[str, Any]:
    """The flags of `add_draws`, as keyword arguments."""
    names = "n_samples seed log_likelihood_samples tolerance noise precision"
    return {name: getattr(arguments, name) for name in names.split()} | {
        "log_likelihood": arguments.log_likelihood or arguments.proposal is not None,
        "proposal": arguments.proposal or "fitted",
    }


def picked(arguments: Namespace, names: str) -> dict[str, Any]:
    """The named flags, and those of every command, as keyword arguments."""
    return {name: getattr(arguments, name) for name in [*names.split(), "backend", "n_threads"]}


def read_options(arguments: Namespace) -> ReadOptions:
    return ReadOptions(**{f.name: getattr(arguments, f.name) for f in fields(ReadOptions)})


def open_inputs(arguments: Namespace, model: Graph | None = None, coding: Any = None) -> Inputs:
    return Inputs(arguments.data, read_options(arguments), model, arguments.nan_policy, coding)


def chunks(inputs: Inputs, arguments: Namespace) -> Iterator[Table]:
    """The rows as the Python API takes them, under a progress bar."""
    named = {source.path for source in inputs.sources if source.named}
    with progress_bar(shows_progress(arguments), inputs.n) as advance:
        for block in inputs.blocks():
            names = tuple(inputs.labels) if block.path in named else None
            yield array_table(block.x, str(inputs), names)
            advance(len(block.x))


def shows_progress(arguments: Namespace) -> bool:
    wanted = not arguments.no_progress and sys.stderr.isatty()
    return wanted and importlib.util.find_spec("tqdm") is not None


def _delimiter(text: str) -> str:
    return "\t" if text in ("tab", r"\t") else text
