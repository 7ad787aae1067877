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
from vaeber.estimate.rarity import RARE

_FLAGS = [
    *vars(ReadOptions()),
    "checkpoint",
    "given",
    "likelihood",
    "nan_policy",
    "overwrite",
    "resume",
]
_LEAST_COST = 2  # nats: two standard deviations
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
    """Few digits bring no exponent: 100, and not 1e+02."""
    return "n/a" if math.isnan(value) else f"{float(f'{value:.{digits}g}'):.{max(digits, 6)}g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def aligned(rows: Sequence[Sequence[str]], indent: str = "  ") -> list[str]:
    """Rows of cells as lines with straight columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [indent + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def cautions(result: Mapping[str, Any]) -> Iterator[str]:
    """What a reader must know about the rows behind a result."""
    if result.get("drifted"):
        yield (
            f"These rows have drifted from the training data: {result['low_share']:.0%} score "
            f"below its median, and {result['rare_share']:.0%} below its lowest twentieth."
        )
    if result.get("preparation"):
        yield f"Values were read with {with_flags(str(InputSteps(**result['preparation'])))}."
    if result.get("n_missing"):
        yield f"Left out for a missing or infinite value: {counted(result['n_missing'], 'row')}."
    if result.get("gaps"):
        unused = "elbo" in result and not result["n_marginalized"]
        advice = " --nan-policy marginalize scores the other cells of their rows." * unused
        yield f"Missing cells: {_by_column(result['gaps'])}.{advice}"
    if result.get("n_incomplete"):
        rows = counted(result["n_incomplete"], "row")
        yield f"Left with empty cells, for a missing or infinite value: {rows}."
    if result.get("n_marginalized"):
        rows = counted(result["n_marginalized"], "row")
        yield f"Scored on the cells that they have: {rows}. Their ELBOs do not compare with others."
    if result.get("n_impossible"):
        rows = counted(result["n_impossible"], "row")
        where = _by_column(result["impossible"])
        yield f"Penalised for an unseen category or an impossible value: {rows} ({where})."
    if result.get("n_resumed"):
        yield f"Kept from the earlier run: {counted(result['n_resumed'], 'row')}."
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


def _by_column(counts: Mapping[str, int]) -> str:
    names = sorted(counts, key=counts.__getitem__, reverse=True)
    return ", ".join(f"{counts[name]:,} in {name:.60}" for name in names[:8]) + ", ..." * (
        len(names) > 8
    )


def rarity(result: Mapping[str, Any]) -> str:
    share = f"{result['rare_share']:.1%} of these rows"
    return f"Rare (p_value <= {RARE}): {share}, and {RARE:.0%} of the model's held-out rows."


def proposal_note(result: Mapping[str, Any]) -> str:
    return "fitted proposal" if result["proposal"] == "fitted" else "from the encoder, biased low"


def worst_rows(top: Sequence[Mapping[str, Any]], separator: str = "; ") -> list[list[str]]:
    """The rarest rows as a table under its header."""
    several_files = len({row["file"] for row in top}) > 1
    digits = {"elbo": 6, "kl": 4} | ({"p_value": 2} if "p_value" in top[0] else {})
    table = [["file"] * several_files + ["row", *top[0]["ids"], *digits, "costliest features"]]
    for row in top:
        first, *others = row["features"] or [None]
        least = first and max(_LEAST_COST, first["cost"] / 4)  # one bad cell also burdens others
        blamed = row["features"][:1] + [other for other in others if other["cost"] >= least]
        features = separator.join(
            f"{feature['name']} = {_cell(feature['value'])} "
            f"(expected {_cell(feature['expected'])}, {number(feature['cost'], 4)} nats)"
            for feature in blamed
        )
        place = [row["file"]] * several_files + [row["row"], *row["ids"].values()]
        table.append([*map(str, place), *(number(row[k], n) for k, n in digits.items()), features])
    return table


def _cell(value: Any) -> str:
    return (
        number(value, 4 + 3 * value.is_integer()) if isinstance(value, float) else f"{value!r:.60}"
    )
