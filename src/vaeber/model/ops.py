"""The nodes of a graph, and the table of what each op takes, gives and computes."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from vaeber.data import Array, checks
from vaeber.model.elementwise import ELEMENTWISE, Dual


class Node(NamedTuple):
    """It gives a row of values for each row of its inputs, which are the names of earlier nodes."""

    name: str
    op: str
    inputs: tuple[str, ...] = ()
    attributes: Mapping[str, Any] = {}
    tensors: Mapping[str, Array] = {}


class Op(NamedTuple):
    """`forward` and `backward` are the twins of the op's C. A node without inputs gets n x 0."""

    width: Callable[..., int]
    """`width(node, *input widths)` checks the node, and gives the length of its rows."""
    n_inputs: Sequence[int] = (1,)
    attributes: Sequence[str] = ()
    parameters: Sequence[str] = ()
    """The tensors that training changes, in the model's dtype."""
    constants: Sequence[str] = ()
    """The other tensors, in float64."""
    forward: Callable[..., Array] | None = None
    """`forward(node, *inputs)`. None for the ops that frame the two networks."""
    backward: Callable[..., Sequence[Array]] | None = None
    """`backward(node, delta, *inputs)` gives the deltas of the inputs, then of the parameters."""


def require_fit(vector: Array, shape: tuple[int, ...], name: str) -> None:
    """Raises unless it broadcasts to the shape."""
    sizes = zip(vector.shape[::-1], shape[::-1], strict=False)
    if vector.ndim > len(shape) or any(size not in (1, wanted) for size, wanted in sizes):
        raise ValueError(f"{name} must fit shape {shape}, got {vector.shape}")


def _same_width(node: Node, width: int) -> int:
    checks.non_negative(node.attributes.get("alpha", 0), f"{node.name} alpha")
    for key, vector in node.tensors.items():
        require_fit(vector, (width,), f"{'scaler' if node.name == 'x' else node.name} {key}")
    return width


def _stated_width(node: Node, *posterior: int) -> int:
    width = checks.count(node.attributes["width"], f"the width of {node.name}")
    for name, given in zip(node.inputs, posterior, strict=True):
        if given != width:
            raise ValueError(f"{name} gives {given} outputs, but there are {width} latents")
    return width


def _clip_width(node: Node, width: int) -> int:
    if not node.attributes["low"] < node.attributes["high"]:
        raise ValueError(f"{node.name} must be (low, high) with low < high")
    return width


def _dense_width(node: Node, width: int = 0) -> int:
    weight, bias = node.tensors["weight"], node.tensors["bias"]
    if weight.ndim != 2 or bias.shape != weight.shape[1:] or not bias.size:
        raise ValueError(f"{node.name} has a weight of {weight.shape} and a bias of {bias.shape}")
    if len(weight) != width:
        raise ValueError(
            f"{node.name} takes {len(weight)} inputs, but {' '.join(node.inputs) or 'nothing'} "
            f"gives {width}; check the order of the layers and their layout"
        )
    return len(bias)


def _select_width(node: Node, width: int) -> int:
    columns = node.tensors["columns"]
    whole = (columns % 1 == 0) & (columns >= 0) & (columns < width)
    if columns.ndim != 1 or not columns.size or not whole.all():
        raise ValueError(f"{node.name} must select some of the {width} outputs before it")
    return len(columns)


def _elementwise(function: Callable[..., Dual]) -> Op:
    return Op(
        _clip_width if function is ELEMENTWISE["clip"] else _same_width,
        attributes=list(inspect.signature(function).parameters)[1:],
        forward=lambda node, u: function(u, **node.attributes)[0],
        backward=lambda node, delta, u: [delta * function(u, **node.attributes)[1]],
    )


OPS = {
    "input": Op(_stated_width, [0], ["width"]),
    "divide": Op(_same_width, attributes=["scale"]),
    "binarize": Op(_same_width, attributes=["binarize"]),
    "standardize": Op(_same_width, constants=["shift", "scale"]),
    "latent": Op(_stated_width, [0, 2], ["width"], constants=["mean", "sigma", "weights"]),
    "dense": Op(
        _dense_width,
        [0, 1],
        parameters=["weight", "bias"],
        forward=lambda node, u: u @ node.tensors["weight"] + node.tensors["bias"],
        backward=lambda node, d, u: [d @ node.tensors["weight"].T, u.T @ d, d.sum(axis=0)],
    ),
    # The planner folds these two into dense layers, so they have no C.
    "affine": Op(
        _same_width,
        constants=["gain", "shift"],
        forward=lambda node, u: (u * node.tensors["gain"] + node.tensors["shift"]).astype(u.dtype),
    ),
    "select": Op(
        _select_width,
        constants=["columns"],
        forward=lambda node, u: u[:, node.tensors["columns"].astype(np.intp)],
    ),
    **{name: _elementwise(function) for name, function in ELEMENTWISE.items()},
}


def width_of(node: Node, widths: Mapping[str, int]) -> int:
    """The width of a node that may read the nodes in `widths`. Raises for any fault in it."""
    if node.op not in OPS:
        raise ValueError(f"{node.name} has the unknown op {node.op!r:.40}")
    op = OPS[node.op]
    tensors = [*op.parameters, *op.constants]
    for given, wanted in (node.attributes, op.attributes), (node.tensors, tensors):
        if set(given) != set(wanted):
            raise ValueError(f"{node.name} must have {sorted(wanted)}, not {sorted(given)!r:.80}")
    return op.width(node, *input_widths(node, op.n_inputs, widths))


def input_widths(node: Node, counts: Sequence[int], widths: Mapping[str, int]) -> list[int]:
    if len(node.inputs) not in counts:
        raise ValueError(f"{node.name} cannot take {len(node.inputs)} inputs")
    for name in (name for name in node.inputs if name not in widths):
        raise ValueError(f"{node.name} reads {name!r:.40}, which is no earlier node of its network")
    return [widths[name] for name in node.inputs]
