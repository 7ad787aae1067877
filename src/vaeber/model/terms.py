"""A model's likelihood as a list of terms, each a family on a range of x's columns."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from vaeber.data import Array, Floats, Names, Random
from vaeber.data.bad_rows import Flag
from vaeber.model.families import FAMILIES, Bernoulli, Categorical, Family, Outputs
from vaeber.model.families.family import as_output
from vaeber.model.ops import Node, input_widths
from vaeber.model.ops.node import require_fit, size_of


class Support(NamedTuple):
    """What some columns may hold."""

    columns: slice
    low: float
    high: float
    fraction: int
    """The flag that a fraction raises, if any."""
    owner: str
    advice: str = ""

    @np.errstate(invalid="ignore")
    def flags(self, x: Array) -> Array:
        """Of its cells in these rows."""
        cells = x[:, self.columns]
        fractions = (abs(cells - np.rint(cells)) > 0) * np.uint8(self.fraction)
        return np.where((cells < self.low) | (cells > self.high), np.uint8(Flag.OUTSIDE), fractions)

    def require(
        self,
        x: Array,
        scaled: Array,
        name: str,
        first_row: int = 0,
        labels: Names = None,
        order: Any = None,
    ) -> None:
        """`order` has the column of x behind each scaled one, if they differ."""
        for row, place in np.argwhere(self.flags(scaled) == Flag.OUTSIDE)[:1].tolist():
            column = self.columns.start + place
            column = column if order is None else order[column]
            kind = "whole numbers" if self.fraction == Flag.OUTSIDE else "values"
            raise ValueError(
                f"{name} holds {x[row, column]} at row {first_row + row}, column {column}"
                f"{f' ({labels[column]!r})' if labels else ''}, but "
                f"{self.owner} needs {kind} in {[self.low, self.high]}{self.advice}"
            )


class Term(NamedTuple):
    family: type[Family]
    columns: slice
    inputs: tuple[str, ...]
    fixed: tuple[Array | None, ...]
    """For each of the family's outputs, its value in each column, or None if it is an input."""
    classes: int
    """Of a categorical, and else 0."""

    @property
    def width(self) -> int:
        return int(self.columns.stop - self.columns.start)

    @property
    def support(self) -> Support:
        family, (low, high) = self.family, self.family.support
        fraction = Flag.OUTSIDE if family.whole else Flag.FRACTIONAL * family.discrete
        owner, high = f"a {family.__name__} likelihood", self.classes - 1 if self.classes else high
        return Support(self.columns, low, high, fraction, owner, family.advice)

    def observed(self, compute: Callable[..., Outputs], x: Array, own: Outputs) -> Outputs:
        """`compute` on its cells of these rows, with zeros wherever those are NaN."""
        cells = x[:, self.columns]
        if not (gaps := np.isnan(cells)).any():
            return compute(cells, own)
        found = compute(np.where(gaps, 0, cells), own)
        return [np.where(gaps[..., None] if a.ndim > 2 else gaps, 0, a) for a in found]

    def of_inputs(self, each: Outputs) -> list[Array]:
        """From an array for each of the family's outputs, a matrix for each of the inputs."""
        pairs = zip(each, self.fixed, strict=True)
        return [array.reshape(len(array), -1) for array, fixed in pairs if fixed is None]


def term_width(node: Node, widths: Mapping[str, int], location: Node | None) -> int:
    """`width_of` for a node whose op is a family. It needs the node that gives its location."""
    family = FAMILIES[node.op]
    keys = {"classes"} if family is Categorical else set()
    if node.attributes.keys() != keys or node.tensors.keys() - set(family.extras):
        raise ValueError(f"{node.name} has attributes or tensors that its family does not take")
    width, *others = input_widths(node, [1 + len(family.extras) - len(node.tensors)], widths)
    for name, other in zip(node.inputs[1:], others, strict=True):
        if other != width:
            raise ValueError(f"{name} gives {other} outputs for {width} columns")
    for key, values in node.tensors.items():
        require_fit(as_output(key, values), (width,), f"the likelihood's {key}")
    size = size_of(node, "classes") if keys else width
    if family.location == "log-probabilities":
        wanted = "log_softmax", {"groups": width / size, "size": size}
        if location is None or (location.op, location.attributes) != wanted:
            raise ValueError(f"{node.name} must read a log_softmax of each {size} values")
    return width // size if keys else width


