"""What can be wrong with a row, and how the caller is warned."""

import sys
import warnings

_INSIDE = ("vaeber.", "numpy.")  # np.errstate wraps some of our functions


class Flag:
    """The bits of a row's flags. csrc/vaeber.h has the first five too."""

    MISSING = 1  # a cell is not finite: the row's values are NaN, and it is in no sum
    OUTSIDE = 2  # a cell is outside the likelihood's support, which is an error
    FRACTIONAL = 4  # a discrete likelihood's cell is no whole number
    OVERFLOW = 8  # the row is finite and its score is not
    IMPOSSIBLE = 16  # a cell is outside a family that `fit` chose, and costs a penalty
    FAILED = 32  # the method has no answer for the row, which is an error
    UNSCORED = MISSING | OUTSIDE


def warn(message: str, category: type[Warning] = RuntimeWarning) -> None:
    """A warning that points at the first caller outside this package."""
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith(_INSIDE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
