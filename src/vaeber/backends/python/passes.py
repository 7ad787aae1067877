"""Runs the encoder's or the decoder's nodes one by one, forwards and backwards, with no plan."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from vaeber.data import Array, Floats
from vaeber.model.graph import Graph
from vaeber.model.ops import OPS, Node


class Pass:
    def __init__(self, model: Graph, source: str, rows: Array, context: Array):
        nodes, ends = model.decoder_nodes, model.terms.outputs
        if source == "x":
            nodes, ends = model.encoder_nodes, list(model.posterior)
        self.nodes, self.source, self.names = nodes, source, ends
        covariates, total = np.hsplit(context, [model.n_covariates])
        self.values = {source: rows, "covariates": covariates, "total": total}
        for node in nodes:
            forward: Any = OPS[node.op].forward
            self.values[node.name] = forward(node, *self._inputs(node))
        self.outputs = [self.values[name] for name in ends]

    def backward(self, output_deltas: Sequence[Array]) -> tuple[Array, Array]:
        """The gradient in the source, and the flat gradient in the parameters."""
        deltas = {name: np.zeros_like(value) for name, value in self.values.items()}
        flat = [deltas[self.source][0, :0]]
        for name, delta in zip(self.names, output_deltas, strict=True):
            deltas[name] += delta
        for node in (node for node in reversed(self.nodes) if OPS[node.op].backward):
            backward: Any = OPS[node.op].backward
            inputs = self._inputs(node)
            found = backward(node, deltas[node.name], *inputs)
            for name, delta in zip(node.inputs, found, strict=False):
                deltas[name] += delta
            flat[:0] = map(np.ravel, found[len(inputs) :])
        return deltas[self.source], np.concatenate(flat)

    def _inputs(self, node: Node) -> list[Array]:
        return [self.values[name] for name in node.inputs] or [self.values[self.source][:, :0]]


def encode(model: Graph, scaled: Array) -> Pass:
    model.require_encoder()
    return Pass(model, "x", scaled[:, : model.n_features], model.context(scaled))


def decode(model: Graph, z: Array, scaled: Array) -> Pass:
    """Each z has the context of its row of x."""
    return Pass(model, "z", z, model.context(scaled))


def log_likelihood(model: Graph, scaled: Array, decoded: Pass) -> Floats:
    """log p(x | z) for each row."""
    cells = model.terms.log_density(scaled, decoded.outputs)
    return np.asarray(cells.sum(axis=1, dtype=np.float64) + model.log_constant)
