"""Folds affine maps, such as batch-norm, and selections of columns into dense layers."""

from collections.abc import Sequence

import numpy as np

from vaeber.model.elementwise import ELEMENTWISE
from vaeber.model.ops import Node

FOLDED = ("affine", "select")
_MOST_MOVES = 100


@np.errstate(over="ignore", invalid="ignore")
def fold(nodes: Sequence[Node]) -> list[Node]:
    """Nodes that compute the same, in float64 where they change. Raises for one that cannot fold.

    An affine map joins the layer before it, or across an activation the layer after it.
    """
    made: dict[str, Node] = {}
    for node in nodes:
        made[node.name] = _folded(node, made)
    ends = {node.name for node in nodes} - {name for node in nodes for name in node.inputs}
    kept = []
    for node in reversed(made.values()):
        if node.name in ends:
            ends.update(node.inputs)
            kept.append(node)
    for node in (node for node in reversed(kept) if node.op in FOLDED):
        raise ValueError(f"{node.name} has no dense layer beside it to be folded into")
    return kept[::-1]


def _folded(node: Node, made: dict[str, Node], depth: int = 0) -> Node:
    before = made.get(node.inputs[0]) if node.inputs else None
    if before is None or depth > _MOST_MOVES:
        return node
    if (before.op, node.op) == ("affine", "dense"):
        gain, shift = before.tensors["gain"], before.tensors["shift"]
        weight = node.tensors["weight"]
        bias = node.tensors["bias"] + np.broadcast_to(shift, len(weight)) @ weight
        tensors = {"weight": gain.reshape(-1, 1) * weight, "bias": bias}
        return _folded(node._replace(inputs=before.inputs, tensors=tensors), made, depth + 1)
    if before.op == "dense" and node.op in FOLDED:
        weight, bias = before.tensors["weight"], before.tensors["bias"]
        if node.op == "select":
            columns = node.tensors["columns"].astype(np.intp)
            weight, bias = weight[:, columns], bias[columns]
        else:
            gain = node.tensors["gain"]
            weight, bias = weight * gain, bias * gain + node.tensors["shift"]
        return before._replace(name=node.name, tensors={"weight": weight, "bias": bias})
    if (before.op, node.op) == ("clip", "affine"):
        gain, shift = node.tensors["gain"], node.tensors["shift"]
        if gain.ndim or shift.ndim or not gain:
            return node
        low, high = sorted(float(end * gain + shift) for end in before.attributes.values())
        before = before._replace(attributes={"low": low, "high": high})
    elif not (before.op in ELEMENTWISE and node.op == "select"):
        return node
    # The two change places, which brings this node nearer to a layer.
    moved = node._replace(name=f"{node.name} before {before.name}", inputs=before.inputs)
    made[moved.name] = _folded(moved, made, depth + 1)
    return before._replace(name=node.name, inputs=(moved.name,))
