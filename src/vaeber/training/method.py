"""What the four learning methods share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import ClassVar, get_args

import numpy as np

from vaeber.backends.protocol import Backend, Estimator, Optimizer, Slot
from vaeber.data.types import Array, Floats
from vaeber.training.randomness import Purpose, stream
from vaeber.training.recipe import Recipe
from vaeber.training.rows import Rows
from vaeber.vae import VAE, draw_rows

_VALIDATION_DRAWS = 4


class Method(ABC):
    """Takes numbered steps. Its `state` and the step number decide all that follows."""

    measure: ClassVar[str] = "train_bound"
    """The field of a `Record` that is the mean over rows of what `advance` sums."""
    cost: ClassVar[int] = 1
    """The work of a step, in steps of AEVB."""

    def __init__(
        self,
        start: VAE,
        rows: Rows,
        recipe: Recipe,
        optimizer: Optimizer,
        backend: Backend,
        threads: int,
    ) -> None:
        self.start, self.rows, self.recipe = self.adopt(start), rows, recipe
        self.optimizer, self.backend, self.threads = optimizer, backend, threads
        self.objective = recipe.objective(self.start)
        self.learner = backend.learner(self.start)
        self.steps_per_epoch = math.ceil(rows.n / recipe.batch_size)
        self.prepare()

    def adopt(self, model: VAE) -> VAE:
        """The model with only the parts that this method trains."""
        if model.encoder is None:
            raise ValueError("model has no encoder, so only method='mcem' can go on from it")
        return replace(model, weight_logvar=None)

    def prepare(self) -> None:  # noqa: B027
        """Sets up any state beyond the learner's."""

    @abstractmethod
    def advance(self, steps: range) -> float:
        """Takes the steps and sums the `measure` of their rows: not finite if they blew up."""

    def state(self) -> dict[str, Array]:
        return {slot: self.learner.read(slot) for slot in get_args(Slot)}

    def restore(self, state: Mapping[str, Array]) -> None:
        for slot in get_args(Slot):
            self.learner.write(slot, state[slot])

    def model(self) -> VAE | None:
        """The model as it stands, or None if a parameter is not finite."""
        return self._holding(self.learner.read("parameters"))

    def probe(self, numbers: Array) -> Floats:
        """A cheap score of some training rows that falls steeply when training blows up."""
        x, draws = self.rows.take(numbers), self.objective.draws
        mu, logvar = self.learner.encode(x, self.threads)
        scores = self.learner.score(x, mu, logvar, draws, False, self.threads)
        # A KL that the objective does not hold down may grow without any harm.
        weight = 0 if self.recipe.kl_warmup else min(1, self.recipe.kl_weight)
        return np.maximum(scores.value, scores.recon - weight * scores.kl)

    def validate(self, model: VAE, rows: Rows) -> tuple[Floats, Floats]:
        """Each held-out row's bound, and its value of the objective, with the same noise always."""
        draws = self.objective.draws
        if draws.estimator != "importance":
            estimator: Estimator = "A" if model.prior.components > 1 else "B"
            draws = draws._replace(estimator=estimator, n_samples=_VALIDATION_DRAWS)
        parts = []
        for x in self._held_out(rows):
            mu, logvar = self.learner.encode(x, self.threads)
            parts.append(self.learner.score(x, mu, logvar, draws, False, self.threads)[:3])
        value, recon, kl = map(np.concatenate, zip(*parts, strict=True))
        return recon - kl, value + (1 - self.recipe.kl_weight) * kl

    def _held_out(self, rows: Rows) -> Iterator[Array]:
        random = stream(self.recipe.seed, Purpose.VALIDATION)
        return (self._observed(block, random) for _, block in rows.blocks())

    def _minibatches(self, steps: range) -> Iterator[tuple[int, Array]]:
        return self.rows.minibatches(self.recipe.batch_size, self.recipe.seed, steps)

    def _random(self, step: int) -> "np.random.Generator":
        return stream(self.recipe.seed, Purpose.STEP, step)

    def _observed(self, x: Array, random: "np.random.Generator") -> Array:
        """The rows, freshly binarised if the recipe says so, in raw units."""
        if not self.recipe.binarize:
            return x
        p = self.start.scaler.apply(x) if self.start.scaler else x
        return self.start._unscale(draw_rows(p.astype(np.float32, copy=False), None, random))

    def _holding(self, parameters: Array) -> VAE | None:
        if not np.isfinite(parameters).all():
            return None
        return self.start.with_parameters(self.start.unflatten(parameters))
