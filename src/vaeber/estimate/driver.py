"""The row driver: it maps a task over blocks of rows, whatever they come from.

Blocks, bad rows, progress, `check=True` and the sums over rows are handled here alone.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from vaeber.backends.protocol import Scores
from vaeber.data import Array, NanPolicy, checks
from vaeber.data.arrays import require_finite
from vaeber.data.bad_rows import Flag
from vaeber.data.covariates import covariate_table, with_covariates
from vaeber.data.extras import require
from vaeber.data.images import flattened
from vaeber.data.input_steps import Preparer
from vaeber.data.tables import Table, Tables, tables
from vaeber.estimate.summary import Summary, added
from vaeber.model.graph import Graph

Work: TypeAlias = Callable[..., Scores]
"""`work(x)` on a block of rows, or `work(x, mu, logvar)` where the caller gave those."""

_CHECKED_ROWS = 16
_POLICIES = ("raise", "propagate", "omit")
_ADVICE: dict[NanPolicy | None, str] = {
    None: "",
    "raise": " (NaN, infinite or masked); nan_policy='omit' leaves such rows out of the means",
    "marginalize": "; an infinite cell, a covariate and a part of a total cannot be left out",
}


class BackendMismatchError(ArithmeticError):
    """The native backend and the Python backend disagree about a row."""


class Check(NamedTuple):
    """The same work on the Python backend, and the columns that must agree."""

    work: Work
    keys: Sequence[str]
    tolerance: float
    nats: float = 0
    """More that a value may be off by."""


class Task(NamedTuple):
    """What to do with each block."""

    work: Work
    model: Graph | None
    block_rows: int | None
    nan_policy: NanPolicy | None
    """None refuses a missing cell, where the caller has no policy to choose."""
    averaged: Sequence[str] = ()
    """The columns whose means the summary gives."""
    with_error: Sequence[str] = ()
    """Those of them whose standard errors it gives too."""
    check: Check | None = None
    kept: Sequence[str] | None = None
    """The columns to give back; by default all."""
    failure: Callable[[int], Exception] | None = None
    """The error for the number of a row that the work flags as failed."""
    require_support: Callable[[Array, str, int], None] | None = None
    """In place of the model's."""


class Part(NamedTuple):
    """The result for some rows."""

    columns: dict[str, Array]
    summary: Summary

    def fields(self, *keys: str) -> dict[str, Any]:
        """For a result: these columns' means, the columns as KEY_per_point, and the counts."""
        per_point = {f"{key}_per_point": self.columns[key] for key in keys}
        return {key: self.summary.mean(key) for key in keys} | per_point | self.summary.counts


def checked_policy(nan_policy: NanPolicy) -> NanPolicy:
    return checks.choice(nan_policy, "nan_policy", _POLICIES)


def policy_for(model: Graph, nan_policy: NanPolicy | None, usual: NanPolicy = "raise") -> NanPolicy:
    """For a method that can marginalise, which it does by default if the model takes gaps."""
    if nan_policy is None:
        return "marginalize" if model.takes_gaps else usual
    return checks.choice(nan_policy, "nan_policy", (*_POLICIES, "marginalize"))


def model_tables(model: Graph, x: Any, name: str = "x", covariates: Any = None) -> Tables:
    """The tables of x with the model's columns, after its input steps.

    A model's covariates come from `covariates`, or else from x: by name, or as its last columns.
    """
    x, given = flattened(x, name, model.row_shape), given_covariates(model, covariates)
    if model.n_covariates and given is None:
        raw = tables_with_covariates(model, x, name)
    else:
        raw = tables(x, name, model.n_features, model.feature_names, model.coding)
    raw = _prepared(raw, prepare) if (prepare := model.preparer(name)) else raw
    return with_covariates(raw, given, getattr(x, "shape", ())) if given else raw


def given_covariates(model: Graph, covariates: Any) -> Table | None:
    if covariates is None:
        return None
    if not model.n_covariates:
        raise ValueError("this model takes no covariates")
    return covariate_table(covariates, model.n_covariates, model.covariate_names)


def tables_with_covariates(model: Graph, x: Any, name: str) -> Tables:
    features, others = model.feature_names, model.covariate_names
    refusal = ValueError(f"this model takes {model.n_covariates} covariates: pass `covariates`")
    if tuple(getattr(x, "shape", ()))[1:] == (model.n_features,):
        raise refusal
    names = features and others and (*features, *others)
    for first_row, table in tables(x, name, model.n_columns, names, model.coding):
        if table.names and not names and (features or others):
            if not others or {*others} - {*table.names}:
                raise refusal
            places = [at for at, label in enumerate(table.names) if label not in others]
            places += map(table.names.index, others)
            table = table.mapped(partial(np.take, indices=places, axis=1))
        yield first_row, table


def _prepared(raw: Tables, prepare: Preparer) -> Tables:
    for first_row, table in raw:
        yield first_row, table if table.boolean else table.mapped(prepare)
    prepare.finish()


def run(
    task: Task, x: Any, given: Sequence[Table] = (), progress: bool = False, covariates: Any = None
) -> Part:
    """The task on all rows of x, in any form that its model takes. `given` is mu and logvar."""
    assert task.model is not None
    with progress_bar(progress, getattr(x, "shape", [None])[0]) as advance:
        return run_tables(task, model_tables(task.model, x, "x", covariates), given, advance)


