"""Turns each node into the kernels of csrc/ops that compute it."""

from collections.abc import Container, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from vaeber.backends import tables
from vaeber.backends.rounding import rounded
from vaeber.data import Array
from vaeber.model.graph import Graph, cost_of
from vaeber.model.ops import OPS, Node
from vaeber.model.ops.groups import GROUP_OPS
from vaeber.model.ops.windows import CONVOLUTIONS, is_depthwise, pixels, taps

_MOST_GROWTH = 3  # of a narrow convolution's products over its input, which bounds their memory


class Layer(NamedTuple):
    """What a kernel keeps."""

    weights: tuple[Array, ...] = ()
    """Inputs x outputs, and the bias."""
    constants: Array | None = None
    table: Array | None = None


class Kernel(NamedTuple):
    name: Any
    """A node's, or for a kernel that the node adds, one that no node can have."""
    op: str
    inputs: tuple[Any, ...]
    width: int
    attributes: tuple[float, ...] = ()
    layers: tuple[Layer, ...] = ()
    """Its own, and then those of its backward pass."""
    spare: int = 0
    """Columns that it needs after its own."""
    cost: int = 0
    skipped: int = 0
    """The columns of its input that it passes over."""
    rounded: bool = False
    """Whether its last layer is its first in integers."""
    shortcut: Any = None
    """A faster kernel that has no backward pass."""


class Lowering(NamedTuple):
    graph: Graph
    lanes: int
    backward: bool
    integers: Container[str] = ()
    """The nodes to round."""

    def kernels(self, nodes: Iterable[Node]) -> list[Kernel]:
        return [kernel for node in nodes for kernel in self._lowered(node)]

    def _lowered(self, node: Node) -> Iterator[Kernel]:
        op, tensors, width = node.op, node.tensors, self.graph.widths[node.name]
        values = tuple(node.attributes[key] for key in OPS[op].attributes)
        kernel = Kernel(node.name, op, node.inputs, width, cost=cost_of(node, width))
        inputs = [self.graph.widths[name] for name in node.inputs]
        if op in CONVOLUTIONS:
            yield from self._convolution(node, kernel)
        elif op == "dense":
            kernel = kernel._replace(layers=(Layer((tensors["weight"], tensors["bias"])),))
            yield self._rounded(kernel, tensors["weight"][None], np.zeros((1, 1), int), 1)
        elif op == "select":
            yield self._select(kernel, tensors["columns"].astype(np.int64), inputs)
        elif op.endswith("_pool"):
            size = width // pixels(node, "out")
            kernel = self._gather(kernel, taps(node) * size, size, inputs)
            yield kernel._replace(op="gather_max") if op == "max_pool" else kernel
        elif op in GROUP_OPS:
            spare = 2 * self._padded(int(values[0] * values[1])) + 2 * self.lanes
            yield kernel._replace(attributes=(*values[:2], inputs[0], *values[2:]), spare=spare)
        elif op == "call":
            yield kernel._replace(
                attributes=([call.name for call in self.graph.calls].index(node.name),)
            )
        elif op == "affine" and all(array.size == 1 for array in tensors.values()):
            gain, shift = tensors["gain"].item(), tensors["shift"].item()
            yield kernel._replace(op="scale_shift", attributes=(gain, shift))
        elif tensors:
            constants = np.zeros((len(tensors), self._padded(width)))
            for row, key in zip(constants, OPS[op].constants, strict=True):
                row[:width] = tensors[key]
            yield kernel._replace(layers=(Layer(constants=constants),))
        else:
            yield kernel._replace(attributes=values)

    def _padded(self, count: int) -> int:
        return tables.padded(count, self.lanes)

    def _select(self, kernel: Kernel, columns: Array, inputs: list[int]) -> Kernel:
        is_run = len(inputs) == 1 and columns[0] >= 0 and (np.diff(columns) == 1).all()
        copy = kernel._replace(op="copy", skipped=int(columns[0])) if is_run else None
        if copy and not self.backward:
            return copy
        return self._gather(kernel, columns[:, None], 1, inputs)._replace(shortcut=copy)

    def _rounded(self, kernel: Kernel, weight: Array, links: Array, count: int) -> Kernel:
        if kernel.name not in self.integers or not (whole := rounded(weight, links, self.lanes)):
            return kernel
        layer = Layer((whole.couples, whole.steps), whole.balance, whole.table)
        sizes = 0, weight.shape[1], count, (links >= 0).sum(axis=1).max()
        return kernel._replace(attributes=sizes, layers=(*kernel.layers, layer), rounded=True)

    def _gather(
        self,
        kernel: Kernel,
        sources: Array,
        size: int,
        inputs: list[int],
        start: Array | None = None,
    ) -> Kernel:
        layers = [Layer((), start, tables.gather_table(sources, size, inputs[0]))]
        for first, count in zip((0, inputs[0]), inputs if self.backward else (), strict=False):
            layers.append(Layer(table=tables.scatter_table(sources, size, first, count)))
        cost = sources.size * self._padded(size)
        return kernel._replace(op="gather", layers=tuple(layers), spare=self.lanes, cost=cost)

    def _convolution(self, node: Node, kernel: Kernel) -> Iterator[Kernel]:
        """A few output channels would leave most lanes idle. Such a layer multiplies each input
        pixel by the weights of all taps at once, and each output then sums its share of that."""
        links, count, bias = taps(node), pixels(node, "in"), node.tensors["bias"]
        weight = node.tensors["weight"].reshape(links.shape[1], -1, len(bias))
        _, depth, channels = weight.shape
        wide, used = self._padded(len(weight) * channels), np.count_nonzero(links >= 0)
        work = count * wide * depth + 2 * used * self._padded(channels)
        plain = work >= used * self._padded(channels) * depth or wide > _MOST_GROWTH * depth
        if plain or is_depthwise(weight):
            kernel = self._product(kernel, links, count, weight, bias)
            yield self._rounded(kernel, weight, links, count)
            return
        matrix = np.zeros((1, depth, wide), weight.dtype)
        matrix[0, :, : len(weight) * channels] = np.hstack(list(weight))
        products = kernel._replace(name=(node.name, "taps"), width=count * wide)
        yield self._product(products, np.arange(count)[:, None], count, matrix, np.zeros(wide))
        sources = np.where(links < 0, -1, links * wide + np.arange(len(weight)) * channels)
        summed = kernel._replace(inputs=(products.name,))
        yield self._gather(summed, sources, channels, [count * wide], np.tile(bias, len(links)))

    def _product(
        self, kernel: Kernel, links: Array, count: int, weight: Array, bias: Array
    ) -> Kernel:
        def layer(links: Array, weight: Array, bias: Array) -> Layer:
            rows = weight.diagonal(0, 1, 2)[:, None] if depthwise else weight
            table = tables.convolution_table(links, weight.shape[1], rows.shape[1])
            return Layer((rows.reshape(-1, len(bias)), bias), table=table)

        depthwise = is_depthwise(weight)
        layers = [layer(links, weight, bias)]
        if self.backward:
            layers.append(
                layer(tables.reversed_taps(links, count), weight.mT, np.zeros(weight.shape[1]))
            )
        cost = kernel.cost // len(bias) if depthwise else kernel.cost
        return kernel._replace(
            op="convolution", attributes=(depthwise,), layers=tuple(layers), cost=cost
        )