class Terms(tuple[Term, ...]):
    """Its methods take all of the decoder's outputs, in the order of `outputs`.

    `totals` is what a multinomial shares out: a column of them, or one column for each term.
    """

    @classmethod
    def of(cls, nodes: Sequence[Node], widths: Mapping[str, int], dtype: DTypeLike) -> "Terms":
        terms, first = [], 0
        for name, op, inputs, attributes, tensors in nodes:
            width, family, classes = widths[name], FAMILIES[op], int(attributes.get("classes", 0))
            values = {key: np.full(width, as_output(key, a), dtype) for key, a in tensors.items()}
            fixed = None, *map(values.get, family.extras)
            terms.append(Term(family, slice(first, first + width), inputs, fixed, classes))
            first += width
        return cls(terms)

    @property
    def outputs(self) -> list[str]:
        return [name for term in self for name in term.inputs]

    @property
    def name(self) -> str:
        return " and ".join(dict.fromkeys(term.family.name for term in self))

    @property
    def title(self) -> str:
        return " and ".join(dict.fromkeys(term.family.__name__ for term in self))

    @property
    def discrete(self) -> Array:
        """For each column."""
        return np.repeat([term.family.discrete for term in self], [term.width for term in self])

    @property
    def binary(self) -> bool:
        """Whether every cell is 0 or 1, with a logit for its location."""
        return all(term.family is Bernoulli for term in self)

    def totals(self, x: Array) -> Array:
        return np.stack([x[:, term.columns].sum(axis=1, dtype=float) for term in self], axis=1)

    def each(self, outputs: Outputs, totals: Any = None) -> Iterator[tuple[Term, Outputs]]:
        """Each term with its family's outputs, the fixed ones included."""
        remaining = iter(outputs)
        for index, term in enumerate(self):
            own = [next(remaining) if fixed is None else fixed[None] for fixed in term.fixed]
            if term.classes:
                own[0] = own[0].reshape(len(own[0]), -1, term.classes)
            if term.family.takes_total and totals is not None:
                own.append(np.broadcast_to(totals, (len(own[0]), len(self)))[:, index, None])
            yield term, own

    def cells(
        self, outputs: Outputs, compute: Callable[[Term, Outputs], Array], totals: Any = None
    ) -> Array:
        """What `compute` gives for each term, side by side."""
        parts = [compute(term, own) for term, own in self.each(outputs, totals)]
        return parts[0] if len(parts) == 1 else np.hstack(parts)

    def log_density(self, x: Array, outputs: Outputs) -> Array:
        """Of each cell, less its family's constant."""

        def compute(term: Term, own: Outputs) -> Array:
            return term.observed(lambda *both: [term.family.log_density(*both)], x, own)[0]

        return self.cells(outputs, compute)

    def gradient(self, x: Array, outputs: Outputs) -> Outputs:
        return [
            delta.astype(outputs[0].dtype, copy=False)
            for term, own in self.each(outputs)
            for delta in term.of_inputs(term.observed(term.family.gradient, x, own))
        ]

    def fisher(self, x: Array, outputs: Outputs) -> Outputs:
        return [
            weights
            for term, own in self.each(outputs)
            for weights in term.of_inputs(term.observed(term.family.fisher, x, own))
        ]

    def mean(self, outputs: Outputs, totals: Any = 1) -> Array:
        return self.cells(outputs, lambda term, own: term.family.mean(own), totals)

    def sample(self, outputs: Outputs, random: Random, totals: Any = 1) -> Array:
        return self.cells(outputs, lambda term, own: term.family.sample(own, random), totals)

    def constants(self, unit: Array | float) -> Floats:
        """For each column its family's, and for a density the Jacobian of dividing x by `unit`."""
        own = np.repeat([term.family.constant for term in self], [term.width for term in self])
        return np.asarray(own - ~self.discrete * np.log(unit))
