"""What a forward pass has computed, as values whose columns are numbered in one series.

A tensor is then an array of column numbers. Moving its cells about makes no value, and a function
of single cells keeps the order of its input's columns, so a graph gets no needless transpose.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from vaeber.data import Array

LAYERS = ("dense", "conv", "conv_transpose")


class UnsupportedError(Exception):
    """A call that no node describes. The text, if any, follows the call's name in a message."""


@dataclass(frozen=True)
class Cells:
    """For each cell of a tensor, its column, and its row of the probe, or -1 for a constant.

    Where each of n rows draws several z, the rows of draw k are numbered from k n on.
    """

    columns: Array
    rows: Array

    def moved(self, move: Callable[[Array], Array]) -> "Cells":
        return Cells(move(np.asarray(self.columns)), move(np.asarray(self.rows)))

    def __getitem__(self, index: Any) -> "Cells":
        return self.moved(lambda part: part[index])


class Value(NamedTuple):
    op: str
    first: int
    width: int
    label: str
    operands: Sequence[Array]
    """The columns of each input."""
    attributes: Mapping[str, Any]
    tensors: Mapping[str, Any]
    reads: frozenset[str]
    """Which of "x", "z", "covariates" and "total" it depends on, and "layer" if on a layer of z.

    A refused value is "unsure" if it may be on its way to z, and a "sample" if it is random or
    rounded."""
    refused: tuple[str, ...]
    """The unsupported calls that it depends on."""


