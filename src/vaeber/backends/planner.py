"""Turns a graph into the programs that the C core runs. csrc/vaeber.h defines their terms.

It folds what it can into dense layers, fuses element-wise functions to the op before them, and
gives each stage its columns on the tape, reusing those of values that are no longer needed.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from struct import pack
from typing import Any, NamedTuple

import numpy as np

from vaeber.backends import sobol
from vaeber.backends.fold import FOLDED, fold
from vaeber.data.types import Array
from vaeber.model.elementwise import ELEMENTWISE
from vaeber.model.graph import Graph, frozen_nodes
from vaeber.model.ops import OPS, Node

# As in csrc/vaeber.h.
_MAX_INPUTS, _MAX_FUNCTIONS, _MAX_ATTRIBUTES = 2, 4, 2
_SKIP, _SET, _ADD = range(3)


class Target(NamedTuple):
    """What the kernels of one instruction set and dtype ask of a plan."""

    lanes: int
    strip_width: int
    find_kernel: Callable[[str], int]


class Stage(NamedTuple):
    name: str
    """Of the node whose value it ends with."""
    op: Node
    width: int
    functions: tuple[Node, ...] = ()


class Plan(NamedTuple):
    """The fields of a vb_plan. Each bytes holds an array of structs."""

    graph: Graph
    stages: bytes
    programs: bytes
    layers: bytes
    terms: bytes
    fixed: Array
    shift: Array | None
    divisor: Array | None
    prior: tuple[Array, Array, Array]
    directions: Array | None


def plan(graph: Graph, target: Target, trainable: bool) -> Plan:
    if any(node.op in FOLDED for node in graph.nodes):
        graph = Graph(frozen_nodes(fold(graph.nodes), graph.dtype))
    inputs, encoder, latent, decoder, _, widths, dtype = graph.structure
    x, z, d, m = inputs[-1].name, latent.name, graph.n_features, graph.latent_dim
    weighted = [node for node in (*encoder, *decoder) if OPS[node.op].parameters]
    layers = {node.name: index for index, node in enumerate(weighted)}
    encoding = x, *fuse(encoder, latent.inputs, widths)
    decoding = z, *fuse(decoder, graph.terms.outputs, widths)

    stages, programs = list[bytes](), b""
    kinds = [
        (encoding, None, False),
        (decoding, None, False),
        (decoding, target.strip_width, False),
    ]
    for (source, inner, outputs), strip, kept in [
        *kinds,
        (encoding, None, True),
        (decoding, None, True),
    ]:
        inner, outputs = (inner, outputs) if trainable or not kept else ([], [])
        columns, size = place(source, widths[source], inner, outputs, target.lanes, strip, kept)
        programs += pack("4q", len(stages), len(inner) + len(outputs), len(outputs), size)
        stages += _encoded([*inner, *outputs], columns, layers, x, target)

    fixed, terms, scaler = np.zeros(d, dtype), b"", graph.scaler
    for family, span, names, logvar in graph.terms:
        fixed[span] = 0 if logvar is None else logvar
        fields = _kernel(family.name, target), span.start, span.stop - span.start, len(names)
        terms += pack("5q2d", *fields, family.discrete, *family.support)
    shapes = (
        pack("3q", *node.tensors["weight"].shape, trainable and node.inputs not in ((), (x,)))
        for node in weighted
    )
    return Plan(
        graph,
        b"".join(stages),
        programs,
        b"".join(shapes),
        terms,
        fixed,
        np.full(d, scaler.shift) if scaler else None,
        np.full(d, scaler.scale) if scaler else None,
        graph.prior.tables(m, dtype),
        sobol.directions(m) if m <= sobol.MAX_DIMENSIONS else None,
    )


def fuse(
    nodes: Sequence[Node], outputs: Sequence[str], widths: Mapping[str, int]
) -> tuple[list[Stage], list[Stage]]:
    """The inner stages, and one for each output.

    Nothing else reads an output's stage, so the core can compute it a strip at a time, straight
    into the likelihood.
    """
    readers = Counter([*outputs, *(name for node in nodes for name in node.inputs)])
    stages: dict[str, Stage] = {}

    def own(name: str, reader: str, room: int) -> Stage:
        """The stage of a value, to go on from, or a copy if the value is needed as it is."""
        if name in stages and readers[name] == 1 and len(stages[name].functions) <= room:
            return stages.pop(name)._replace(name=reader)
        return Stage(reader, Node("", "copy", (name,)), widths[name])

    for node in nodes:
        if node.op in ELEMENTWISE:
            stage = own(node.inputs[0], node.name, _MAX_FUNCTIONS - 1)
            stages[node.name] = stage._replace(functions=(*stage.functions, node))
        else:
            stages[node.name] = Stage(node.name, node, widths[node.name])
    last = [own(name, "", _MAX_FUNCTIONS) for name in outputs]
    return list(stages.values()), last


def place(
    source: str,
    width: int,
    inner: Sequence[Stage],
    outputs: Sequence[Stage],
    lanes: int,
    strip: int | None,
    kept: bool,
) -> tuple[list[tuple[int, list[int]]], int]:
    """The first column of each stage and of its inputs, and the columns of the whole tape."""
    stages = [*inner, *outputs]
    last_reader = {name: index for index, stage in enumerate(stages) for name in stage.op.inputs}
    live: dict[Any, tuple[int, int]] = {source: (0, -(-width // lanes) * lanes)}
    columns, end = [], live[source][1]
    for index, stage in enumerate(stages):
        is_inner, start = index < len(inner), 0
        size = (
            -(-(stage.width if is_inner else min(stage.width, strip or stage.width)) // lanes)
            * lanes
        )
        for taken, stop in sorted(live.values()):
            if taken - start >= size:
                break
            start = stop
        columns.append((start, [live[name][0] for name in stage.op.inputs]))
        live[stage.name if is_inner else index], end = (start, start + size), max(end, start + size)
        for name in stage.op.inputs if is_inner and not kept else ():
            if last_reader[name] == index:
                live.pop(name, None)
    return columns, end


def _encoded(
    stages: Sequence[Stage],
    columns: Sequence[tuple[int, list[int]]],
    layers: Mapping[str, int],
    x: str,
    target: Target,
) -> list[bytes]:
    """Each as a vb_stage. Going backwards, a value's first reader sets its delta and others add."""
    reached, encoded = set(), []
    for stage, (column, sources) in zip(stages[::-1], columns[::-1], strict=True):
        operands = []
        for name, source in zip(stage.op.inputs, sources, strict=True):
            operands += [source, _SKIP if name == x else _ADD if name in reached else _SET]
            reached.add(name)
        operands += [0] * (2 * _MAX_INPUTS - len(operands))
        fields = layers.get(stage.op.name, -1), column, stage.width, *operands, len(stage.functions)
        op, *functions = (_with_attributes(node, target) for node in (stage.op, *stage.functions))
        tail = b"".join(functions).ljust(_MAX_FUNCTIONS * len(op), b"\0")
        encoded.append(op + pack(f"{len(fields)}q", *fields) + tail)
    return encoded[::-1]


def _with_attributes(node: Node, target: Target) -> bytes:
    values = [node.attributes[key] for key in OPS[node.op].attributes] if node.attributes else []
    values += [0] * (_MAX_ATTRIBUTES - len(values))
    return pack(f"q{_MAX_ATTRIBUTES}d", _kernel(node.op, target), *values)


def _kernel(name: str, target: Target) -> int:
    if (index := target.find_kernel(name)) < 0:
        raise ValueError(f"the native backend has no kernel for {name!r}")
    return index
