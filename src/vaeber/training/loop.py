"""Runs a method in slices, and between them records, validates, checks and saves."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from vaeber.estimate.driver import progress_bar
from vaeber.training.checkpoint import Checkpoint, Position
from vaeber.training.method import Method
from vaeber.training.rows import Rows
from vaeber.training.run import DivergenceError, Record, Run, Stop
from vaeber.vae import VAE

_SLICE_WORK = 2**34  # parameters times draws: a few tenths of a second
_SLICE_ROWS = 2**18
_PROBE_ROWS = 64
# How far a typical row's bound may fall below its first value, in units of that value's size.
_UNSOUND_FALL = 3  # training may recover from this, but such a model is never returned
_HOPELESS_FALL = 30
_FAR_OUT = 5  # interquartile ranges below the lower quartile


@dataclass
class Loop:
    method: Method
    validation: Rows | None
    options: Mapping[str, Any]
    checkpoint: Checkpoint | None

    def __post_init__(self) -> None:
        method, checkpoint = self.method, self.checkpoint
        self.recipe, self.at = method.recipe, Position(method.start)
        n, start = method.rows.n, method.start
        self.probed = np.linspace(0, n - 1, min(n, _PROBE_ROWS)).astype(np.intp)
        first = self._health()
        if not math.isfinite(first):
            raise ValueError("the bound overflows before any training: check the scale of x")
        size = abs(first - start.log_constant) + start.n_features
        self.unsound, self.hopeless = first - _UNSOUND_FALL * size, first - _HOPELESS_FALL * size
        # Slices depend on no clock, so that the history's sums keep their bits too.
        work = start.n_parameters * self.recipe.n_samples * method.cost
        self.slice = max(1, min(_SLICE_ROWS, _SLICE_WORK // work) // self.recipe.batch_size)
        if checkpoint is not None and checkpoint.path.exists():
            self.at = checkpoint.load(method)
        elif self.recipe.early_stopping and "model" in self.options:
            _, self.at.best = self._validate(start)  # only a better model replaces a given one

    def run(self, callback: Callable[[Run], object] | None, progress: bool) -> Run:
        per_epoch = self.method.steps_per_epoch
        last, interval = self.recipe.epochs * per_epoch, self.recipe.report_every * per_epoch
        if self.at.step > last:
            raise ValueError(f"the checkpoint is already past epochs={self.recipe.epochs}")
        with progress_bar(progress, self._rows_seen(last)) as advance:
            advance(self._rows_seen(self.at.step))
            while (stop := self._stop(last)) is None:
                report = min(last, (self.at.step // interval + 1) * interval)
                advance(self._advance(range(self.at.step, min(report, self.at.step + self.slice))))
                if self.at.step == report:
                    self._record()
                if self.checkpoint is not None and self.checkpoint.is_due(self.at):
                    self.checkpoint.save(self.method, self.at)
                if self.at.step == report and callback is not None:
                    answer = callback(self._result(None))
                    if isinstance(answer, (bool, np.bool_)) and answer:
                        stop = "callback"
                        break
        if self.checkpoint is not None:
            self.checkpoint.save(self.method, self.at)
        first_candidate = 0 if "model" in self.options else 1
        oldest_wanted = first_candidate if self.recipe.early_stopping else self.at.history[-1].epoch
        if self.at.epoch < oldest_wanted:
            self._diverge("the bound ended far below where it began", self.at.step - 1)
        return self._result(stop)

    def _stop(self, last: int) -> Stop | None:
        if self.recipe.early_stopping and self.at.history:
            waited = self.at.history[-1].epoch - max(self.at.epoch, self.recipe.kl_warmup)
            if waited >= self.recipe.patience:
                return "early stopping"
        return "epochs" if self.at.step == last else None

    def _advance(self, steps: range) -> int:
        """Takes the steps, and gives the number of their rows."""
        began = time.perf_counter()
        with np.errstate(all="ignore"):
            total = self.method.advance(steps)
        if not math.isfinite(total):
            self._diverge("the bound is no longer finite", steps.start)
        self.at.seconds += time.perf_counter() - began
        self.at.step, self.at.total = steps.stop, self.at.total + total
        return self._rows_seen(steps.stop) - self._rows_seen(steps.start)

    def _record(self) -> None:
        at, method = self.at, self.method
        model, health = method.model(), self._health()
        if model is None:
            self._diverge("a weight is no longer finite", at.step - 1)
        if not health > self.hopeless:
            self._diverge(f"a typical row's bound fell to {health:.3g}", at.step - 1)
        epoch, rows_seen = at.step // method.steps_per_epoch, self._rows_seen(at.step)
        bound, merit = self._validate(model)
        mean = at.total / (rows_seen - (at.history[-1].rows_seen if at.history else 0))
        record = Record(epoch, rows_seen, at.seconds, math.nan, bound, math.nan)
        measured: dict[str, Any] = {method.measure: mean}
        at.history.append(record._replace(**measured))
        at.total = 0.0
        if health > self.unsound and (not self.recipe.early_stopping or merit >= at.best):
            at.model, at.epoch, at.best = model, epoch, merit

    @np.errstate(all="ignore")
    def _validate(self, model: VAE) -> tuple[float, float]:
        """The mean held-out bound, and the merit that early stopping goes by.

        The merit is the mean objective with far-out rows raised to a floor. As a model sharpens,
        one such row would otherwise outweigh the gains of all others.
        """
        if self.validation is None:
            return math.nan, math.nan
        bounds, values = self.method.validate(model, self.validation)
        low, high = np.quantile(np.fmax(values, -1e300), [0.25, 0.75], method="higher")
        return float(bounds.mean()), float(np.fmax(values, low - _FAR_OUT * (high - low)).mean())

    @np.errstate(all="ignore")
    def _health(self) -> float:
        """The median, because one far-out row may score absurdly under a sound model."""
        return float(np.median(self.method.probe(self.probed)))

    def _diverge(self, symptom: str, step: int) -> NoReturn:
        raise DivergenceError(
            f"training diverged in epoch {step // self.method.steps_per_epoch + 1}: {symptom}. "
            f"Lower learning_rate (it is {self.recipe.learning_rate:g}) or check the scale of x. "
            f"This error's .model is the last good one, from epoch {self.at.epoch}",
            self._result("divergence"),
        )

    def _rows_seen(self, step: int) -> int:
        epochs, batches = divmod(step, self.method.steps_per_epoch)
        return epochs * self.method.rows.n + batches * self.recipe.batch_size

    def _result(self, stop: Stop | None) -> Run:
        return Run(self.at.model, tuple(self.at.history), self.at.epoch, stop, self.options)
