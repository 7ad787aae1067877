"""Splits a list of nodes into the parts of a graph, and refuses any list that is not one."""

from collections import Counter
from collections.abc import Sequence
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from vaeber.model.families import FAMILIES
from vaeber.model.ops import OPS, Node, require_fit, width_of
from vaeber.model.terms import term_width

MAX_NODES = 10_000
MAX_CELLS = 2**28  # in one row of all nodes together, with the prior's
_INPUT_OPS = ("input", "divide", "binarize", "standardize")


class Structure(NamedTuple):
    inputs: Sequence[Node]
    """x and its steps. The last is what the encoder reads and the likelihood models."""
    encoder: Sequence[Node]
    latent: Node
    decoder: Sequence[Node]
    terms: Sequence[Node]
    widths: dict[str, int]
    dtype: np.dtype[Any]


def structure_of(nodes: Sequence[Node]) -> Structure:
    ops = [node.op for node in nodes]
    if len(nodes) > MAX_NODES:
        raise ValueError(f"a model may have up to {MAX_NODES:,} nodes, not {len(nodes):,}")
    for name, count in Counter(node.name for node in nodes).items():
        if count > 1:
            raise ValueError(f"two nodes are named {name!r:.40}")
    first = len(list(takewhile(_INPUT_OPS.__contains__, ops)))
    if ops[:1] != ["input"] or ops[:first] != [op for op in _INPUT_OPS if op in ops]:
        raise ValueError(f"a graph starts with its input steps, in the order {_INPUT_OPS}")
    if ops.count("latent") != 1:
        raise ValueError("a graph needs one latent node")
    middle, last = (
        ops.index("latent"),
        len(ops) - len(list(takewhile(FAMILIES.__contains__, ops[::-1]))),
    )

    # The encoder can read only the last input step, and the decoder only z.
    widths: dict[str, int] = {}
    readable: dict[str, int] = {}
    for index, node in enumerate(nodes):
        widths[node.name] = (term_width if index >= last else width_of)(node, readable)
        if index < first or index == middle:
            readable.clear()
        if index < last:
            readable[node.name] = widths[node.name]

    read = {name for node in nodes for name in node.inputs}
    for node in nodes[first:last]:
        if node.name not in read:
            raise ValueError(f"nothing reads {node.name}")
    d, covered = widths[nodes[0].name], sum(widths[node.name] for node in nodes[last:])
    if covered != d:
        raise ValueError(f"the decoder gives {covered} features, but the encoder takes {d}")
    latent, encoder, decoder = nodes[middle], nodes[first:middle], nodes[middle + 1 : last]
    prior_shape = latent.tensors["weights"].size, widths[latent.name]
    if sum(widths.values()) + prior_shape[0] * prior_shape[1] > MAX_CELLS:
        raise ValueError(f"a model's nodes and prior may have up to {MAX_CELLS:,} values a row")
    for key in ("mean", "sigma"):
        require_fit(latent.tensors[key], prior_shape, f"prior {key}")
    dtype = _dtype([*decoder, *encoder])
    return Structure(nodes[:first], encoder, latent, decoder, nodes[last:], widths, dtype)


def _dtype(nodes: Sequence[Node]) -> np.dtype[Any]:
    named = [(n.name, n.tensors[key].dtype) for n in nodes for key in OPS[n.op].parameters]
    if not named:
        raise ValueError("a model needs a layer with weights")
    for name, dtype in named:
        if dtype != named[0][1]:
            raise ValueError(f"{name} is {dtype}, but {named[0][0]} is {named[0][1]}")
    return np.dtype(named[0][1])
