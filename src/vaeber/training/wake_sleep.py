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
            total += self._wake(self._observed(self.rows.take(numbers), random), step, random)
            if not np.isfinite(self._sleep(len(numbers), step, random)):
                return np.nan
        return total

    def _wake(self, x: Array, step: int, random: Random) -> float:
        """Raises log p(x | z) at z drawn from q(z | x). Gives the rows' bound by estimator A."""
        mu, logvar = self.learner.encode(x, self.threads)
        eps = random.standard_normal(mu.shape, mu.dtype)
        z = mu + np.exp(logvar / 2) * eps
        recon = self._update(x, Objective("decoder", z=z), step)
        return recon - float(self.start.prior.log_ratio(z[:, None], eps[:, None], logvar)[0].sum())

    def _sleep(self, n: int, step: int, random: Random) -> float:
        """Raises log q(z | x) at n pairs drawn from p(z) p(x | z)."""
        model = self.start
        z = model.prior.sample(n, model.latent_dim, random).astype(model.dtype)
        outputs, binary = self.learner.decode(z, self.threads), model.terms.binary
        if binary:  # as probabilities, which the backend draws from faster than NumPy
            dreams = (1 + np.tanh(np.hstack(outputs) / 2)) / 2
        else:
            dreams = model.terms.sample(outputs, random)
        objective = Objective("encoder", self.objective.rule, binarize=binary, z=z)
        return self._update(model.unscaled(dreams), objective, step)
