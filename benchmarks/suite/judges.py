"""Agreement between answers that are exact, and between answers that are noisy."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from benchmarks.suite.inputs import Array


def require_close(answer: Any, expected: Any) -> None:
    np.testing.assert_allclose(answer, expected, rtol=1e-9, atol=1e-11, equal_nan=False)


def require_another_run(answer: Any, runs: Sequence[Array]) -> None:
    """Raises unless the first rows of `answer` could be one more of `runs`, at six sigma."""
    centre, n = np.mean(runs, axis=0), len(runs[0])
    error = np.asarray(answer, np.float64)[:n] - centre
    sigma = np.sqrt(np.var(runs, axis=0, ddof=1).mean() * (1 + 1 / len(runs)))
    rounding = 1e-5 * np.abs(centre).mean()
    bias, rms = abs(error.mean()), np.sqrt(np.mean(error**2))
    if not (bias <= 6 * sigma / n**0.5 + rounding and rms <= (2 + 4 / n**0.5) * sigma + rounding):
        raise AssertionError(
            f"differs from vaeber by {bias:.3g} in the mean of {n} rows and by {rms:.3g} RMS, "
            f"where a row's noise is {sigma:.3g}"
        )
