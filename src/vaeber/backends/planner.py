"""Packs a graph's kernels into the programs that the C core runs. csrc/vaeber.h has their terms."""

from collections.abc import Callable, Collection
from struct import pack
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from vaeber.backends.lowering import Kernel, Lowering
from vaeber.backends.protocol import Gradients
from vaeber.backends.reach import reached
from vaeber.backends.stages import MAX_FUNCTIONS, Stage, fuse, place
from vaeber.backends.tables import padded
from vaeber.data import Array
from vaeber.model.graph import Graph

# As in csrc/vaeber.h.
_MAX_INPUTS, _MAX_OUTPUTS, _MAX_ATTRIBUTES = 2, 3, 4
_SKIP, _SET, _ADD = range(3)
_SUM, _IS_GAP, _ROW_NOTES = 0, -1, 2
_ELEMENT_COST = 40

Find: TypeAlias = Callable[[str], int]


class Plan(NamedTuple):
    """The arrays of a vb_plan. The first six hold its structs."""

    sizes: bytes
    stages: bytes
    programs: bytes
    layers: bytes
    ranges: bytes
    terms: bytes
    constants: Array
    tables: Array
    fixed: Array
    weights: Array | None
    """None where they are the model's own, so that the plan serves it with any parameters."""


class _Network(NamedTuple):
    sources: dict[str, int]
    """The columns of what it starts from, which are the first `width`."""
    width: int
    inner: list[Stage]
    outputs: list[Stage]


def plan(
    graph: Graph,
    gradients: Gradients,
    lanes: int,
    strip_width: int,
    find: Find,
    integers: Collection[str] = (),
) -> Plan:
    """`integers` names the nodes to round."""
    learns, d, m = gradients == "parameters", graph.n_features, graph.latent_dim
    encoder = Lowering(graph, lanes, learns).kernels(graph.encoder_nodes)
    backward = bool(gradients or integers)
    decoder = Lowering(graph, lanes, backward, integers).kernels(graph.decoder_nodes)
    ranges, terms, row_width = _row(graph, find)
    kernels, after_z = encoder + decoder, padded(m, lanes)
    starts = {k.inputs[0] for k in decoder if k.name in integers} or {"z"}
    moved = reached(kernels, starts | {k.name for k in kernels if k.op == "dense" and learns})

    def network(source: str, kept: bool) -> _Network:
        own, ends, context, width = {
            "x": (encoder, graph.posterior, d, row_width),
            "z": (decoder, graph.terms.outputs, after_z, after_z + graph.n_context),
        }[source]
        own = own if kept else [kernel.shortcut or kernel for kernel in own]
        sources = {source: 0, "covariates": context, "total": context + graph.n_covariates}
        sources["missing"] = context + graph.n_context
        return _Network(sources, width, *fuse(own, ends, graph.widths))

    layers, first_layer = list[bytes](), dict[str, int]()
    constants, tables, weights = _Store(graph.dtype), _Store(np.int32), _Store(graph.dtype)
    for kernel in (kernel for kernel in kernels if kernel.layers):
        first_layer[kernel.name] = len(layers)
        passes_back = backward and kernel.op == "dense" and not moved.isdisjoint(kernel.inputs)
        for layer in kernel.layers:
            shape = layer.weights[0].shape if layer.weights else (0, 0)
            places = constants.add(layer.constants), tables.add(layer.table)
            layers.append(pack("5q", *shape, passes_back, *places))
            passes_back = False
            weights.parts += layer.weights
    programs = _Programs(find, lanes, first_layer, reached(decoder, {"z"}), moved, [], [])
    for source, strip in ("x", 0), ("z", 0), ("z", strip_width):
        programs.add(network(source, False), strip, kept=False)
    for source, wanted in ("x", learns), ("z", backward):
        programs.add(network(source, True) if wanted else _Network({}, m, [], []), 0, kept=True)

    fixed = np.zeros((_MAX_OUTPUTS - 1, d), graph.dtype)
    for term in graph.terms:
        for row, values in zip(fixed, term.fixed[1:], strict=False):
            row[term.columns] = 0 if values is None else values
    block = int(min((node.attributes["rows"] for node in graph.calls), default=0))
    counts = len(layers), len(ranges), len(terms), constants.size, tables.size
    sizes = pack("11q", d, graph.n_covariates, graph.n_context, row_width, m, block, *counts)
    structs: Any = map(b"".join, (programs.stages, programs.headers, layers, ranges, terms))
    own = weights.joined() if any(k.op == "convolution" or k.rounded for k in kernels) else None
    return Plan._make([sizes, *structs, constants.joined(), tables.joined(), fixed, own])


