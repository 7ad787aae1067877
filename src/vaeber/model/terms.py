"""A model's likelihood as a list of terms, each a family on a range of x's columns."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from vaeber.data import Array, Random
from vaeber.model.families import FAMILIES, Family, Outputs, ScaleFamily
from vaeber.model.frozen import positive_array
from vaeber.model.ops import Node, input_widths, require_fit


class Term(NamedTuple):
    family: type[Family]
    columns: slice
    inputs: tuple[str, ...]
    fixed: Array | None
    """The logvar of each column, where the family has a scale and the decoder gives none."""


def term_width(node: Node, widths: Mapping[str, int]) -> int:
    """`width_of` for a node whose op is a family."""
    has_scale = issubclass(FAMILIES[node.op], ScaleFamily)
    if node.attributes or node.tensors.keys() - ({"scale"} if has_scale else set()):
        raise ValueError(f"{node.name} has attributes or tensors that its family does not take")
    width, *others = input_widths(node, [1 + has_scale - len(node.tensors)], widths)
    if others not in ([], [width]):
        raise ValueError(f"{node.inputs[1]} gives {others[0]} outputs for {width} columns")
    for scale in node.tensors.values():
        require_fit(positive_array(scale, "scale"), (width,), "the likelihood's scale")
    return width


class Terms(tuple[Term, ...]):
    """Its methods take all of the decoder's outputs, in the order of `outputs`."""

    @classmethod
    def of(cls, nodes: Sequence[Node], widths: Mapping[str, int], dtype: DTypeLike) -> "Terms":
        terms, first = [], 0
        for node in nodes:
            width, scale = widths[node.name], node.tensors.get("scale")
            fixed = None if scale is None else np.full(width, 2 * np.log(scale), dtype)
            terms.append(Term(FAMILIES[node.op], slice(first, first + width), node.inputs, fixed))
            first += width
        return cls(terms)

    @property
    def outputs(self) -> list[str]:
        return [name for term in self for name in term.inputs]

    @property
    def name(self) -> str:
        return " and ".join(dict.fromkeys(term.family.name for term in self))

    @property
    def discrete(self) -> bool:
        return all(term.family.discrete for term in self)

    @property
    def binary(self) -> bool:
        """Whether every cell is 0 or 1, with a logit for its location."""
        return self.discrete and all(term.family.support == (0, 1) for term in self)

    def fixed(self, dtype: DTypeLike) -> Array:
        """The fixed logvar of every column, or 0."""
        logvars = np.zeros(self[-1].columns.stop, dtype)
        for term in self:
            logvars[term.columns] = 0 if term.fixed is None else term.fixed
        return logvars

    def each(self, outputs: Outputs) -> Iterator[tuple[Term, Outputs]]:
        """Each term with its family's outputs, a fixed one included."""
        remaining = iter(outputs)
        for term in self:
            own = [next(remaining) for _ in term.inputs]
            yield term, own if term.fixed is None else [*own, term.fixed[None]]

    def cells(self, outputs: Outputs, compute: Callable[[Term, Outputs], Array]) -> Array:
        """What `compute` gives for each term, side by side."""
        parts = [compute(term, own) for term, own in self.each(outputs)]
        return parts[0] if len(parts) == 1 else np.hstack(parts)

    def log_density(self, x: Array, outputs: Outputs) -> Array:
        """Of each cell, less its family's constant."""
        return self.cells(outputs, lambda t, own: t.family.log_density(x[:, t.columns], own))

    def gradient(self, x: Array, outputs: Outputs) -> Outputs:
        return [
            delta
            for term, own in self.each(outputs)
            for delta in term.family.gradient(x[:, term.columns], own)[: len(term.inputs)]
        ]

    def mean(self, outputs: Outputs) -> Array:
        return self.cells(outputs, lambda term, own: term.family.mean(own))

    def sample(self, outputs: Outputs, random: Random) -> Array:
        return self.cells(outputs, lambda term, own: term.family.sample(own, random))

    def outside(self, x: Array) -> Array:
        """Whether each cell is outside its family's support."""
        outside = np.zeros(x.shape, bool)
        for family, columns, *_ in self:
            if family.support != Family.support:
                low, high = family.support
                outside[:, columns] = (x[:, columns] < low) | (x[:, columns] > high)
        return outside

    def log_constant(self, unit: Array | float) -> float:
        """The families' constants, and for densities the Jacobian of dividing x by `unit`."""
        logs = np.log(np.full(self[-1].columns.stop, unit))
        terms = ((family, logs[columns]) for family, columns, *_ in self)
        return sum(len(u) * f.constant - (not f.discrete) * float(u.sum()) for f, u in terms)
