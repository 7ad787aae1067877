"""Results as text and as JSON."""

import json
import math
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from vaeber.batch import ReadOptions
from vaeber.data.input_steps import InputSteps
from vaeber.data.result import plain

_FLAGS = [*vars(ReadOptions()), "checkpoint", "nan_policy", "overwrite", "resume"]
_QUOTES = "'\""
_ARGUMENT = re.compile(rf"`({'|'.join(_FLAGS)})(?:=([^`]+))?`")


def as_json(result: Mapping[str, Any]) -> str:
    """Strict JSON: a value that is not finite is null."""
    loose = json.dumps(plain(result), default=str)
    return json.dumps(json.loads(loose, parse_constant=lambda _: None))


def with_flags(message: str) -> str:
    """Errors give an argument in backquotes, as Python takes it. This gives the flag for it."""

    def flag(argument: re.Match[str]) -> str:
        name = {"ids": "id", "covariates": "covariate"}.get(argument[1], argument[1])
        name, value = name.replace("_", "-"), argument[2]
        if value in (None, "True", "False"):
            return f"--{'no-' * (value == 'False')}{name}"
        return f"--{name} {shlex.quote(value[1:-1] if value[0] in _QUOTES else value)}"

    return _ARGUMENT.sub(flag, message)


def printable(line: str) -> str:
    """Text from a file cannot send control codes to a terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)


def number(value: float, digits: int = 7) -> str:
    return "n/a" if math.isnan(value) else f"{value:.{digits}g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def aligned(rows: Sequence[Sequence[str]], indent: str = "  ") -> list[str]:
    """Rows of cells as lines with straight columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [indent + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def cautions(result: Mapping[str, Any]) -> Iterator[str]:
    """What a reader must know about the rows behind a result."""
    if result.get("preparation"):
        yield f"Values were read with {with_flags(str(InputSteps(**result['preparation'])))}."
    if result.get("n_missing"):
        yield f"Left out for a missing or infinite value: {counted(result['n_missing'], 'row')}."
    if result.get("n_overflowed"):
        yield f"Overflowed to -inf (check the scale): {counted(result['n_overflowed'], 'row')}."
    if result.get("n_unreliable"):
        rows = counted(result["n_unreliable"], "row")
        yield f"Unreliable log-likelihood (a high Pareto k; more likely low than high): {rows}."
    if result.get("n_capped"):
        yield f"Capped before reaching --tolerance: {counted(result['n_capped'], 'score')}."
    if result.get("empty_rows_skipped"):
        yield f"Skipped as empty (--empty-rows): {counted(result['empty_rows_skipped'], 'row')}."
    for path, units in result.get("units", {}).items():
        yield f"Skipped as units, under the header of {path}: {', '.join(units):.80}."
    if result.get("binary") is False:
        yield "Not all values are 0 or 1, so these Bernoulli scores are no log-probabilities."


def proposal_note(result: Mapping[str, Any]) -> str:
    return "fitted proposal" if result["proposal"] == "fitted" else "from the encoder, biased low"


def worst_rows(top: Sequence[Mapping[str, Any]], separator: str = "; ") -> list[list[str]]:
    """The lowest-scoring rows as a table under its header."""
    several_files = len({row["file"] for row in top}) > 1
    table = [["file"] * several_files + ["row", *top[0]["ids"], "elbo", "kl", "costliest features"]]
    for row in top:
        features = separator.join(
            f"{feature['name']} = {number(feature['value'], 4)} "
            f"(expected {number(feature['expected'], 4)}, {number(feature['cost'], 4)} nats)"
            for feature in row["features"]
        )
        place = [row["file"]] * several_files + [row["row"], *row["ids"].values()]
        table.append([*map(str, place), number(row["elbo"], 6), number(row["kl"], 4), features])
    return table
