"""Helpers for frozen dataclasses that clean their own fields."""

from dataclasses import fields
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from vaeber.data import Array
from vaeber.data.arrays import real_array, require_finite, widen


class Frozen:
    """A frozen dataclass that compares by value. Unpickling runs its checks again."""

    def _set(self, **values: Any) -> None:
        self.__dict__.update(values)

    def _fields(self: Any) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def __eq__(self, other: Any) -> bool:
        return type(other) is type(self) and all(
            _equal(value, vars(other)[name]) for name, value in self._fields().items()
        )

    def __hash__(self) -> int:
        return hash(type(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(self._fields().values())


def _equal(a: Any, b: Any) -> bool:
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(_equal, a, b))
    return np.array_equal(a, b)


def frozen_array(value: Any, name: str, dtype: DTypeLike | None = None) -> Array:
    """A finite read-only copy. By default, floats of up to 32 bits give float32; others float64."""
    source = real_array(value, name)
    if dtype is None:
        dtype = np.float32 if source.dtype.kind == "f" and source.itemsize <= 4 else np.float64
    with np.errstate(over="ignore"):
        array = np.array(widen(source) if hasattr(source, "mask") else source, dtype, order="C")
    require_finite(array, name)
    array.flags.writeable = False
    return array


def positive_array(value: Any, name: str) -> Array:
    """A read-only float64 copy of positive numbers."""
    array = frozen_array(value, name, np.float64)
    if (array <= 0).any():
        raise ValueError(f"{name} must be positive, got {array.min()}")
    return array


def require_type(value: object, name: str, *kinds: type) -> None:
    if not isinstance(value, kinds):
        wanted = " or ".join(kind.__name__ for kind in kinds)
        raise TypeError(f"{name} must be {wanted}, not {type(value).__name__}")
