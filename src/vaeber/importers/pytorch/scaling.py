"""Reconciles the scaling that a module does to its own input with the model's scaler.

A forward pass shows what the encoder sees, but not what the loss compares the output with.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from vaeber.data import Array
from vaeber.importers.pytorch.links import last_step
from vaeber.importers.pytorch.sheet import Sheet, within
from vaeber.model.layers import Scaler

_TOLERANCE = 1e-4  # it only picks a reading: the folded weights use the exact constants


class Affine(NamedTuple):
    gain: Any = 1.0
    shift: Any = 0.0
    label: str = ""

    def then(self, other: "Affine") -> "Affine":
        return Affine(self.gain * other.gain, self.shift * other.gain + other.shift)

    def matches(self, other: "Affine") -> bool:
        same_gain = np.allclose(self.gain, other.gain, _TOLERANCE, 0)
        return same_gain and np.allclose(self.shift, other.shift, _TOLERANCE, _TOLERANCE)


def behind_scaler(
    sheet: Sheet, posterior: Sequence[Array], means: Array | None, scaler: Scaler | None
) -> Affine | None:
    """What brings the scaler's output back to the rows that the module takes, if those are raw.

    `means` is the decoder's output, if that is a mean. Raises where the units are ambiguous.
    """
    steps = list(_first_steps(sheet, posterior))
    stages = list(accumulate(steps, Affine.then, initial=Affine()))
    endings = accumulate(() if means is None else _last_steps(sheet, means), lambda b, a: a.then(b))
    undone = any(stages[-1].then(end).matches(Affine()) for end in endings)
    unscaled = stages[-1].matches(Affine())
    found = f"the module scales its own input ({', '.join(step.label for step in steps)})"
    if scaler is None:
        if unscaled or undone:
            return None
        raise ValueError(
            f"{found}, so its output may model x before or after that. Say which: "
            "scaler=Scaler(shift, scale) if the loss compares it with (x - shift) / scale, as in "
            "Scaler(0, 255) for x / 255, or scaler=Scaler() if with x itself"
        )
    stated = Affine(1 / scaler.scale, -scaler.shift / scaler.scale)
    if not any(stage.matches(stated) for stage in stages):
        if unscaled:
            return None  # the scaling was done outside the module
        raise ValueError(
            f"{found} otherwise than `scaler` does, so it may take raw or scaled rows. Pass a "
            "`forward` that takes raw rows and starts with the scaler's step, "
            "u = (x - shift) / scale; then it calls module(u), or module(u * scale + shift)"
        )
    if scaler == Scaler():
        return None
    if undone and not unscaled and not stated.matches(Affine()):
        raise ValueError(
            f"{found} and its output undoes that, so it is in raw units: leave out `scaler`, or "
            "pass a `forward` that returns the output in the scaler's units"
        )
    return Affine(scaler.scale, scaler.shift)


def _is_units(op: str, label: str) -> bool:
    """Batch-norm is a layer, and no change of units."""
    return op == "affine" and "batch_norm" not in label


def _first_steps(sheet: Sheet, posterior: Sequence[Array]) -> Iterator[Affine]:
    """The affine steps that all of x takes before anything else reads it."""
    values = sheet.behind(posterior)
    for x in (value for value in values if value.op == "x"):
        columns, end = x.first + np.arange(x.width), x
        while True:
            readers = [v for v in values if any(within(end, each).any() for each in v.operands)]
            if len(readers) != 1 or not _is_units((end := readers[0]).op, end.label):
                break
            places = np.flatnonzero(np.isin(end.operands[0], columns))
            if not np.array_equal(end.operands[0][places], columns):
                break
            gain, shift = (v[places] if v.ndim else v for v in end.tensors.values())
            yield Affine(gain, shift, end.label)
            columns = end.first + places


def _last_steps(sheet: Sheet, columns: Array) -> Iterator[Affine]:
    while _is_units(*(step := last_step(sheet, columns))[:2]):
        yield Affine(step.values["gain"], step.values["shift"])
        columns = step.inputs[0]
