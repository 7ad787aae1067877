"""Ops on groups of a row's cells, the twins of csrc/ops/groups.h.

Cell j is in group j // size % groups. That covers a whole row, its consecutive parts, and the
channels of an image, alone or in groups.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from vaeber.data import Array, checks
from vaeber.model.ops.node import Node, Op, size_of

_WITHIN: dict[str, Any] = {"axis": (1, 3), "keepdims": True}


def _width(node: Node, width: int) -> int:
    groups, size = size_of(node, "groups"), size_of(node, "size")
    checks.non_negative(node.attributes.get("epsilon", 0), f"{node.name} epsilon")
    if width % (groups * size):
        raise ValueError(f"{node.name} cannot cut {width} values into {groups} groups by {size}")
    return groups if node.op == "sum" else width


def _grouped(function: Callable[..., Array]) -> Callable[..., Array]:
    """The function gets rows x pixels x groups x size, and any further attributes."""

    def flat(node: Node, *rows: Array) -> Array:
        others = dict(node.attributes)
        shape = len(rows[0]), -1, int(others.pop("groups")), int(others.pop("size"))
        return function(*(part.reshape(shape) for part in rows), **others).reshape(shape[0], -1)

    return flat


def _normalize(u: Array, epsilon: float) -> Array:
    wide = u.astype(np.float64)
    standard = (wide - wide.mean(**_WITHIN)) / np.sqrt(wide.var(**_WITHIN) + epsilon)
    return np.asarray(standard, u.dtype)


def _sum(u: Array) -> Array:
    return np.asarray(u.sum(dtype=np.float64, **_WITHIN), u.dtype)


def _log_softmax(u: Array) -> Array:
    offsets = u - u.max(**_WITHIN)
    return np.asarray(offsets - np.log(_sum(np.exp(offsets))))


_softmax_delta = _grouped(lambda delta, u: delta - np.exp(_log_softmax(u)) * _sum(delta))

GROUP_OPS = {
    "sum": Op(_width, attributes=["groups", "size"], forward=_grouped(_sum)),
    "normalize": Op(_width, attributes=["groups", "size", "epsilon"], forward=_grouped(_normalize)),
    "log_softmax": Op(
        _width,
        attributes=["groups", "size"],
        forward=_grouped(_log_softmax),
        backward=lambda node, delta, u: [_softmax_delta(node, delta, u)],
    ),
}
