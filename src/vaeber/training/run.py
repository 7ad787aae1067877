"""What `fit` returns, and what it raises when training fails."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

from vaeber.data import Array
from vaeber.vae import VAE

Stop: TypeAlias = Literal["epochs", "early stopping", "callback", "divergence"]


class Record(NamedTuple):
    """One line of a history. Bounds are true ones, in nats per row, and NaN where there is none."""

    epoch: int
    rows_seen: int
    seconds: float
    """Spent on training steps, without validation, callbacks and checkpoints."""
    train_bound: float
    """The mean over the minibatches since the last record, each scored before its update."""
    validation_bound: float
    acceptance: float
    """Of Monte Carlo EM's proposals."""


class Fold(NamedTuple):
    """A model, and the numbers of the rows of x that it was not trained on."""

    model: VAE
    rows: Array


@dataclass(frozen=True, repr=False)
class Run:
    """A trained model and how it came about."""

    model: VAE
    """Under early stopping, the one that did best on held-out rows; otherwise the latest."""
    history: tuple[Record, ...]
    epoch: int
    """The epoch after which `model` was taken."""
    stopped_by: Stop | None
    """None while training goes on."""
    options: Mapping[str, Any]
    """The options of `fit` that shaped the run, with the defaults filled in."""
    left_out: Mapping[str | int, int] = field(default_factory=dict)
    """The number of wild cells in each column that had any, by its name or else its place."""
    folds: tuple[Fold, ...] = ()
    """Those whose held-out scores give `model` its p-values."""

    @property
    def likelihood(self) -> str:
        return self.model.terms.name

    def __repr__(self) -> str:
        bounds = "".join(
            f", {name}={value:.6g}"
            for record in self.history
            for name, value in record._asdict().items()
            if record.epoch == self.epoch and name.endswith("bound") and value == value
        )
        return f"Run({self.model!r}, epoch={self.epoch}{bounds}, stopped_by={self.stopped_by!r})"


class DivergenceError(ArithmeticError):
    """Training blew up. `model` is the last good one, and `run` has the history up to it."""

    def __init__(self, message: str, run: Run) -> None:
        super().__init__(message)
        self.run, self.model = run, run.model

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.run)
