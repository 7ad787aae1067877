"""Finds the parts of a graph in a list of nodes, and refuses any list that is not one."""

from collections.abc import Sequence

from vaeber.model.families import FAMILIES
from vaeber.model.ops import Node, width_of
from vaeber.model.ops.node import MAX_CELLS, require_fit
from vaeber.model.terms import term_width

MAX_NODES = 10_000
CONTEXT = ("covariates", "total", "missing")
"""The nodes that both networks may read, but for the last, which only the encoder may. Each is
named for its op."""
_INPUT_OPS = ("input", "divide", "binarize", "columns", "standardize")


def structure_of(nodes: Sequence[Node]) -> tuple[slice, slice, dict[str, int]]:
    """Where the encoder and the decoder are, and the width of each node."""
    if len(nodes) > MAX_NODES:
        raise ValueError(f"a model may have up to {MAX_NODES:,} nodes, not {len(nodes):,}")
    names, ops = [node.name for node in nodes], [node.op for node in nodes]
    steps = ["input", *(op for op in _INPUT_OPS[1:] if op in ops)]
    x = len(steps) - 1
    if ops[: x + 1] != steps or names[x] != "x" or sum(map(ops.count, steps)) > len(steps):
        raise ValueError(f"a graph starts with the ops {_INPUT_OPS}, the last of which is named x")
    if [name for name, op in zip(names, ops, strict=True) if op == "latent"] != ["z"]:
        raise ValueError("a graph has one latent node, named z")
    context = [op for op in CONTEXT if op in ops]
    start = x + 1 + len(context)
    if not ops[x + 1 : start] == names[x + 1 : start] == context or {
        *ops[start:],
        *names[start:],
        *names[:x],
    } & {*CONTEXT}:
        raise ValueError(f"any of the nodes {CONTEXT} must follow x, and be named for their ops")
    z, end = ops.index("latent"), len(ops) - sum(map(ops.count, FAMILIES))

    widths, readable, named = (
        dict[str, int](),
        dict[str, int](),
        dict(zip(names, nodes, strict=True)),
    )
    for index, node in enumerate(nodes):
        if node.name in widths:
            raise ValueError(f"two nodes are named {node.name!r:.40}")
        if index >= end and node.op in FAMILIES:
            widths[node.name] = term_width(node, readable, named.get("".join(node.inputs[:1])))
            continue
        widths[node.name] = width_of(node, readable)
        if index <= x or index == z:  # of all so far, only the context can be read from here on
            readable = {name: readable[name] for name in CONTEXT[:-1] if name in readable}
        readable[node.name] = widths[node.name]
    for name in set(names[start:end]).difference(*(node.inputs for node in nodes)):
        raise ValueError(f"nothing reads {name}")
    if (covered := sum(widths[name] for name in names[end:])) != widths["x"]:
        raise ValueError(f"the decoder gives {covered} features, but x has {widths['x']}")
    if widths.get("missing", covered) != covered:
        raise ValueError(f"missing must have the {covered} columns of x")
    prior, m = nodes[z].tensors, widths["z"]
    if sum(widths.values()) + prior["weights"].size * m > MAX_CELLS:
        raise ValueError(f"a model's nodes and prior may have up to {MAX_CELLS:,} values a row")
    for key in ("mean", "sigma"):
        require_fit(prior[key], (prior["weights"].size, m), f"prior {key}")
    return slice(start, z), slice(z + 1, end), widths
