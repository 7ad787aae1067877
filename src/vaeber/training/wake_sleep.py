"""Wake-sleep (Hinton et al. 1995): each network learns from what the other one draws."""

import numpy as np

from vaeber.backends.protocol import Objective
from vaeber.data import Array, Random
from vaeber.training.method import Method


class WakeSleep(Method):
    cost = 2

    def advance(self, steps: range) -> float:
        total = 0.0
        for step, numbers in self._minibatches(steps):
            random = self._random(step)
            x = self._observed(self.rows.take(numbers), random)
            total += self._wake(x, step, random)
            if not np.isfinite(self._sleep(x, step, random)):
                return np.nan
        return total

    def _wake(self, x: Array, step: int, random: Random) -> float:
        """Raises log p(x | z) at z drawn from q(z | x). Gives the rows' bound by estimator A."""
        mu, logvar = self.learner.encode(x, self.threads, True)
        eps = random.standard_normal(mu.shape, mu.dtype)
        z = mu + np.exp(logvar / 2) * eps
        recon = self._update(x, Objective("decoder", z=z), step)
        return recon - float(self.start.prior.log_ratio(z[:, None], eps[:, None], logvar)[0].sum())

    def _sleep(self, x: Array, step: int, random: Random) -> float:
        """Raises log q(z | x) at pairs drawn from p(z) p(x | z), with these rows' context."""
        model, binary = self.start, self.start.terms.binary
        z = model.prior.sample(len(x), model.latent_dim, random).astype(model.dtype)
        inputs = np.hstack([z, model.context(model.scaled(x))]) if model.n_context else z
        outputs = self.learner.decode(inputs, self.threads)
        if binary:  # as probabilities, which the backend draws from faster than NumPy
            dreams = (1 + np.tanh(np.hstack(outputs) / 2)) / 2
        else:
            dreams = model.terms.sample(outputs, random, model.terms.totals(model.scaled(x)))
        objective = Objective("encoder", self.objective.rule, binarize=binary, z=z)
        return self._update(self._in_place_of(x, dreams), objective, step)
