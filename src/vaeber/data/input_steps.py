"""The steps that prepare raw rows for a model, and the refusal of rows that have had them."""

from dataclasses import dataclass

import numpy as np

from vaeber.data import Array, checks

_ENOUGH_ROWS = 2**16  # to refuse without reading on


@dataclass(frozen=True)
class InputSteps:
    """What is done to each cell of raw rows, in this order. Booleans count as prepared.

    Args:
        scale: Divides it, as 255 does for pixels.
        binarize: It becomes 1 if it is above this, and else 0.
    """

    scale: float | None = None
    binarize: float | None = None

    def __post_init__(self) -> None:
        for name, check in ("scale", checks.positive), ("binarize", checks.non_negative):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, check(getattr(self, name), name))

    @property
    def given(self) -> dict[str, float]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def __bool__(self) -> bool:
        return bool(self.given)

    def __str__(self) -> str:
        return " ".join(f"`{name}={value:.15g}`" for name, value in self.given.items())

    @np.errstate(over="ignore")
    def apply(self, x: Array) -> Array:
        if x.dtype != bool and self.scale is not None:
            x = x / self.scale
        if x.dtype != bool and self.binarize is not None:
            x = np.where(np.isfinite(x), x > self.binarize, x)
        return x

    def undo(self, x: Array) -> Array:
        """Raw values that these steps turn into x."""
        return x * (self.scale or 1) * max(1, 2 * (self.binarize or 0))

    def ceiling(self, size: float) -> float:
        """What prepared rows stay under and raw rows pass, if prepared cells are about this size.

        It is 0 where the two are too alike to tell apart.
        """
        scale = self.scale or 1
        if self.binarize is not None:
            return float(scale * self.binarize >= 1)
        fractions = scale >= 10 and 1 / scale < size <= 2
        return max(fractions, 4 * size * (scale >= 100))


class Preparer:
    """Applies steps to the blocks of one input, and refuses it if no cell passes the ceiling.

    Any columns past `width` are covariates, which stay as they are.
    """

    def __init__(
        self,
        steps: InputSteps,
        ceiling: float = 0,
        name: str = "x",
        advice: str = "",
        width: int | None = None,
    ) -> None:
        self.steps, self.ceiling, self.name, self.advice = steps, ceiling, name, advice
        self.width, self.largest, self.rows = width, 0.0, 0

    def apply(self, rows: Array) -> Array:
        """Without looking at them."""
        if not self.steps or self.width in (None, rows.shape[1]):
            return self.steps.apply(rows)
        return np.hstack([self.steps.apply(rows[:, : self.width]), rows[:, self.width :]])

    def __call__(self, rows: Array) -> Array:
        x = rows[:, : self.width]
        if self.ceiling and self.largest <= self.ceiling and x.dtype != bool:
            sizes = np.abs(x, dtype=np.float64)
            self.largest = sizes.max(initial=self.largest, where=np.isfinite(sizes))
            self.rows += len(x) * bool(self.largest)
            if 1 < self.largest <= self.ceiling <= 8 and not np.any(np.modf(sizes)[0] > 0):
                self.ceiling = 0  # small whole numbers are a dark image, not fractions
            if self.rows >= _ENOUGH_ROWS:
                self.finish()
        return self.apply(rows)

    def finish(self) -> None:
        """Rows of zeros pass, since they are the same either way."""
        if 0 < self.largest <= self.ceiling:
            raise ValueError(
                f"{self.name} looks already prepared: nothing in it is above {self.ceiling:.3g}, "
                f"and the model applies {self.steps} itself. Give it raw rows, or {self.advice}"
            )
