"""Turns a graph into the programs that the C core runs. csrc/vaeber.h defines their terms.

After `fold` and `lowering`, it fuses element-wise functions to the op before them, and gives each
stage its columns on the tape, reusing those of values that are no longer needed.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from struct import pack
from typing import Any, NamedTuple

import numpy as np

from vaeber.backends.lowering import Kernel, Layer, Lowering
from vaeber.backends.protocol import Gradients, reached
from vaeber.data import Array
from vaeber.model.graph import Graph
from vaeber.model.ops.elementwise import ELEMENTWISE

# As in csrc/vaeber.h.
_MAX_INPUTS, _MAX_OUTPUTS, _MAX_FUNCTIONS, _MAX_ATTRIBUTES = 2, 3, 4, 4
_SKIP, _SET, _ADD = range(3)
_ELEMENT_COST = 40
_FUNCTIONS = {*ELEMENTWISE, "scale_shift"}
_BY_STRIPS = {"dense", "copy", "add", "multiply", "affine", "prelu"}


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


class Stage(NamedTuple):
    name: Any
    """Of the kernel whose value it ends with, or an output's number."""
    op: Kernel
    functions: tuple[Kernel, ...] = ()


def plan(
    graph: Graph, gradients: Gradients, lanes: int, strip_width: int, find: Callable[[str], int]
) -> Plan:
    learns, d, m = gradients == "parameters", graph.n_features, graph.latent_dim
    encoder, decoder = (
        [kernel for node in nodes for kernel in Lowering(graph, lanes, backward)(node)]
        for nodes, backward in [
            (graph.encoder_nodes, learns),
            (graph.decoder_nodes, bool(gradients)),
        ]
    )
    kernels, (ranges, terms, row_width) = encoder + decoder, _row(graph, find)
    layers, first_layer = list[tuple[Kernel, Layer]](), dict[str, int]()
    for kernel in (kernel for kernel in kernels if kernel.layers):
        first_layer[kernel.name] = len(layers)
        layers += [(kernel, layer) for layer in kernel.layers]
    varying = reached(decoder, {"z"})
    moved = reached(kernels, {"z", *(k.name for k in kernels if k.op == "dense" and learns)})

    def step(kernel: Kernel) -> bytes:
        values = kernel.attributes
        return pack(
            f"q{len(values)}d{8 * (_MAX_ATTRIBUTES - len(values))}x", find(kernel.op), *values
        )

    def source(name: str, context: int, width: int) -> tuple[dict[str, int], int]:
        return {name: 0, "covariates": context, "total": context + graph.n_covariates}, width

    after_z = -(-m // lanes) * lanes
    encoding = source("x", d, row_width), *fuse(encoder, graph.posterior, graph.widths)
    decoding = (
        source("z", after_z, after_z + graph.n_context),
        *fuse(decoder, graph.terms.outputs, graph.widths),
    )
    unused: Any = source("z", 0, m), [], []
    kinds = [(*encoding, 0, False), (*decoding, 0, False), (*decoding, strip_width, False)]
    kinds += [
        (*(encoding if learns else unused), 0, True),
        (*(decoding if gradients else unused), 0, True),
    ]
    packed, programs = list[bytes](), b""
    for (sources, width), inner, outputs, strip, kept in kinds:
        columns, size, front = place(width, inner, outputs, lanes, strip, kept)
        columns, stages = columns | sources, [*inner, *outputs]
        cost = sum(stage.op.cost + _ELEMENT_COST * stage.op.width for stage in stages)
        programs += pack("6q", len(packed), len(stages), len(outputs), size, front, cost)
        # Going backwards, a value's last reader comes first and sets its delta. The others add.
        last = {name: (s.name, s.op.inputs.index(name)) for s in stages for name in s.op.inputs}
        for name, op, functions in stages:
            operands = [0] * 2 * _MAX_INPUTS
            for k, read in enumerate(op.inputs):
                delta = _SKIP if read not in moved else _SET if last[read] == (name, k) else _ADD
                operands[2 * k : 2 * k + 2] = columns[read], delta
            varies = not varying.isdisjoint(op.inputs)
            fields = first_layer.get(op.name, -1), columns[name], op.width, varies, *operands
            tail = b"".join(map(step, functions)).ljust(_MAX_FUNCTIONS * len(step(op)), b"\0")
            packed.append(step(op) + pack(f"{len(fields) + 1}q", *fields, len(functions)) + tail)

    described, constants, tables = b"", _Store(graph.dtype), _Store(np.int32)
    for kernel, layer in layers:
        passes_back = gradients and kernel.op == "dense" and not moved.isdisjoint(kernel.inputs)
        shape = layer.weights[0].shape if layer.weights else (0, 0)
        places = constants.add(layer.constants), tables.add(layer.table)
        described += pack("5q", *shape, bool(passes_back), *places)
    weights = None
    if any(kernel.op == "convolution" for kernel in kernels):
        weights = _Store(graph.dtype).joined(a for _, layer in layers for a in layer.weights)
    fixed = np.zeros((_MAX_OUTPUTS - 1, d), graph.dtype)
    for term in graph.terms:
        for row, values in zip(fixed, term.fixed[1:], strict=False):
            row[term.columns] = 0 if values is None else values
    block = int(min((node.attributes["rows"] for node in graph.calls), default=0))
    counts = len(layers), len(ranges), len(terms), constants.size, tables.size
    sizes = pack("11q", d, graph.n_covariates, graph.n_context, row_width, m, block, *counts)
    structs = b"".join(packed), programs, described, b"".join(ranges), b"".join(terms)
    return Plan(sizes, *structs, constants.joined(), tables.joined(), fixed, weights)


class _Store:
    """Arrays, end to end."""

    def __init__(self, dtype: Any) -> None:
        self.parts, self.size = [np.empty(0, dtype)], 0

    def add(self, array: Array | None) -> int:
        """Gives its place, or -1 for None."""
        if array is None:
            return -1
        self.parts.append(array.ravel())
        self.size += array.size
        return self.size - array.size

    @np.errstate(over="ignore")
    def joined(self, more: Iterable[Array] = ()) -> Array:
        return np.concatenate([*self.parts, *map(np.ravel, more)], dtype=self.parts[0].dtype)


def _row(graph: Graph, find: Callable[[str], int]) -> tuple[list[bytes], list[bytes], int]:
    """The vb_ranges and vb_terms, and the width of a loaded row."""
    ranges, terms, end, output = list[bytes](), list[bytes](), graph.n_columns, 0

    def derive(columns: slice, classes: int) -> int:
        nonlocal end
        count, first = columns.stop - columns.start, end
        ranges.append(pack("5q2d", columns.start, count, 0, classes, first, -np.inf, np.inf))
        end += count * classes or 1
        return first

    for columns, low, high, fraction, *_ in graph.supports:
        ranges.append(
            pack("5q2d", columns.start, columns.stop - columns.start, fraction, 0, -1, low, high)
        )
    if "total" in graph.widths:
        derive(slice(0, graph.n_features), 0)
    for term in graph.terms:
        first = derive(term.columns, term.classes) if term.classes else term.columns.start
        total, outputs = (
            derive(term.columns, 0) if term.family.takes_total else 0,
            [-1] * _MAX_OUTPUTS,
        )
        for index in (index for index, fixed in enumerate(term.fixed) if fixed is None):
            outputs[index], output = output, output + 1
        width = term.width * (term.classes or 1)
        terms.append(pack("7q", find(term.family.name), first, width, total, *outputs))
    return ranges, terms, end


def fuse(
    kernels: Sequence[Kernel], outputs: Sequence[str], widths: Mapping[str, int]
) -> tuple[list[Stage], list[Stage]]:
    """The inner stages, and one for each output.

    Nothing else reads an output's stage, so the core can compute it a strip at a time, straight
    into the likelihood.
    """
    readers = Counter([*outputs, *(name for kernel in kernels for name in kernel.inputs)])
    stages: dict[str, Stage] = {}

    def own(name: str, reader: Any, fits: Callable[[Stage], bool]) -> Stage:
        """The stage of a value, to go on from, or a copy if the value is needed as it is."""
        if name in stages and readers[name] == 1 and fits(stages[name]):
            return stages.pop(name)._replace(name=reader)
        return Stage(reader, Kernel(None, "copy", (name,), widths[name]))

    def has_room(stage: Stage) -> bool:  # a log-softmax's backward pass reads its own value
        return len(stage.functions) < _MAX_FUNCTIONS and stage.op.op != "log_softmax"

    for kernel in kernels:
        if kernel.op in _FUNCTIONS:
            stage = own(kernel.inputs[0], kernel.name, has_room)
            stages[kernel.name] = stage._replace(functions=(*stage.functions, kernel))
        else:
            stages[kernel.name] = Stage(kernel.name, kernel)
    last = [own(name, i, lambda s: s.op.op in _BY_STRIPS) for i, name in enumerate(outputs)]
    return list(stages.values()), last


def place(
    source: int, inner: list[Stage], outputs: list[Stage], lanes: int, strip: int, kept: bool
) -> tuple[dict[Any, int], int, int]:
    """Each stage's first column, the columns of the tape, and those of its front.

    The front has the source, of that width, and then the outputs and what they read. Any other
    stage takes the first gap that holds it.
    """
    sizes = {stage.name: stage.op.width + stage.op.spare for stage in inner}
    sizes |= {stage.name: min(stage.op.width, strip or stage.op.width) for stage in outputs}
    sizes = {name: -(-size // lanes) * lanes for name, size in sizes.items()}
    columns, front = dict[Any, int](), -(-source // lanes) * lanes
    for name in (name for stage in outputs for name in (*stage.op.inputs, stage.name)):
        if name in sizes and name not in columns:
            columns[name], front = front, front + sizes[name]
    last_reader = {name: stage.name for stage in inner for name in stage.op.inputs}
    live, end = dict[str, tuple[int, int]](), front
    for stage in inner:
        if stage.name not in columns:
            start, size = front, sizes[stage.name]
            for taken, stop in sorted(live.values()):
                if taken - start >= size:
                    break
                start = stop
            columns[stage.name], live[stage.name] = start, (start, start + size)
            end = max(end, start + size)
        for name in stage.op.inputs:
            if last_reader[name] == stage.name and not kept:
                live.pop(name, None)
    return columns, end + lanes, front + lanes  # a vector may be read from any column
