"""What every estimator does about missing cells and about rows that overflow."""

import os
import sys
import warnings

from vaeber.data.arrays import require_finite
from vaeber.data.types import Array

NAN_POLICIES = ("raise", "propagate", "omit")
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def refuse_missing(row: int, cells: dict[str, Array]) -> None:
    """Raises for the first argument whose one-row matrix in `cells` is not finite."""
    advice = " (NaN, infinite or masked); nan_policy='omit' leaves such rows out of the means"
    for name, values in cells.items():
        require_finite(values, name, row, advice)


def warn_overflow(first_row: int, rows: int) -> None:
    """One warning for a whole call."""
    others = f" and {rows - 1:,} more" if rows > 1 else ""
    warn(
        f"the bound overflowed to -inf at row {first_row}{others}; "
        "check the scale of x and of logvar"
    )


def warn(message: str) -> None:
    """A RuntimeWarning that points at the first caller outside this package."""
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, RuntimeWarning, stacklevel=level)
