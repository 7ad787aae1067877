"""The nodes of a graph, and what an op provides."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from vaeber.data import Array, checks

MAX_CELLS = 2**28  # in one row of all nodes together, with the prior's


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
    """The weights, in the model's dtype."""
    constants: Sequence[str] = ()
    """The other tensors, in float64."""
    forward: Callable[..., Array] | None = None
    """`forward(node, *inputs)`. None for the ops that frame the two networks."""
    backward: Callable[..., Sequence[Array]] | None = None
    """`backward(node, delta, *inputs)` gives the deltas of the inputs, and for a dense layer then
    those of the parameters."""
    optional: Sequence[str] = ()
    """Constants that a node may lack."""


def require_fit(vector: Array, shape: tuple[int, ...], name: str) -> None:
    """Raises unless it broadcasts to the shape."""
    sizes = zip(vector.shape[::-1], shape[::-1], strict=False)
    if vector.ndim > len(shape) or any(size not in (1, wanted) for size, wanted in sizes):
        raise ValueError(f"{name} must fit shape {shape}, got {vector.shape}")


def size_of(node: Node, key: str, least: int = 1) -> int:
    """An attribute that is a whole number."""
    return checks.count(node.attributes[key], f"the {key} of {node.name}", least, MAX_CELLS)
