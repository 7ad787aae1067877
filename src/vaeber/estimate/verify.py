"""`check=True`: which rows the Python backend recomputes, and how close they must be."""

from collections.abc import Mapping, Sequence

import numpy as np

from vaeber.data.types import Array

_CHECKED_ROWS = 16


class BackendMismatchError(ArithmeticError):
    """The native backend and the Python backend disagree about a row."""


def spread(n: int) -> list[int]:
    """Evenly spaced row numbers, the first and the last among them."""
    return sorted({(n - 1) * step // (_CHECKED_ROWS - 1) for step in range(_CHECKED_ROWS)})


def require_agreement(
    native: Mapping[str, Array],
    python: Mapping[str, Array],
    rows: Sequence[int],
    tolerance: float,
    terms: int,
) -> None:
    """Raises unless each value agrees to `tolerance`, relative to its size plus `terms`.

    A value sums `terms` numbers of either sign, so its rounding error does not vanish with it.
    """
    for field, expected in python.items():
        close = np.isclose(native[field], expected, tolerance, tolerance * terms, equal_nan=True)
        if not close.all():
            index = np.unravel_index(close.argmin(), close.shape)
            raise BackendMismatchError(
                f"{field} of row {rows[int(index[0])]} is {native[field][index]} on the native "
                f"backend but {expected[index]} on the Python backend"
            )
