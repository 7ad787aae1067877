"""Monte Carlo EM (Appendix E): HMC draws z from the true posterior, and the decoder fits it."""

from collections.abc import Mapping

import numpy as np

from vaeber.backends.protocol import Objective
from vaeber.data import Array, Floats
from vaeber.estimate.chains import hmc
from vaeber.estimate.chains.annealing import annealed_log_likelihood
from vaeber.training.method import Method
from vaeber.training.recipe import Purpose, generator
from vaeber.training.rows import Rows
from vaeber.vae import VAE

LEAPFROG_STEPS = 10
UPDATES = 5
TARGET_ACCEPTANCE = 0.9
_FIRST_STEP_SIZE = 0.1
_ADAPTATION_GAIN = 0.2
_TEMPERATURES = 100


class MonteCarloEm(Method):
    """Each row keeps one chain from visit to visit, and all chains share one step size."""

    measure = "acceptance"
    cost = 8

    def adopt(self, model: VAE) -> VAE:
        return model.without_encoder().changed(weight_logvar=None)

    def prepare(self) -> None:
        model, random = self.start, generator(self.recipe.seed, Purpose.CHAINS)
        self.z = model.prior.sample(self.rows.n, model.latent_dim, random).astype(model.dtype)
        self.step_size = np.array(_FIRST_STEP_SIZE)

    def advance(self, steps: range) -> float:
        learner, total = self.learner, 0.0
        for step, numbers in self._minibatches(steps):
            random = self._random(step)
            x = self._observed(self.rows.take(numbers), random)
            density = hmc.posterior_density(learner, self.start.prior_density, x, self.threads)
            state = density(self.z[numbers, None])
            state, accepted = hmc.transition(density, state, self.step_size, LEAPFROG_STEPS, random)
            self.z[numbers] = z = np.ascontiguousarray(state.z[:, 0])
            rate = float(accepted.mean())
            self.step_size = hmc.adapt(self.step_size, rate, TARGET_ACCEPTANCE, _ADAPTATION_GAIN)
            for update in range(UPDATES * step, UPDATES * (step + 1)):
                recon = self._update(x, Objective("decoder", z=z), update)
                if not np.isfinite(recon):
                    return recon
            total += rate * len(x)
        return total

    def state(self) -> dict[str, Array]:
        return super().state() | {"z": self.z, "step_size": self.step_size}

    def restore(self, state: Mapping[str, Array]) -> None:
        super().restore(state)
        self.z, self.step_size = state["z"].copy(), state["step_size"]

    def probe(self, numbers: Array) -> Floats:
        x, z = self.rows.take(numbers), self.z[numbers, None]
        return self.learner.latent_gradient(x, z, self.threads)[0][:, 0]

    def validate(self, model: VAE, rows: Rows) -> tuple[Floats, Floats]:
        """Without an encoder, a short annealed importance sampling gives the lower bound."""
        values = annealed_log_likelihood(
            model.with_input_steps(None),
            self._held_out(rows),
            n_steps=_TEMPERATURES,
            n_chains=2,
            n_leapfrog=3,
            seed=self.recipe.seed,
            nan_policy="marginalize",
            n_threads=self.threads or None,
            backend=self.backend.name,
        ).log_likelihood_per_point
        return values, values
