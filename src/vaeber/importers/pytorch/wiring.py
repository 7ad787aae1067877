"""Turns the values behind a model's outputs into its nodes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from vaeber.backends.fold import fold
from vaeber.data import Array
from vaeber.importers.pytorch.sheet import Sheet, Value, within
from vaeber.model import plain
from vaeber.model.graph import frozen_nodes
from vaeber.model.ops import Node
from vaeber.model.prior import Prior
from vaeber.model.structure import structure_of


class Network:
    """The nodes of the encoder or the decoder. `sources` names the values that it starts from."""

    def __init__(self, sheet: Sheet, name: str, sources: dict[str, str], outputs: Sequence[Array]):
        self.sheet, self.name, self.nodes = sheet, name, list[Node]()
        self.names, self.made = dict[int, str](), dict[bytes, str]()

        def source(value: Value) -> str | None:
            return sources.get(
                "total" if value.reads == {"total"} and value.op == "sum" else value.op
            )

        for value in sheet.behind(outputs, lambda value: source(value) is not None):
            if start := source(value):
                self.names[value.first] = start
            elif value.op in ("x", "z", "noise"):
                raise ValueError(
                    f"the {name} reads {value.op} otherwise than through z = mu + sigma * noise, "
                    "so the module is no VAE that has a bound"
                )
            elif value.op != "constant":
                inputs = [self._node_for(columns) for columns in value.operands]
                is_copy = value.op == "copy"
                self.names[value.first] = (
                    inputs[0]
                    if is_copy
                    else self._add(value.op, inputs, value.attributes, **value.tensors)
                )
        self.outputs = [self._node_for(columns) for columns in outputs]

    def _add(self, op: str, inputs: Sequence[str], attributes: Any = (), **tensors: Any) -> str:
        name = f"{self.name}.{len(self.nodes)}"
        self.nodes.append(Node(name, op, tuple(inputs), dict(attributes), tensors))
        return name

    def _node_for(self, columns: Array) -> str:
        if (key := columns.tobytes()) not in self.made:
            self.made[key] = self._gathered(columns)
        return self.made[key]

    def _gathered(self, columns: Array) -> str:
        values = [value for value in self.sheet.owners(columns) if value.op != "constant"]
        constants, width = self.sheet.numbers(columns), len(columns)
        if not values:
            return self._add("dense", [], weight=np.zeros((0, width)), bias=constants)
        first, *others = values
        name, start = self.names[first.first], first.width
        places = np.where(within(first, columns), columns - first.first, -1)
        for value in others:
            places = np.where(within(value, columns), start + columns - value.first, places)
            name = self._add("select", [name, self.names[value.first]], columns=places)
            places, start = np.where(places < 0, -1, np.arange(width)), width
        if not others and not np.array_equal(places, np.arange(first.width)):
            name = self._add("select", [name], columns=places)
        return (
            self._add("affine", [name], gain=np.ones(()), shift=constants)
            if constants.any()
            else name
        )


def tidied(nodes: list[Node], prior: Prior) -> list[Node]:
    """Folded, in float64, and with a plain model's names if it is one."""
    nodes = list(frozen_nodes(nodes, np.float64))
    nodes, names = (
        list(frozen_nodes(fold(nodes, structure_of(nodes)[2]), np.float64)),
        dict[str, str](),
    )
    if plain.is_plain(nodes):
        return [nodes[0], *plain.write(*plain.read(nodes), prior)[1:]]
    for index, node in enumerate(nodes):
        network = node.name.partition(".")[0]
        names[node.name] = f"{network}.{index}.{node.op}" if "." in node.name else node.name
    return [
        n._replace(name=names[n.name], inputs=tuple(map(names.__getitem__, n.inputs)))
        for n in nodes
    ]
