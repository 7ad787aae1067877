"""Checks of scalar arguments. Each returns the clean value or raises an error that names it."""

import math
from collections.abc import Collection
from numbers import Number
from typing import Any, TypeVar

import numpy as np

MAX_DRAWS = 2**31
MAX_GRADIENT_DRAWS = 2**13  # all draws of a row are kept for its backward pass
MAX_SEED = 2**64 - 1
MAX_SKIP = 2**50
MAX_THREADS = 1024

Choice = TypeVar("Choice", bound=str)


def _scalar(value: Any, name: str) -> Any:
    number = value.item() if getattr(value, "ndim", None) == 0 else value
    if not isinstance(number, Number) or isinstance(number, (complex, np.complexfloating)):
        raise TypeError(f"{name} must be a real number, got {value!r:.60}")
    return number


def real(value: Any, name: str) -> float:
    """A real number, which may be infinite or NaN."""
    if type(value) is float:
        return value
    try:
        return float(value if type(value) is int else _scalar(value, name))
    except OverflowError:
        raise ValueError(f"{name} is too large for float64") from None


def positive(value: Any, name: str) -> float:
    """A finite number above zero."""
    number = real(value, name)
    if not 0 < number < math.inf:
        raise ValueError(f"{name} must be positive and finite, got {value}")
    return number


def non_negative(value: Any, name: str) -> float:
    """A finite number, zero or above."""
    number = real(value, name)
    if not 0 <= number < math.inf:
        raise ValueError(f"{name} must be non-negative and finite, got {value}")
    return number


def count(value: Any, name: str, least: int = 1, most: int = 2**62) -> int:
    """A whole number in [least, most]. Whole floats and NumPy scalars serve."""
    if type(value) is not int:
        number = _scalar(value, name)
        if not math.isfinite(number) or number != int(number):
            raise ValueError(f"{name} must be a whole number, got {value}")
        value = int(number)
    if value < least:
        bound = {0: "non-negative", 1: "positive"}.get(least, f"at least {least}")
        raise ValueError(f"{name} must be {bound}, got {value}")
    if value > most:
        raise ValueError(f"{name} must be at most {most:,}, got {value}")
    return int(value)


def choice(value: Choice, name: str, options: Collection[str]) -> Choice:
    """One of a few strings."""
    if not isinstance(value, str) or value not in options:
        listed = ", ".join(map(repr, options))
        raise ValueError(f"{name} must be one of {listed}; got {value!r:.60}")
    return value


def seed(value: Any) -> int:
    """A 64-bit seed."""
    return count(value, "seed", 0, MAX_SEED)


def threads(n_threads: Any) -> int:
    """A thread count as the backends take it: 0 leaves the choice to them."""
    return 0 if n_threads is None else count(n_threads, "n_threads", 1, MAX_THREADS)