def run_tables(
    task: Task, sources: Tables, given: Sequence[Table] = (), advance: Any = None
) -> Part:
    """The task on tables. `advance` is told the number of rows in each finished block."""
    pieces, summary = [], None
    for first_row, table in sources:
        n = first_row + table.n
        if given and given[0].n < n:
            break
        columns: dict[str, Array] = {}
        for start, x in table.blocks(task.block_rows):
            values, more = _run_block(task, x, first_row + start, table.name, given)
            summary = more if summary is None else summary + more
            if len(x) == table.n:
                columns = values
            else:
                _store(values, columns, start, table.n)
            if advance:
                advance(len(x))
        pieces.append((table.n, columns))
    if given and given[0].n != n:
        raise ValueError(
            f"{given[0].name}/logvar must have one row per observation: "
            f"x has {n} rows and mu has {given[0].n}"
        )
    assert summary is not None
    return Part(columns if len(pieces) == 1 else _joined(pieces), summary)


def _run_block(task: Task, x: Array, first_row: int, name: str, given: Sequence[Table]) -> Any:
    inputs = [x]
    for table in given:
        inputs.append(table.take(slice(first_row, first_row + len(x))))
    scores = task.work(*inputs)
    summary = Summary(len(x), task.nan_policy == "omit", scores.sums, {})
    scored = None
    if np.count_nonzero(scores.flags):
        _refuse(task, scores.flags, inputs, first_row, [name, *(table.name for table in given)])
        scored = summary.count_flags(scores.flags, first_row)
    if task.check:
        _compare(task.check, scores, inputs, first_row)
    if task.averaged and scores.columns:
        summary.add_columns(scores.columns, scored, task.averaged, task.with_error)
    if task.kept is None:
        return scores.columns, summary
    return {key: scores.columns[key] for key in task.kept}, summary


def _refuse(task: Task, flags: Array, inputs: list[Array], first: int, names: list[str]) -> None:
    """Raises for the first row that stops the task, if there is one."""
    refused = Flag.OUTSIDE | Flag.FAILED | Flag.MISSING * (task.nan_policy in _ADVICE)
    for row in np.flatnonzero(flags & refused)[:1].tolist():
        named = list(zip(names, inputs, strict=True))
        if task.model and task.nan_policy == "marginalize":
            named[0] = names[0], np.where(task.model.lacking(inputs[0], True), inputs[0], 0)
        if task.model and task.model.n_covariates:
            x, covariates = np.hsplit(named[0][1], [task.model.n_features])
            named[:1] = (names[0], x), ("covariates", covariates)
        for name, rows in named:
            require_finite(rows[row : row + 1], name, first + row, _ADVICE.get(task.nan_policy, ""))
        if task.model:
            require_support = task.require_support or task.model.require_support
            require_support(inputs[0][row : row + 1], names[0], first + row)
        assert task.failure is not None
        raise task.failure(first + row)


def _compare(check: Check, native: Scores, inputs: list[Array], first_row: int) -> None:
    """A value sums a term of either sign for each feature, so its error does not vanish with it."""
    n, d = inputs[0].shape
    rows = sorted({(n - 1) * step // (_CHECKED_ROWS - 1) for step in range(_CHECKED_ROWS)})
    python = check.work(*(values[rows] for values in inputs))
    slack = check.tolerance * d + check.nats
    for key in check.keys:
        got, expected = native.columns[key][rows], python.columns[key]
        close = np.isclose(got, expected, check.tolerance, slack, equal_nan=True)
        for index in map(tuple, np.argwhere(~close)):
            raise BackendMismatchError(
                f"{key} of row {first_row + rows[index[0]]} is {got[index]} on the native "
                f"backend but {expected[index]} on the Python backend"
            )


def _store(values: dict[str, Array], columns: dict[str, Array], start: int, n: int) -> None:
    """A block whose rows are all missing may have no columns. Its rows stay NaN."""
    for key, block in values.items():
        if key not in columns:
            columns[key] = blank(n, block)
        columns[key][start : start + len(block)] = block


def _joined(pieces: list[tuple[int, dict[str, Array]]]) -> dict[str, Array]:
    """Frees each column's pieces once it is whole."""
    examples = {key: column[:0].copy() for _, columns in pieces for key, column in columns.items()}
    return {
        key: np.concatenate([c.pop(key) if key in c else blank(n, like) for n, c in pieces])
        for key, like in examples.items()
    }


def merged(n: int, parts: Sequence[tuple[Array, Scores]]) -> Scores:
    """From the scores of some of a block's rows each, with the numbers of those."""
    columns, flags, sums = dict[str, Array](), np.empty(n, np.uint8), dict[str, Any]()
    for rows, scores in parts:
        for key, column in scores.columns.items():
            if key not in columns:
                columns[key] = np.empty((n, *column.shape[1:]), column.dtype)
            columns[key][rows] = column
        flags[rows], sums = scores.flags, added(sums, scores.sums)
    return Scores(columns, flags, sums)


def blank(n: int, like: Array) -> Array:
    return np.full((n, *like.shape[1:]), np.nan, like.dtype)


@contextmanager
def progress_bar(shown: bool, total: int | None) -> Iterator[Callable[[int], object]]:
    """Gives a function that advances the bar by some rows."""
    if not shown:
        yield lambda rows: None
        return
    with require("tqdm.auto", "progress").tqdm(total=total, unit=" rows", unit_scale=True) as bar:
        yield bar.update