class _Programs(NamedTuple):
    find: Find
    lanes: int
    first_layer: dict[str, int]
    varying: set[str]
    """The values that depend on z."""
    moved: set[str]
    """Those that need a delta."""
    headers: list[bytes]
    stages: list[bytes]

    def add(self, network: _Network, strip: int, kept: bool) -> None:
        sources, width, inner, outputs = network
        columns, size, front = place(width, inner, outputs, self.lanes, strip, kept)
        columns, stages = columns | sources, [*inner, *outputs]
        cost = sum(stage.op.cost + _ELEMENT_COST * stage.op.width for stage in stages)
        counts = len(self.stages), len(stages), len(outputs)
        self.headers.append(pack("6q", *counts, size, front, cost))
        # Going backwards, a value's last reader comes first and sets its delta. The others add.
        last = {name: (s.name, s.op.inputs.index(name)) for s in stages for name in s.op.inputs}
        for name, op, functions in stages:
            operands = [0] * 2 * _MAX_INPUTS
            for k, read in enumerate(op.inputs):
                delta = _SET if last[read] == (name, k) else _ADD
                operands[2 * k : 2 * k + 2] = (
                    columns[read] + op.skipped,
                    delta if read in self.moved else _SKIP,
                )
            varies, own = not self.varying.isdisjoint(op.inputs), self._kernel(op)
            layer = self.first_layer[op.name] if op.layers else -1
            rounded = layer + len(op.layers) - 1 if op.rounded else -1
            fields = layer, rounded, columns[name], op.width, varies, *operands
            tail = b"".join(map(self._kernel, functions)).ljust(MAX_FUNCTIONS * len(own), b"\0")
            self.stages.append(own + pack(f"{len(fields) + 1}q", *fields, len(functions)) + tail)

    def _kernel(self, kernel: Kernel) -> bytes:
        values = [*kernel.attributes, *[0] * _MAX_ATTRIBUTES][:_MAX_ATTRIBUTES]
        return pack(f"q{_MAX_ATTRIBUTES}d", self.find(kernel.op), *values)


class _Store:
    """Arrays, end to end."""

    def __init__(self, dtype: Any) -> None:
        self.parts, self.size = [np.empty(0, dtype)], 0

    def add(self, array: Array | None) -> int:
        """Gives its place, or -1 for None."""
        if array is None:
            return -1
        self.parts.append(array)
        self.size += array.size
        return self.size - array.size

    @np.errstate(over="ignore")
    def joined(self) -> Array:
        return np.concatenate([part.ravel() for part in self.parts], dtype=self.parts[0].dtype)


def _row(graph: Graph, find: Find) -> tuple[list[bytes], list[bytes], int]:
    """The vb_ranges and vb_terms, and the width of a loaded row."""
    ranges, terms, end, output = list[bytes](), list[bytes](), graph.n_columns, 0

    def derive(columns: slice, classes: int) -> int:
        nonlocal end
        count, first = columns.stop - columns.start, end
        ranges.append(pack("5q2d", columns.start, count, 0, classes, first, -np.inf, np.inf))
        end += count * abs(classes) or 1
        return first

    for columns, low, high, fraction, *_ in graph.supports:
        ranges.append(
            pack("5q2d", columns.start, columns.stop - columns.start, fraction, 0, -1, low, high)
        )
    if "total" in graph.widths:
        derive(slice(0, graph.n_features), _SUM)
    if graph.takes_gaps:
        derive(slice(0, graph.n_features), _IS_GAP)
    for term in graph.terms:
        first = derive(term.columns, term.classes) if term.classes else term.columns.start
        total, outputs = (
            derive(term.columns, _SUM) if term.family.takes_total else 0,
            [-1] * _MAX_OUTPUTS,
        )
        for index in (index for index, fixed in enumerate(term.fixed) if fixed is None):
            outputs[index], output = output, output + 1
        width = term.width * (term.classes or 1)
        terms.append(pack("7q", find(term.family.name), first, width, total, *outputs))
    return ranges, terms, end + _ROW_NOTES
