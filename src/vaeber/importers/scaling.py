"""Reconciles the scaling that a module does to its own input with the model's scaler.

A forward pass shows what the encoder sees, but not what the loss compares the output with.
"""

from collections.abc import Iterable
from itertools import accumulate, takewhile

import numpy as np

from vaeber.importers.assembly import Paths
from vaeber.importers.paths import Path, affine
from vaeber.model.layers import Scaler
from vaeber.model.ops import Node

_IDENTITY = affine("", np.ones(()), np.zeros(()))
_TOLERANCE = 1e-4  # it only picks a reading: the folded weights use the exact constants


def behind_scaler(encoder: Paths, decoder: Paths, scaler: Scaler | None, discrete: bool) -> Paths:
    """The encoder as a function of the scaler's output. Raises where the units are ambiguous."""
    steps = _leading_constants(encoder.mean)
    stages = list(accumulate(steps, _compose, initial=_IDENTITY))
    endings = accumulate(_leading_constants(decoder.mean[::-1]), lambda b, a: _compose(a, b))
    undone = not discrete and any(_same(_compose(stages[-1], end), _IDENTITY) for end in endings)
    unscaled = _same(stages[-1], _IDENTITY)
    found = f"the module scales its own input ({', '.join(step.name for step in steps)})"
    if scaler is None:
        if unscaled or undone:
            return encoder
        raise ValueError(
            f"{found}, so its output may model x before or after that. Say which: "
            "scaler=Scaler(shift, scale) if the loss compares it with (x - shift) / scale, as in "
            "Scaler(0, 255) for x / 255, or scaler=Scaler() if with x itself"
        )
    stated = affine("scaler", 1 / scaler.scale, -scaler.shift / scaler.scale)
    if not any(_same(stage, stated) for stage in stages):
        if unscaled:
            return encoder  # the scaling was done outside the module
        raise ValueError(
            f"{found} otherwise than `scaler` does, so it may take raw or scaled rows. Pass a "
            "`forward` that takes raw rows and starts with the scaler's step, "
            "u = (x - shift) / scale; then it calls module(u), or module(u * scale + shift)"
        )
    if undone and not unscaled and not _same(stated, _IDENTITY):
        raise ValueError(
            f"{found} and its output undoes that, so it is in raw units: leave out `scaler`, or "
            "pass a `forward` that returns the output in the scaler's units"
        )
    inverse = affine("scaler", scaler.scale, scaler.shift)

    def from_scaled(path: Path) -> Path:
        is_constant = path[0].op == "dense" and not len(path[0].tensors["weight"])
        return path if is_constant else (inverse, *path)

    assert encoder.scale is not None
    return Paths(from_scaled(encoder.mean), from_scaled(encoder.scale), encoder.kind)


def _leading_constants(path: Iterable[Node]) -> list[Node]:
    """The affine steps up to the first layer. Batch-norm is a layer, and no change of units."""
    return list(takewhile(lambda n: n.op == "affine" and not n.name.startswith("batch_norm"), path))


def _compose(first: Node, then: Node) -> Node:
    (gain, shift), (factor, offset) = first.tensors.values(), then.tensors.values()
    return affine(then.name, gain * factor, shift * factor + offset)


def _same(a: Node, b: Node) -> bool:
    (gain, shift), (factor, offset) = a.tensors.values(), b.tensors.values()
    same_gain = np.allclose(gain, factor, _TOLERANCE, 0)
    return same_gain and np.allclose(shift, offset, _TOLERANCE, _TOLERANCE)
