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
    columns: Any = slice(None)
    """Those of x that it maps."""

    def then(self, other: "Affine") -> "Affine":
        return Affine(
            self.gain * other.gain, self.shift * other.gain + other.shift, other.label, self.columns
        )

    def at(self, places: Any) -> "Affine":
        gain, shift = (v[places] if np.size(v) > 1 else v for v in self[:2])
        return Affine(gain, shift, self.label)

    def matches(self, other: "Affine") -> bool:
        """`other` has a value for each column of x, or one for all."""
        gain, shift, *_ = other.at(self.columns)
        same_gain = np.allclose(self.gain, gain, _TOLERANCE, 0)
        return same_gain and np.allclose(self.shift, shift, _TOLERANCE, _TOLERANCE)


def behind_scaler(
    sheet: Sheet, posterior: Sequence[Array], means: Array | None, scaler: Scaler | None
) -> Affine | None:
    """What brings the scaler's output back to the rows that the module takes, if those are raw.

    `means` is the decoder's output, if that is a mean. Raises where the units are ambiguous.
    """
    stages, ends = _first_steps(sheet, posterior)
    endings = list(
        accumulate(() if means is None else _last_steps(sheet, means), lambda b, a: a.then(b))
    )
    unscaled = all(end.matches(Affine()) for end in ends)
    undone = any(
        all(end.then(last.at(end.columns)).matches(Affine()) for end in ends) for last in endings
    )
    labels = dict.fromkeys(stage.label for stage in stages)
    found = f"the module scales its own input ({', '.join(labels)})"
    if scaler is None:
        if unscaled or undone:
            return None
        raise ValueError(
            f"{found}, so its output may model x before or after that. Say which: "
            "scaler=Scaler(shift, scale) if the loss compares it with (x - shift) / scale, as in "
            "Scaler(0, 255) for x / 255, or scaler=Scaler() if with x itself"
        )
    stated = Affine(1 / scaler.scale, -scaler.shift / scaler.scale)
    if not any(stage.matches(stated) for stage in [Affine(), *stages]):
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


def _first_steps(sheet: Sheet, posterior: Sequence[Array]) -> tuple[list[Affine], list[Affine]]:
    """The maps from x to each affine step that only moves and clips part from it, and those of
    them that something else reads. A one-hot code or a logarithm is no change of units."""
    maps: dict[int, Affine] = {}  # for each column of a value; its x is -1 where it has none
    stages, ends = list[Affine](), list[Affine]()

    def mapped(columns: Array) -> Affine:
        gain, shift, sources = (
            np.ones(len(columns)),
            np.zeros(len(columns)),
            np.full(len(columns), -1),
        )
        for value in (value for value in sheet.owners(columns) if value.first in maps):
            inside, own = within(value, columns), maps[value.first]
            places = columns[inside] - value.first
            gain[inside], shift[inside] = own.gain[places], own.shift[places]
            sources[inside] = own.columns[places]
        return Affine(gain, shift, "", sources)

    def of_x(step: Affine) -> list[Affine]:
        kept = step.columns >= 0
        own = Affine(step.gain[kept], step.shift[kept], step.label, step.columns[kept])
        return [own] if kept.any() else []

    for value in sheet.behind(posterior):
        if value.op == "x":
            maps[value.first] = Affine(
                np.ones(value.width), np.zeros(value.width), "", np.arange(value.width)
            )
        elif value.op == "clip":
            maps[value.first] = mapped(value.operands[0])
        elif _is_units(value.op, value.label):
            step = Affine(value.tensors["gain"], value.tensors["shift"], value.label)
            maps[value.first] = mapped(value.operands[0]).then(step)
            stages += of_x(maps[value.first])
        elif value.op not in ("is_zero", "log"):
            ends += [end for operand in value.operands for end in of_x(mapped(operand))]
    return stages, ends


def _last_steps(sheet: Sheet, columns: Array) -> Iterator[Affine]:
    while _is_units(*(step := last_step(sheet, columns))[:2]):
        yield Affine(step.values["gain"], step.values["shift"])
        columns = step.inputs[0]
