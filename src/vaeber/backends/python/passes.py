"""Runs the encoder's or the decoder's nodes one by one, forwards and backwards, with no plan."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from vaeber.data import Array, Floats
from vaeber.model.graph import Graph
from vaeber.model.ops import OPS, Node


class Pass:
    def __init__(self, model: Graph, source: str, rows: Array, context: Array, gaps: Any = None):
        nodes, ends = model.decoder_nodes, model.terms.outputs
        if source == "x":
            nodes, ends = model.encoder_nodes, list(model.posterior)
        self.nodes, self.source, self.names = nodes, source, ends
        covariates, total = np.hsplit(context, [model.n_covariates])
        self.values = {source: rows, "covariates": covariates, "total": total, "missing": gaps}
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


def loaded(model: Graph, x: Array) -> Array:
    """The scaled rows, and a last column with what their constants differ by from the model's."""
    constants = (model.row_constants(x) - model.log_constant).astype(model.dtype)
    return np.column_stack([model.scaled(x), constants])


def encode(model: Graph, scaled: Array) -> Pass:
    """The encoder sees zeros in the gaps."""
    model.require_encoder()
    gaps = np.isnan(x := scaled[:, : model.n_features])
    return Pass(model, "x", np.where(gaps, 0, x), model.context(scaled), gaps.astype(x.dtype))


def decode(model: Graph, z: Array, scaled: Array) -> Pass:
    """Each z has the context of its row of x."""
    return Pass(model, "z", z, model.context(scaled))


def log_likelihood(model: Graph, scaled: Array, decoded: Pass) -> Floats:
    """log p(x | z) for each of some `loaded` rows."""
    cells = model.terms.log_density(scaled, decoded.outputs)
    return np.asarray(cells.sum(axis=1, dtype=np.float64) + model.log_constant + scaled[:, -1])
