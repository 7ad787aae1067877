"""Folds affine maps, such as batch-norm, and selections of columns into the layers beside them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from vaeber.data import Array
from vaeber.model.ops import Node
from vaeber.model.ops.elementwise import ELEMENTWISE
from vaeber.model.ops.windows import AXES, CONVOLUTIONS
from vaeber.model.structure import CONTEXT

FOLDED = ("affine", "floor", "select")
_MOST_MOVES = 100


@np.errstate(over="ignore", invalid="ignore")
def fold(nodes: Sequence[Node], widths: Mapping[str, int], undivided: int = 0) -> list[Node]:
    """Nodes that compute the same with no more work, in float64 where they change.

    A layer of up to `undivided` outputs is not cut up for its readers: narrow products waste lanes.
    """
    folder = _Folder(nodes, widths, undivided)
    for node in nodes:
        folder.add(node)
    ends, kept = {node.name for node in nodes} - folder.readers.keys(), []
    for node in reversed(folder.made.values()):
        if node.name in ends or node.op in ("input", *CONTEXT):
            ends.update(node.inputs)
            kept.append(node)
    return kept[::-1]


class _Folder:
    def __init__(self, nodes: Sequence[Node], widths: Mapping[str, int], undivided: int) -> None:
        self.undivided = undivided
        self.readers = Counter(name for node in nodes for name in node.inputs)
        self.widths, self.made, self.same = dict(widths), dict[str, Node](), dict[str, str]()

    def add(self, node: Node) -> None:
        node = node._replace(inputs=tuple(self.same.get(name, name) for name in node.inputs))
        for _ in range(_MOST_MOVES):
            before = self.made.get(node.inputs[0]) if len(node.inputs) == 1 else None
            if before is None or (joined := self._joined(before, node)) is None:
                break
            node = joined
        gain, shift = node.tensors.get("gain", 0), node.tensors.get("shift", 0)
        if node.op == "affine" and np.all(gain == 1) and not np.any(shift):
            self.same[node.name] = node.inputs[0]
            self.readers[node.inputs[0]] += self.readers[node.name] - 1
        self.made[node.name] = node

    def _joined(self, before: Node, node: Node) -> Node | None:
        """One node that does the work of both, or the two in the other order."""
        alone = self.readers[before.name] <= 1
        match before.op, node.op:
            case "affine", "affine":
                gain, shift = node.tensors["gain"], node.tensors["shift"]
                tensors = _scaled(before.tensors["gain"], before.tensors["shift"], gain, shift)
                return _with(node, before.inputs, gain=tensors[0], shift=tensors[1])
            case "affine", "dense":
                gain, shift = before.tensors["gain"], before.tensors["shift"]
                weight = node.tensors["weight"]
                bias = node.tensors["bias"] + np.broadcast_to(shift, len(weight)) @ weight
                return _with(node, before.inputs, weight=gain.reshape(-1, 1) * weight, bias=bias)
            case "dense" | "conv" | "conv_transpose", "affine" if alone:
                return _into_layer(before, node, self.widths[before.name])
            case "clip", "affine" if alone:
                gain, shift = node.tensors["gain"], node.tensors["shift"]
                if gain.ndim or shift.ndim or not gain or not self._from_dense(before):
                    return None
                low, high = sorted(float(end * gain + shift) for end in before.attributes.values())
                return self._swapped(before._replace(attributes={"low": low, "high": high}), node)
            case "select", "dense" if len(before.inputs) == 1:
                width, weight = self.widths[before.inputs[0]], node.tensors["weight"]
                if width > len(weight):
                    return None
                rows = np.zeros((width + 1, weight.shape[1]))
                np.add.at(rows, _columns(before), weight)
                return _with(node, before.inputs, weight=rows[:-1], bias=node.tensors["bias"])
            case "dense", "floor" if not before.inputs:
                bias = np.maximum(before.tensors["bias"], node.tensors["low"])
                return before._replace(name=node.name, tensors={**before.tensors, "bias": bias})
            case "select", "conv" if len(before.inputs) == 1:
                return _padded(before, node, self.widths[before.inputs[0]])
            case _, "select":
                return self._selected(before, node)
        return None

    def _selected(self, before: Node, node: Node) -> Node | None:
        columns, width = _columns(node), self.widths[before.name]
        if before.op == "select":
            return _with(node, before.inputs, columns=np.append(_columns(before), -1)[columns])
        if columns.min() < 0 or (len(columns) > width > 1):
            return None
        if before.op in CONVOLUTIONS:
            return _cropped(before, node) if self.readers[before.name] <= 1 else None
        shared = self.readers[before.name] > 1 and width <= self.undivided
        if shared or not self._from_dense(before):
            return None
        tensors = {
            k: a[..., columns] if a.shape[-1:] == (width,) else a for k, a in before.tensors.items()
        }
        before = before._replace(tensors=tensors)
        return (
            before._replace(name=node.name) if before.op == "dense" else self._swapped(before, node)
        )

    def _from_dense(self, node: Node) -> bool:
        """Whether only steps on single cells lie between a dense layer and this node."""
        for _ in range(_MOST_MOVES):
            if node.op not in (*ELEMENTWISE, "affine", "prelu") or node.inputs[0] not in self.made:
                break
            node = self.made[node.inputs[0]]
        return node.op == "dense"

    def _swapped(self, before: Node, node: Node) -> Node:
        """The two change places, which brings `node` nearer to a layer."""
        moved = node._replace(name=f"{node.name} before {before.name}", inputs=before.inputs)
        self.widths[moved.name] = self.widths[node.name]
        self.add(moved)
        return before._replace(name=node.name, inputs=(self.same.get(moved.name, moved.name),))


def _columns(select: Node) -> Array:
    return select.tensors["columns"].astype(np.intp)


def _with(node: Node, inputs: tuple[str, ...], **tensors: Any) -> Node:
    return node._replace(inputs=inputs, tensors={k: np.asarray(a) for k, a in tensors.items()})


def _scaled(weight: Array, bias: Array, gain: Array, shift: Array) -> tuple[Array, Array]:
    return weight * gain, bias * gain + shift


def _into_layer(layer: Node, affine: Node, width: int) -> Node | None:
    """None unless all pixels have the same map."""
    weight, bias = layer.tensors["weight"], layer.tensors["bias"]
    both = np.stack([np.broadcast_to(affine.tensors[key], width) for key in ("gain", "shift")])
    both = both.reshape(2, -1, len(bias))
    if (both != both[:, :1]).any():
        return None
    weight, bias = _scaled(weight, bias, *both[:, 0])
    return layer._replace(name=affine.name, tensors={"weight": weight, "bias": bias})


def _image(node: Node, side: str) -> tuple[int, ...]:
    channels = node.tensors["weight"].shape[2 if side == "in" else 3]
    return *(int(node.attributes[f"{side}_{axis}"]) for axis in AXES), channels


def _rectangle(cells: Array, shape: tuple[int, ...]) -> tuple[slice, slice] | None:
    """The part of an image that holds just these cells, in this order."""
    if not len(cells):
        return None
    y, x, _ = np.unravel_index(cells[[0, -1]], shape)
    part = slice(int(y[0]), int(y[1]) + 1), slice(int(x[0]), int(x[1]) + 1)
    return (
        part
        if np.array_equal(np.arange(np.prod(shape)).reshape(shape)[part].ravel(), cells)
        else None
    )


def _narrowed(conv: Node, side: str, part: tuple[slice, slice]) -> dict[str, Any]:
    """The attributes of a convolution with only a part of its input or output image."""
    attributes = dict(conv.attributes)
    for axis, span in zip(AXES, part, strict=True):
        strided = side == "out" and conv.op == "conv"
        attributes[f"{side}_{axis}"] = span.stop - span.start
        attributes[f"pad_{axis}"] += span.start * (-attributes[f"stride_{axis}"] if strided else 1)
    return attributes


def _cropped(conv: Node, select: Node) -> Node | None:
    part = _rectangle(_columns(select), _image(conv, "out"))
    return part and conv._replace(name=select.name, attributes=_narrowed(conv, "out", part))


def _padded(select: Node, conv: Node, width: int) -> Node | None:
    inside = np.flatnonzero(_columns(select) >= 0)
    part = _rectangle(inside, _image(conv, "in"))
    if part is None or not np.array_equal(_columns(select)[inside], np.arange(width)):
        return None
    return conv._replace(inputs=select.inputs, attributes=_narrowed(conv, "in", part))
