"""What depends on what in a graph, and so needs a backward pass."""

from collections.abc import Iterable
from typing import Any

from vaeber.backends.protocol import Gradients
from vaeber.model.graph import Graph
from vaeber.model.ops import OPS


def reached(steps: Iterable[Any], names: set[str]) -> set[str]:
    """These names, and those of the nodes or kernels that depend on them."""
    for step in steps:
        if not names.isdisjoint(step.inputs):
            names.add(step.name)
    return names


def require_backward(model: Graph, gradients: Gradients) -> None:
    """Raises unless a learner can be made for it."""
    nodes = model.decoder_nodes
    if gradients == "parameters":
        nodes = (*model.encoder_nodes, *nodes)
    weighted = {n.name for n in nodes if OPS[n.op].parameters and gradients == "parameters"}
    moved = reached(nodes, {"z", *weighted})
    for name, op, *_ in (node for node in nodes if node.name in moved):
        if op == "call":
            raise ValueError("a model from VAE.from_functions has no gradient")
        if OPS[op].backward is None:
            raise ValueError(f"{name} has no gradient: {op!r} has no backward pass")
        if name in weighted and op != "dense":
            raise ValueError(
                f"{name} cannot be trained: {op!r} has no backward pass to its weights"
            )
