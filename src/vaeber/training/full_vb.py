"""Full variational Bayes (Appendix F): a diagonal Gaussian over the decoder's weights too."""

import math
from collections.abc import Mapping

import numpy as np

from vaeber.backends.keys import step_seed
from vaeber.data import Array, checks
from vaeber.model.frozen import require_type
from vaeber.training.method import Method
from vaeber.vae import VAE

_FIRST_SIGMA = 0.01


class FullVb(Method):
    """Optimises one vector: the encoder's weights, the decoder's means, then their log sigmas."""

    cost = 8

    def adopt(self, model: VAE) -> VAE:
        logvar = model.weight_logvar
        if logvar is None:
            size = model.n_parameters - model.n_encoder_parameters
            logvar = np.full(size, 2 * math.log(_FIRST_SIGMA))
        return super().adopt(model).changed(weight_logvar=logvar)

    def prepare(self) -> None:
        self.split, self.end = self.start.n_encoder_parameters, self.start.n_parameters
        self.vector = np.concatenate([self.start.flatten(), np.divide(_logvar(self.start), 2)])
        self.moments = np.zeros((2, len(self.vector)), self.start.dtype)

    def advance(self, steps: range) -> float:
        optimizer, total = self.optimizer._replace(decay=0.0), 0.0
        for step, numbers in self._minibatches(steps):
            bound, gradient = self.differentiate(self.rows.take(numbers), step)
            gradient[: self.split] -= self.optimizer.decay * self.vector[: self.split]
            optimizer.ascend(step, gradient, self.vector, *self.moments)
            total += bound * len(numbers)
        self.learner.write("parameters", self.vector[: self.end])  # validation sees the means
        return total

    def differentiate(self, x: Array, step: int) -> tuple[float, Array]:
        """The rows' mean bound at one draw of the weights, less KL(q(theta) || N(0, I)) / N, and
        its gradient in the vector."""
        encoder, mu, log_sigma = np.split(self.vector, [self.split, self.end])
        sigma, n = np.exp(log_sigma), self.rows.n
        offset = sigma * self._random(step).standard_normal(len(mu), mu.dtype)
        self.learner.write("parameters", np.concatenate([encoder, mu + offset]))
        rule = self.objective.rule._replace(seed=step_seed(self.recipe.seed, step))
        objective = self.objective._replace(rule=rule)
        bounds, gradient = self.learner.gradient(x, objective, self.threads)
        d_encoder, d_theta = np.split(gradient / len(x), [self.split])
        variance = sigma**2
        kl = (mu**2 + variance - 1 - 2 * log_sigma).sum(dtype=np.float64) / 2
        parts = [d_encoder, d_theta - mu / n, d_theta * offset + (1 - variance) / n]
        return float(bounds.mean() - kl / n), np.concatenate(parts)

    def state(self) -> dict[str, Array]:
        return {"vector": self.vector, "moments": self.moments}

    def restore(self, state: Mapping[str, Array]) -> None:
        self.vector[:], self.moments[:] = state["vector"], state["moments"]

    def model(self) -> VAE | None:
        model, logvar = self._holding(self.vector[: self.end]), 2 * self.vector[self.end :]
        if model is None or not np.isfinite(logvar).all():
            return None
        return model.changed(weight_logvar=logvar)


def draw_model(model: VAE, seed: int = 0) -> VAE:
    """An ordinary model whose decoder is one draw from a full-VB model's posterior over weights."""
    require_type(model, "model", VAE)
    sigma, weights = np.exp(_logvar(model) / 2), model.flatten()
    random = np.random.default_rng(checks.seed(seed))
    weights[model.n_encoder_parameters :] += sigma * random.standard_normal(len(sigma))
    return model.with_parameters(model.unflatten(weights)).changed(weight_logvar=None)


def _logvar(model: VAE) -> Array:
    if model.weight_logvar is None:
        raise ValueError("model has no posterior over weights: train it with method='full-vb'")
    return model.weight_logvar
