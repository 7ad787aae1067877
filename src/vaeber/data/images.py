"""Rows that keep the shape of an image or a sequence."""

import math
from typing import Any

from vaeber.data import Array
from vaeber.data.arrays import is_instance, real_array
from vaeber.data.tables import Table, array_table


def flattened(value: Any, name: str, shape: tuple[int, ...] | None = None) -> Any:
    """Such rows, or chunks of them, as flat ones. Anything else is left as it is.

    Rows that are not flat must have the `shape`, if there is one.
    """
    if not shape and getattr(value, "ndim", 3) <= 2:
        return value
    if hasattr(value, "__next__"):
        return (flattened(item, name, shape) for item in value)
    listed = shape and isinstance(value, (list, tuple)) and value  # else they could be chunks
    if listed and getattr(value[0], "ndim", 0) > 1 and not hasattr(value[0], "columns"):
        value = real_array(value, name)
    given = tuple(getattr(value, "shape", ()))
    if shape and len(given) > 1 and math.prod(given) == math.prod(shape) != math.prod(given[1:]):
        require_shape(given, shape, name)
        return real_array(value, name).ravel()
    if len(given) <= 2:
        return value
    require_shape(given[1:], shape, name)
    n, d = given[0], math.prod(given[1:])
    if not is_instance(value, "torch", "Tensor"):
        value = real_array(value, name)
        if value.flags.c_contiguous:
            return value.reshape(n, d)

    def take(rows: Any) -> Array:
        return array_table(real_array(value[rows], name).reshape(-1, d), name).whole()

    return Table(name, n, d, take)


def require_shape(given: tuple[int, ...], shape: tuple[int, ...] | None, name: str) -> None:
    """Axes in another order hold the same number of cells, and would be scored in silence."""
    axes = [size for size in given if size != 1]
    if shape and len(axes) > 1 and axes != [size for size in shape if size != 1]:
        raise ValueError(f"the rows of {name} have shape {given}, but the model takes {shape}")
