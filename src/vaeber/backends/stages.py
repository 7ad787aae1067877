"""Fuses element-wise functions to the kernel before them, and gives each stage its columns on the
tape, reusing those of values that are no longer needed."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from vaeber.backends.lowering import Kernel
from vaeber.backends.tables import padded
from vaeber.model.ops.elementwise import ELEMENTWISE

MAX_FUNCTIONS = 4  # as in csrc/vaeber.h
_NARROWEST_STRIP = 128  # as in csrc/families/family.h
_FUNCTIONS = {*ELEMENTWISE, "scale_shift"}
_BY_STRIPS = {"dense", "copy", "add", "multiply", "affine", "floor", "prelu"}


class Stage(NamedTuple):
    name: Any
    """Of the kernel whose value it ends with, or an output's number."""
    op: Kernel
    functions: tuple[Kernel, ...] = ()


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
        return len(stage.functions) < MAX_FUNCTIONS and stage.op.op != "log_softmax"

    def by_strips(stage: Stage) -> bool:
        op = stage.op
        return op.op in _BY_STRIPS or (op.op == "log_softmax" and op.width <= _NARROWEST_STRIP)

    for kernel in kernels:
        if kernel.op in _FUNCTIONS:
            stage = own(kernel.inputs[0], kernel.name, has_room)
            stages[kernel.name] = stage._replace(functions=(*stage.functions, kernel))
        elif kernel.op == "log_softmax":  # which can read a part of a value where that lies
            part = own(kernel.inputs[0], None, lambda s: s.op.op == "copy" and not s.functions).op
            reading = kernel._replace(inputs=part.inputs, skipped=part.skipped)
            stages[kernel.name] = Stage(kernel.name, reading)
        else:
            stages[kernel.name] = Stage(kernel.name, kernel)
    last = [own(name, index, by_strips) for index, name in enumerate(outputs)]
    return list(stages.values()), last


def place(
    source: int, inner: list[Stage], outputs: list[Stage], lanes: int, strip: int, kept: bool
) -> tuple[dict[Any, int], int, int]:
    """Each stage's first column, the columns of the tape, and those of its front.

    The front has the source, of that width, and then the outputs and what they read. Any other
    stage takes the first gap that holds it.
    """
    sizes = {stage.name: stage.op.width + stage.op.spare for stage in inner}
    sizes |= {s.name: min(s.op.width, strip or s.op.width) + s.op.spare for s in outputs}
    sizes = {name: padded(size, lanes) for name, size in sizes.items()}
    columns, front = dict[Any, int](), padded(source, lanes)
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
