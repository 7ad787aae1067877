"""What the four learning methods share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import ClassVar, get_args

import numpy as np

from vaeber.backends.keys import minibatches
from vaeber.backends.protocol import Backend, Objective, Rule, Schedule, Slot
from vaeber.data import Array, Floats, Random
from vaeber.estimate.request import choose_rule
from vaeber.training.recipe import Purpose, Recipe, generator
from vaeber.training.rows import Rows
from vaeber.vae import VAE

_VALIDATION_DRAWS = 4


class Method(ABC):
    """Takes numbered steps. Its `state` and the step number decide all that follows."""

    measure: ClassVar[str] = "train_bound"
    """The field of a `Record` that is the mean over rows of what `advance` sums."""
    cost: ClassVar[int] = 1
    """The work of a step, in steps of AEVB."""

    def __init__(self, start: VAE, rows: Rows, recipe: Recipe, backend: Backend, threads: int):
        self.start, self.rows, self.recipe = self.adopt(start), rows, recipe
        self.optimizer, self.backend, self.threads = recipe.update, backend, threads
        self.objective = recipe.objective(self.start)
        self.learner = backend.learner(self.start)
        self.steps_per_epoch = math.ceil(rows.n / recipe.batch_size)
        self.prepare()

    def adopt(self, model: VAE) -> VAE:
        """The model with only the parts that this method trains."""
        model.require_encoder("only method='mcem' can go on from it")
        return model if model.weight_logvar is None else model.changed(weight_logvar=None)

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
        value, recon, kl = self._score(self.rows.take(numbers), self.objective.rule)
        # A KL that the objective does not hold down may grow without any harm.
        weight = 0 if self.recipe.kl_warmup else min(1, self.recipe.kl_weight)
        return np.maximum(value, recon - weight * kl)

    def validate(self, model: VAE, rows: Rows) -> tuple[Floats, Floats]:
        """Each held-out row's bound, and its value of the objective, with the same noise always."""
        rule = self.objective.rule
        if rule.estimator != "importance":
            rule = choose_rule(model, None, _VALIDATION_DRAWS, rule.seed, replicates=1)
        value, recon, kl = np.hstack([self._score(x, rule) for x in self._held_out(rows)])
        return recon - kl, value + (1 - self.recipe.kl_weight) * kl

    def _score(self, x: Array, rule: Rule) -> list[Floats]:
        scores = self.learner.score(
            x, self.learner.encode(x, self.threads, True), rule, self.threads
        )
        return [scores.columns[key] for key in (rule.metric, "recon", "kl")]

    def _update(self, x: Array, objective: Objective, step: int, warmup: int = 0) -> float:
        """One step on these very rows."""
        schedule = Schedule(len(x), step, 1, warmup, shuffle=False)
        return self.learner.train(x, objective, self.optimizer, schedule, self.threads)

    def _held_out(self, rows: Rows) -> Iterator[Array]:
        random = generator(self.recipe.seed, Purpose.VALIDATION)
        return (self._observed(block, random) for _, block in rows.blocks())

    def _minibatches(self, steps: range) -> Iterator[tuple[int, Array]]:
        return minibatches(self.rows.n, self.recipe.batch_size, self.recipe.seed, steps)

    def _random(self, step: int) -> Random:
        return generator(self.recipe.seed, Purpose.STEP, step)

    def _observed(self, x: Array, random: Random) -> Array:
        """The rows, freshly binarised if the recipe says so."""
        if not self.recipe.binarize:
            return x
        cells = x[:, : self.start.n_features]
        chance = np.asarray(
            self.start.scaler.apply(cells) if self.start.scaler else cells, np.float32
        )
        drawn = random.random(cells.shape, np.float32) < chance
        return self._in_place_of(x, np.where(np.isnan(chance), chance, drawn))

    def _in_place_of(self, x: Array, scaled: Array) -> Array:
        """Rows with these features, and the covariates of x."""
        rows, model = self.start.unscaled(scaled), self.start
        return np.hstack([rows, x[:, model.n_features :]]) if model.n_covariates else rows

    def _holding(self, flat: Array) -> VAE | None:
        finite = np.isfinite(flat).all()
        return self.start.with_parameters(self.start.unflatten(flat)) if finite else None