class Sheet:
    def __init__(self, n: int) -> None:
        self.n, self.label, self.values, self.firsts = n, "", list[Value](), [1]
        self.classes = dict[int, int]()  # of the columns that are used as labels

    def add(
        self,
        op: str,
        width: int,
        operands: Sequence[Array] = (),
        attributes: Any = (),
        **tensors: Any,
    ) -> Value:
        sources = [value for columns in operands for value in self.owners(columns)]
        if op not in ("refused", "z") and any(value.op == "noise" for value in sources):
            raise UnsupportedError("of noise, other than in mu + sigma * noise")
        reads = frozenset[str]().union(*(value.reads for value in sources))
        if op in ("x", "z", "covariates") or tensors.pop("is_total", False):
            reads = frozenset(["total" if op == "sum" else op])
        reads |= tensors.pop("marks", set())
        if "unsure" in reads:  # mu and sigma may still be joining it
            reads -= {"x"}
        if "z" in reads and op in (*LAYERS, "refused"):
            reads |= {"layer"}
        refused = [call for value in sources for call in value.refused] + tensors.pop("calls", [])
        own = self.label, operands, dict(attributes), tensors, reads, tuple(dict.fromkeys(refused))
        self.values.append(Value(op, self.firsts[-1], width, *own))
        self.firsts.append(self.firsts[-1] + width)
        return self.values[-1]

    def source(self, op: str, shape: Sequence[int]) -> Cells:
        width = int(np.prod(shape[1:]))
        rows, places = np.divmod(np.arange(shape[0] * width).reshape(shape), width)
        return Cells(self.add(op, width).first + places, rows)

    def constant(self, values: Any) -> Cells:
        distinct, places = np.unique(np.asarray(values, np.float64), return_inverse=True)
        columns = self.add("constant", len(distinct), values=distinct).first + places
        return Cells(np.reshape(columns, np.shape(values)), np.full(np.shape(values), -1))

    def owners(self, columns: Array) -> list[Value]:
        if not columns.size:
            return []
        ends = np.searchsorted(self.firsts, [columns.min(), columns.max()], "right")
        places = ends if ends[0] == ends[1] else np.searchsorted(self.firsts, columns, "right")
        return [self.values[place - 1] for place in np.unique(places)]

    def behind(
        self, outputs: Sequence[Array], is_source: Callable[[Value], bool] = lambda value: False
    ) -> list[Value]:
        """The values that these columns depend on, in order, as far back as the sources."""
        needed = {value.first for columns in outputs for value in self.owners(columns)}
        for value in reversed(self.values):
            if value.first in needed and not is_source(value):
                needed |= {v.first for columns in value.operands for v in self.owners(columns)}
        return [value for value in self.values if value.first in needed]

    def numbers(self, columns: Array) -> Array:
        """Of the constant ones, and zeros for the others."""
        numbers = np.zeros(columns.shape)
        for value in (value for value in self.owners(columns) if value.op == "constant"):
            inside = within(value, columns)
            numbers[inside] = value.tensors["values"][columns[inside] - value.first]
        return numbers

    def is_constant(self, cells: Cells) -> bool:
        return all(value.op == "constant" for value in self.owners(cells.columns))

    def function(self, op: str, cells: Cells, **attributes: float) -> Cells:
        (pattern,), which, rows = self._entries(cells[..., None])
        first = self.add(op, len(pattern), [pattern.ravel()], attributes).first
        return Cells(first + which, rows)

    def with_constants(self, op: str, cells: Cells, **constants: Any) -> Cells:
        """An op with a number for each cell, such as an affine map."""
        cells, *others = broadcast(cells, *map(self.constant, constants.values()))
        (pattern, *own), which, rows = self._entries(*(c[..., None] for c in (cells, *others)))
        numbers = [self.numbers(columns.ravel()) for columns in own]
        tensors = [np.asarray(v[0]) if (v == v[0]).all() else v for v in numbers]
        named = dict(zip(constants, tensors, strict=True))
        return Cells(self.add(op, len(pattern), [pattern.ravel()], **named).first + which, rows)

    def affine(self, cells: Cells, gain: Any = 1.0, shift: Any = 0.0) -> Cells:
        if self.is_constant(cells):
            return self.constant(self.numbers(cells.columns) * gain + shift)
        if np.all(gain == 1) and not np.any(shift):
            return broadcast(cells, self.constant(gain + shift))[0]
        return self.with_constants("affine", cells, gain=gain, shift=shift)

    def binary(self, op: str, *pair: Cells) -> Cells:
        """The "add" or the "multiply" of two, in the order of the one with more columns, or else
        of the later one: in a residual sum, that has a convolution's order."""
        for cells, other in pair, pair[::-1]:
            if self.is_constant(other):
                key = "shift" if op == "add" else "gain"
                return self.affine(cells, **{key: self.numbers(other.columns)})
        ordered = sorted(pair, key=lambda c: (-len(np.unique(c.columns)), -c.columns.max()))
        patterns, which, rows = self._entries(*(c[..., None] for c in broadcast(*ordered)))
        operands = [pattern.ravel() for pattern in patterns]
        return Cells(self.add(op, len(operands[0]), operands).first + which, rows)

    def layer(self, cells: Cells, outputs: int, make: Callable[[int], Any]) -> Cells:
        """An op from the last axis to `outputs` cells. `make` gives its name, attributes and
        tensors, from the number of such runs in a row."""
        (pattern,), which, rows = self._entries(cells)
        op, attributes, tensors = make(len(pattern))
        first = self.add(op, len(pattern) * outputs, [pattern.ravel()], attributes, **tensors).first
        columns = first + which[..., None] * outputs + np.arange(outputs)
        return Cells(columns, np.broadcast_to(rows[..., None], columns.shape))

    def grouped(self, op: str, cells: Cells, axes: Sequence[int], **attributes: float) -> Cells:
        """An op within each group that these axes span. A sum keeps them, with the length 1."""
        axes = sorted(axis % max(1, cells.rows.ndim) for axis in axes)
        last = range(-len(axes), 0)
        cells = cells.moved(lambda part: np.moveaxis(np.atleast_1d(part), axes, last))
        shape = cells.rows.shape
        outer = shape[: len(shape) - len(axes)]
        (pattern,), which, rows = self._entries(cells.moved(lambda part: part.reshape(*outer, -1)))
        (groups, size), order = pattern.shape, np.argsort(pattern, axis=None, kind="stable")
        run = int(np.argmax(np.r_[order // size, -1] != order[0] // size))
        if np.array_equal(order // size, np.arange(order.size) // run % groups) and not size % run:
            size = run
        else:
            order = np.arange(order.size)
        operand, (source, *others) = pattern.ravel()[order], self.owners(pattern)
        total = op == "sum" and groups == 1 and source.op == "x" and not others
        total = total and np.array_equal(operand, source.first + np.arange(source.width))
        attributes |= {"groups": groups, "size": size}
        width = groups if op == "sum" else order.size
        first = self.add(op, width, [operand], attributes, is_total=total).first
        places = np.arange(groups) if op == "sum" else np.argsort(order).reshape(groups, -1)
        columns = (first + places[which]).reshape(
            (*outer, *[1] * len(axes)) if op == "sum" else shape
        )
        rows = np.broadcast_to(rows.reshape(*outer, *[1] * len(axes)), columns.shape)
        return Cells(columns, rows).moved(lambda part: np.moveaxis(part, last, axes))

    def _entries(self, *operands: Cells) -> tuple[list[Array], Array, Array]:
        """An entry is a run along the last axis of all operands. Gives their distinct patterns of
        columns, and for each entry its pattern and its row."""
        columns = np.concatenate([cells.columns for cells in operands], axis=-1)
        rows = np.concatenate([cells.rows for cells in operands], axis=-1)
        own = rows.max(axis=-1, keepdims=True)
        if ((rows >= 0) & (rows != own) & (rows != own % self.n)).any():
            raise UnsupportedError("across rows")
        columns = columns.reshape(-1, columns.shape[-1])
        mixers = np.random.default_rng(0).integers(2**62, size=columns.shape[1]) * 2 + 1
        _, firsts, which = np.unique(columns @ mixers, return_index=True, return_inverse=True)
        order = np.lexsort(columns[firsts][:, [-1, 0]].T)
        patterns = np.hsplit(columns[firsts[order]], len(operands))
        return patterns, np.argsort(order)[which].reshape(own.shape[:-1]), own[..., 0]


def within(value: Value, columns: Array) -> Array:
    return np.asarray((columns >= value.first) & (columns < value.first + value.width))


def broadcast(*tensors: Cells) -> list[Cells]:
    shape = np.broadcast_shapes(*(cells.rows.shape for cells in tensors))
    return [cells.moved(lambda part: np.broadcast_to(part, shape)) for cells in tensors]
