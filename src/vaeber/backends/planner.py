"""Turns a graph into the programs that the C core runs. csrc/vaeber.h defines their terms.

After `fold`, it fuses element-wise functions to the op before them, and gives each stage its
columns on the tape, reusing those of values that are no longer needed.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from struct import pack
from typing import Any, NamedTuple

from vaeber.model.elementwise import ELEMENTWISE
from vaeber.model.graph import Graph
from vaeber.model.ops import OPS, Node

# As in csrc/vaeber.h.
_MAX_INPUTS, _MAX_FUNCTIONS, _MAX_ATTRIBUTES = 2, 4, 2
_SKIP, _SET, _ADD = range(3)


class Stage(NamedTuple):
    name: Any
    """Of the node whose value it ends with, or an output's number."""
    op: Node
    width: int
    functions: tuple[Node, ...] = ()


def plan(
    graph: Graph, trainable: bool, lanes: int, strip_width: int, kernel: Callable[[str], int]
) -> tuple[bytes, ...]:
    """The stages, programs, layers and terms of a vb_plan, as arrays of its structs."""

    def step(node: Node) -> bytes:
        op = node.op
        values = [node.attributes[key] for key in OPS[op].attributes] if op in OPS else []
        return pack(f"q{len(values)}d{8 * (_MAX_ATTRIBUTES - len(values))}x", kernel(op), *values)

    weighted = [n for n in (*graph.encoder_nodes, *graph.decoder_nodes) if OPS[n.op].parameters]
    index = {node.name: number for number, node in enumerate(weighted)}
    encoding = "x", *fuse(graph.encoder_nodes, graph.posterior, graph.widths)
    decoding = "z", *fuse(graph.decoder_nodes, graph.terms.outputs, graph.widths)
    learning = [encoding, decoding] if trainable else [("z", [], [])] * 2
    kinds = [(*encoding, 0, False), (*decoding, 0, False), (*decoding, strip_width, False)]
    packed, programs, layers, terms = list[bytes](), b"", b"", b""
    for source, inner, outputs, strip, kept in kinds + [(*each, 0, True) for each in learning]:
        first, stages = Stage(source, Node("", ""), graph.widths[source]), [*inner, *outputs]
        columns, size = place(first, inner, outputs, lanes, strip, kept)
        programs += pack("4q", len(packed), len(stages), len(outputs), size)
        # Going backwards, a value's last reader comes first and sets its delta. The others add.
        last = {name: (s.name, s.op.inputs.index(name)) for s in stages for name in s.op.inputs}
        for name, op, width, functions in stages:
            operands = [0] * 2 * _MAX_INPUTS
            for k, read in enumerate(op.inputs):
                delta = _SKIP if read == "x" else _SET if last[read] == (name, k) else _ADD
                operands[2 * k : 2 * k + 2] = columns[read], delta
            fields = index.get(op.name, -1), columns[name], width, *operands, len(functions)
            tail = b"".join(map(step, functions)).ljust(_MAX_FUNCTIONS * len(step(op)), b"\0")
            packed.append(step(op) + pack(f"{len(fields)}q", *fields) + tail)
    for node in weighted:
        passes_back = trainable and node.inputs not in ((), ("x",))
        layers += pack("3q", *node.tensors["weight"].shape, passes_back)
    for family, at, reads, _ in graph.terms:
        fields = kernel(family.name), at.start, at.stop - at.start, len(reads), family.discrete
        terms += pack("5q2d", *fields, *family.support)
    return b"".join(packed), programs, layers, terms


def fuse(
    nodes: Sequence[Node], outputs: Sequence[str], widths: Mapping[str, int]
) -> tuple[list[Stage], list[Stage]]:
    """The inner stages, and one for each output.

    Nothing else reads an output's stage, so the core can compute it a strip at a time, straight
    into the likelihood.
    """
    readers = Counter([*outputs, *(name for node in nodes for name in node.inputs)])
    stages: dict[str, Stage] = {}

    def own(name: str, reader: Any, room: int) -> Stage:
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
    last = [own(name, index, _MAX_FUNCTIONS) for index, name in enumerate(outputs)]
    return list(stages.values()), last


def place(
    source: Stage, inner: list[Stage], outputs: list[Stage], lanes: int, strip: int, kept: bool
) -> tuple[dict[str, int], int]:
    """Each stage's first column, in the first gap that holds it, and the columns of the tape."""
    outputs = [stage._replace(width=min(stage.width, strip or stage.width)) for stage in outputs]
    stages = [source, *inner, *outputs]
    last_reader = {name: index for index, stage in enumerate(stages) for name in stage.op.inputs}
    columns, live, end = dict[str, int](), dict[str, tuple[int, int]](), 0
    for index, stage in enumerate(stages):
        start, size = 0, -(-stage.width // lanes) * lanes
        for taken, stop in sorted(live.values()):
            if taken - start >= size:
                break
            start = stop
        columns[stage.name], live[stage.name] = start, (start, start + size)
        end = max(end, start + size)
        for name in stage.op.inputs:  # an output reads its input again for each strip
            if last_reader[name] == index <= len(inner) and not kept:
                live.pop(name, None)
    return columns, end
