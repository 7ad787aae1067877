"""Puts imputed values into a copy of the caller's own container."""

from typing import Any

import numpy as np

from vaeber.data import Array, Names
from vaeber.data.frames import frame_of
from vaeber.data.labels import places
from vaeber.data.schema import Schema
from vaeber.data.tables import with_text
from vaeber.data.text import level_key


def filled_like(x: Any, rows: Array, gaps: Array, names: Names, schema: Schema | None) -> Any:
    """A frame keeps its type and its other columns, and an array its shape."""
    frame = frame_of(x) or (with_text(x) if schema else None)
    if frame is None:
        shape = getattr(x, "shape", ())
        return rows.reshape(shape) if shape and np.prod(shape) == rows.size else rows
    found, changed = places(frame.labels, names or (), "x") or range(rows.shape[1]), {}
    for index in np.flatnonzero(gaps.any(axis=0)).tolist():
        numbers = np.flatnonzero(gaps[:, index])
        values, at = rows[numbers, index], found[index]
        if schema and schema.columns[index].levels:  # as the column itself spells them
            distinct = frame.words(at, slice(0, len(rows))).distinct
            own = {level_key(str(cell)): cell for cell in distinct[::-1]}
            levels = schema.columns[index].spelled(values)
            values = np.array([own.get(level_key(level), level) for level in levels], object)
        changed[at] = numbers, values
    return frame.replaced(changed)
