"""The `vaeber` command.

Each subcommand is a module: its docstring is its help, `configure` adds any arguments, `run` gives
a dictionary that `--json` prints, and `describe` puts that into lines for a reader.
"""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

import vaeber
from vaeber.cli import compare, demo, elbo, encode, fit, impute, info, report, sample, score
from vaeber.cli.display import as_json, printable, with_flags

_COMMANDS = (score, fit, report, impute, encode, sample, compare, elbo, demo, info)
_FAILED, _MISUSED, _INTERRUPTED, _PIPE_CLOSED = 1, 2, 130, 141


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(_MISUSED, f"{self.prog}: error: {message} (see {self.prog} --help)\n")


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command line, and gives its exit status."""
    arguments = _parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("default", RuntimeWarning)
            warnings.showwarning = lambda message, *where: _tell(f"warning: {message}")
            result = arguments.command.run(arguments)
    except KeyboardInterrupt as interrupt:
        _tell("; ".join(["interrupted", *getattr(interrupt, "__notes__", ())]))
        return _INTERRUPTED
    except Exception as error:
        if os.environ.get("VAEBER_TRACEBACK"):
            raise
        _tell(f"error: {_explain(error)}")
        return _FAILED

    lines = [as_json(result)] if arguments.json else arguments.command.describe(result)
    try:
        sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
        print("\n".join(map(printable, lines)), flush=True)
    except OSError as error:
        # Python flushes standard output again as it exits, and would complain a second time.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            return _PIPE_CLOSED
        result["error"] = f"cannot write to standard output: {_explain(error)}"
    if "error" in result:
        _tell(f"error: {result['error']}")
        return _FAILED
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="vaeber",
        description="Train variational autoencoders and score rows with them, on CPUs.",
        epilog="Scores are nats per row, and higher is better. Start with: vaeber demo",
    )
    parser.add_argument("--version", action="version", version=f"vaeber {vaeber.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in _COMMANDS:
        text = module.__doc__ or ""
        command = commands.add_parser(
            module.__name__.rpartition(".")[2],
            help=text.partition("\n")[0],
            description=text,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        command.add_argument("--json", action="store_true", help="print the result as JSON")
        command.set_defaults(command=module)
        if hasattr(module, "configure"):
            module.configure(command)
    return parser


def _explain(error: Exception) -> str:
    text = str(error) or type(error).__name__
    if isinstance(error, OSError) and error.errno:
        text = os.strerror(error.errno)
        text = f"{error.filename}: {text}" if error.filename else text
    elif not isinstance(error, (ValueError, TypeError, OSError, ImportError, ArithmeticError)):
        text = f"{type(error).__name__}: {error}"
    return "; ".join([text, *getattr(error, "__notes__", ())])


def _tell(message: str) -> None:
    print(printable("vaeber: " + with_flags(" ".join(message.splitlines()))), file=sys.stderr)
