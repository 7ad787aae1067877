"""Auto-encoding variational Bayes (Algorithm 1)."""

import math

from vaeber.backends.protocol import Schedule
from vaeber.training.method import Method


class Aevb(Method):
    def advance(self, steps: range) -> float:
        learner, objective, optimizer = self.learner, self.objective, self.optimizer
        warmup = math.ceil(self.recipe.kl_warmup * self.steps_per_epoch)
        if self.rows.array is not None:
            size, gaps = self.recipe.batch_size, self.rows.gaps
            schedule = Schedule(size, steps.start, len(steps), warmup, gaps)
            return learner.train(self.rows.array, objective, optimizer, schedule, self.threads)
        # The same steps, for rows that the backend cannot gather by itself.
        total = 0.0
        for step, numbers in self._minibatches(steps):
            total += self._update(self.rows.take(numbers), objective, step, warmup)
        return total
