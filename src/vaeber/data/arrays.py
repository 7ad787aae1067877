"""Turns array-like arguments into NumPy arrays of real numbers, or says why they are not."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Set, Sized
from numbers import Number
from typing import Any, cast

import numpy as np

from vaeber.data import Array, Floats

_NOT_ARRAYS = (str, bytes, bytearray, Mapping, Set)
# np.asarray reads lists of these faithfully. It would drop a row's mask or read bytes as numbers.
_PLAIN_ITEMS = frozenset({list, tuple, float, int, np.float64, np.ndarray})
_READABLE = frozenset(np.dtype(code) for code in "dfbBhHiIlLqQ?")  # with any strides
_NOT_REAL = (complex, np.complexfloating, np.timedelta64)
_KINDS = {"c": "complex numbers", "M": "dates", "m": "durations", "V": "structured records"}


def is_instance(value: object, module: str, *classes: str) -> bool:
    """isinstance for the classes of an optional library, without importing that library."""
    library = sys.modules.get(module)
    return library is not None and isinstance(value, tuple(getattr(library, c) for c in classes))


def real_array(value: Any, name: str, first_row: int = 0) -> Array:
    """`value` as an array of booleans, integers or floats; arrays are not copied.

    A masked array keeps its mask. `first_row` offsets the row numbers in errors.
    """
    if isinstance(value, (list, tuple)):
        array = _from_sequence(value, name, first_row)
    elif isinstance(value, np.ndarray):
        array = value if hasattr(value, "mask") else np.asarray(value)
    else:
        array = _from_other(value, name)
    kind = array.dtype.kind
    if kind in "fiub":
        return array
    if kind in _KINDS:
        raise TypeError(f"{name} must hold real numbers, not {_KINDS[kind]}")
    cells = np.array(value, dtype=object) if isinstance(value, (list, tuple)) else array
    return _from_objects(cells, name, first_row)


def widen(array: Array) -> Floats:
    """A float64 array with NaN in masked cells; no copy where `array` is one already."""
    if hasattr(array, "mask"):
        return np.asarray(np.ma.filled(array.astype(np.float64), np.nan))
    return array.astype(np.float64, copy=False)


def readable(array: Array) -> Array:
    """The array itself if the backends can read it in place, and else its float64."""
    return array if is_readable(array) else widen(array)


def is_readable(array: Array) -> bool:
    return type(array) is np.ndarray and array.dtype in _READABLE


def require_finite(array: Array, name: str, first_row: int = 0, advice: str = "") -> None:
    """Raises a ValueError that names the first NaN or infinite cell, if there is one."""
    finite = np.isfinite(array)
    if np.count_nonzero(finite) < finite.size:
        index = np.unravel_index(finite.argmin(), array.shape)
        raise ValueError(f"{name} holds {array[index]}{locate(index, first_row)}{advice}")


def locate(index: tuple[Any, ...], first_row: int) -> str:
    """The words that place a cell in an error message."""
    if len(index) == 2:
        return f" at row {first_row + index[0]}, column {index[1]}"
    return f" at index {', '.join(map(str, index))}" if index else ""


def copied_rows(items: Iterable[Any], name: str) -> Iterator[Any]:
    """Numbers as they are, and rows as new arrays: a generator may refill one buffer."""
    for row, item in enumerate(items):
        is_cell = isinstance(item, str) or not isinstance(item, Iterable)
        yield item if is_cell else np.array(readable(real_array(item, f"row {row} of {name}")))


def _from_sequence(items: Any, name: str, first_row: int) -> Array:
    if not _PLAIN_ITEMS.issuperset(map(type, items)):
        items = list(copied_rows(items, name))
    try:
        return np.asarray(items)
    except ValueError:
        lengths = [len(item) if isinstance(item, Sized) else "no" for item in items]
        for row, length in enumerate(lengths):
            if length != lengths[0]:
                raise ValueError(
                    f"rows of {name} have unequal length: "
                    f"row {first_row} has {lengths[0]} columns "
                    f"and row {first_row + row} has {length}"
                ) from None
        raise ValueError(f"{name} must hold one number in each cell, not sequences") from None


def _from_other(value: Any, name: str) -> Array:
    if value is None or isinstance(value, _NOT_ARRAYS):
        raise TypeError(f"{name} must be an array of real numbers, not {type(value).__name__}")
    if is_instance(value, "torch", "Tensor"):
        if value.device.type != "cpu":
            raise ValueError(f"{name} is on {value.device}; move it with .cpu()")
        dense = value.detach().to_dense()
        narrow = dense.is_floating_point() and dense.element_size() < 4  # NumPy has no bfloat16
        return np.asarray((dense.float() if narrow else dense).numpy(force=True))
    if isinstance(value, Iterable) and not (hasattr(value, "shape") or hasattr(value, "__array__")):
        return real_array(list(copied_rows(value, name)), name)
    return np.asarray(value)


def _from_objects(cells: Array, name: str, first_row: int) -> Floats:
    numbers = np.empty(cells.shape)
    for index, cell in np.ndenumerate(np.ma.filled(cells.astype(object), np.nan)):
        if cell is None or is_instance(cell, "pandas.api.typing", "NAType"):
            cell = np.nan
        if not isinstance(cell, (Number, np.bool_)) or isinstance(cell, _NOT_REAL):
            raise TypeError(
                f"{name} must hold real numbers, but has the {type(cell).__name__} "
                f"{cell!r:.40}{locate(index, first_row)}"
            )
        try:
            numbers[index] = cast(float, cell)
        except OverflowError:
            raise ValueError(
                f"{name} holds a number too large for float64{locate(index, first_row)}"
            ) from None
    return numbers
