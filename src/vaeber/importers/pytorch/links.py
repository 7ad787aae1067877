"""From what a module gives, such as a sigma or a probability, to what a family takes.

Each undoes the module's last steps where it can, since log(exp(u)) and its like lose their digits.
They take and give a vector of columns.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple

import numpy as np

from vaeber.data import Array
from vaeber.importers.pytorch.sheet import LAYERS, Cells, Sheet, Value, within
from vaeber.model.ops.elementwise import ELEMENTWISE

_CELLWISE = (*ELEMENTWISE, "affine", "prelu", "add", "multiply", "log_softmax")


class Step(NamedTuple):
    """The last step behind some columns, if they share one on single cells."""

    op: str = ""
    label: str = ""
    inputs: tuple[Array, ...] = ()
    values: dict[str, Any] = {}  # noqa: RUF012


def last_step(sheet: Sheet, columns: Array) -> Step:
    value, *others = sheet.owners(columns)
    if others or value.op not in _CELLWISE:
        return Step("" if others else value.op)
    places = columns - value.first
    tensors = {key: array[places] if array.ndim else array for key, array in value.tensors.items()}
    inputs = tuple(operand[places] for operand in value.operands)
    return Step(value.op, value.label, inputs, {**value.attributes, **tensors})


def _by_value(link: Callable[[Sheet, Array, Step], Cells]) -> Callable[[Sheet, Array], Array]:
    @wraps(link)
    @np.errstate(all="ignore")
    def each(sheet: Sheet, columns: Array) -> Array:
        result = np.empty_like(columns)
        for inside in (within(value, columns) for value in sheet.owners(columns)):
            result[inside] = link(sheet, columns[inside], last_step(sheet, columns[inside])).columns
        return result

    return each


def one_row(columns: Array) -> Cells:
    return Cells(columns, np.zeros_like(columns))


@_by_value
def log(sheet: Sheet, columns: Array, step: Step) -> Cells:
    inputs = [one_row(part) for part in step.inputs]
    match step.op:
        case "constant":
            return sheet.constant(np.log(sheet.numbers(columns)))
        case "exp":
            return inputs[0]
        case "softplus":
            return sheet.affine(sheet.function("softplus_to_logvar", inputs[0]), 0.5)
        case "sigmoid":
            return sheet.affine(sheet.function("softplus", sheet.affine(inputs[0], -1)), -1)
        case "affine" if np.all(step.values["gain"] > 0) and not step.values["shift"].any():
            return sheet.affine(one_row(log(sheet, step.inputs[0])), 1, np.log(step.values["gain"]))
        case "multiply" if any(last_step(sheet, part).op == "exp" for part in step.inputs):
            return sheet.binary("add", *(one_row(log(sheet, part)) for part in step.inputs))
    return sheet.function("log", one_row(columns))


@_by_value
def logit(sheet: Sheet, columns: Array, step: Step) -> Cells:
    if step.op == "sigmoid":
        return one_row(step.inputs[0])
    if step.op == "constant":
        return sheet.constant(-np.log(1 / sheet.numbers(columns) - 1))
    if step.op == "clip" and last_step(sheet, step.inputs[0]).op == "sigmoid":
        ends = np.clip([step.values["low"], step.values["high"]], 0, 1)
        low, high = (np.log(ends) - np.log1p(-ends)).tolist()
        return sheet.function("clip", one_row(logit(sheet, step.inputs[0])), low=low, high=high)
    rest = sheet.function("log1p", sheet.affine(one_row(columns), -1))
    return sheet.binary("add", one_row(log(sheet, columns)), sheet.affine(rest, -1))


@_by_value
def logvar(sheet: Sheet, columns: Array, step: Step) -> Cells:
    """Of a sigma."""
    if step.op == "constant":
        log_sigma = sheet.constant(np.log(np.abs(sheet.numbers(columns))))
        spread = sheet.add("copy", len(columns), [log_sigma.columns]).first + np.arange(
            len(columns)
        )
        return sheet.function("log_sigma_to_logvar", one_row(spread))
    if step.op == "sqrt":
        return one_row(log(sheet, step.inputs[0]))
    if step.op == "softplus":
        return sheet.function("softplus_to_logvar", one_row(step.inputs[0]))
    if step.op != "exp":
        return sheet.function("sigma_to_logvar", one_row(columns))
    before = last_step(sheet, step.inputs[0])
    if (
        before.op == "affine"
        and np.all(before.values["gain"] == 0.5)
        and not before.values["shift"].any()
    ):
        return one_row(before.inputs[0])
    return sheet.function("log_sigma_to_logvar", one_row(step.inputs[0]))


def unnormalised(sheet: Sheet, columns: Array, classes: int) -> Array:
    """Logits without the last steps that shift all of a column's classes alike."""

    def shared(values: Array) -> bool:
        return not np.ptp(values.reshape(-1, classes), axis=1).any()

    step = last_step(sheet, columns)
    if step.op == "log_softmax":
        places = columns - sheet.owners(columns)[0].first
        if shared(places // step.values["size"] % step.values["groups"]):
            return unnormalised(sheet, step.inputs[0], classes)
    for own, other in (step.inputs, step.inputs[::-1]) if step.op == "add" else ():
        if shared(other):
            return unnormalised(sheet, own, classes)
    return columns


def softmax_spans(sheet: Sheet, columns: Array) -> Array:
    """For each column a number for the softmax span that it ends in, or 0."""
    spans = np.zeros_like(columns)
    for value in sheet.owners(columns):
        step = last_step(sheet, own := columns[inside := within(value, columns)])
        if step.op == "log_softmax":
            place = (own - value.first) // step.values["size"] % step.values["groups"]
            spans[inside] = value.first + place
        elif step.op in ("exp", "log", "affine", "clip", "multiply", "add"):
            spans[inside] = np.max([softmax_spans(sheet, part) for part in step.inputs], axis=0)
    return spans


@np.errstate(all="ignore")
def limits(sheet: Sheet, columns: Array) -> Array:
    """The least and the most that each column can be, or NaN where its last steps do not say."""
    found = np.full((2, len(columns)), np.nan)
    for inside in (within(value, columns) for value in sheet.owners(columns)):
        op, _, inputs, values = last_step(sheet, columns[inside])
        if op == "affine":
            ends = limits(sheet, inputs[0]) * values["gain"] + values["shift"]
            found[:, inside] = np.where(values["gain"] < 0, ends[::-1], ends)
        elif op == "clip":
            least, most = limits(sheet, inputs[0])
            low, high = (
                np.nan if np.isinf(values[end]) else values[end] for end in ("low", "high")
            )
            found[:, inside] = np.fmax(least, low), np.fmin(most, high)
        elif op == "add":
            found[:, inside] = sum(limits(sheet, part) for part in inputs)
        elif op in ("exp", "softplus", "relu", "sigmoid"):
            found[:, inside] = [0], [1 if op == "sigmoid" else np.inf]
    return found


def _is_raw(sheet: Sheet, columns: Array) -> bool:
    """Whether they come from a decoder's layer with no function, and so have either sign."""
    decoded = any("layer" in value.reads for value in sheet.owners(columns))
    return decoded and last_functions(sheet, columns) == {""}


def _is_mixing(sheet: Sheet, value: Value) -> bool:
    """Whether it is a layer with nothing negative in it or in its input, as in a topic model."""
    if value.op not in LAYERS or not value.tensors["weight"].any():
        return False
    parts = value.tensors["weight"], value.tensors["bias"]
    signed = any(part.min() < 0 for part in parts)
    return not signed and bool((limits(sheet, value.operands[0])[0] >= 0).all())


def last_functions(sheet: Sheet, columns: Array) -> set[str]:
    """Those that set the range of the columns' values, with "" for a layer, which sets none."""
    found = set[str]()
    for value in sheet.owners(columns):
        step = last_step(sheet, columns[within(value, columns)])
        if step.op not in ("affine", "clip", "multiply", "add", "sum", "sum_pool", "max_pool"):
            other = "a layer that cannot be negative" * _is_mixing(sheet, value)
            found.add(step.op if step.op in (*ELEMENTWISE, "prelu") else other)
            continue
        ends = set[str]()
        for inputs in step.inputs or value.operands:  # a residual sum has its branch first
            ends |= set() if step.op == "add" and ends == {""} else last_functions(sheet, inputs)
        if step.op == "add" and "" in ends:
            ends = {""}
        if step.op == "multiply" and any(_is_raw(sheet, part) for part in step.inputs):
            is_square = np.array_equal(step.inputs[0], step.inputs[1])
            ends |= {"a product"} if is_square or ends != {""} else set()
        found |= {"clamp"} if step.op == "clip" and step.values["low"] >= 0 and "" in ends else ends
    return found
