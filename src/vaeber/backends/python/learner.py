"""Reparameterised gradients, the optimisers and the minibatch loop (Algorithm 1)."""

import math
from typing import get_args

import numpy as np

from vaeber.backends import keys
from vaeber.backends.protocol import Objective, Optimizer, Schedule, Slot
from vaeber.backends.python import noise, passes
from vaeber.backends.python.engine import PythonEngine
from vaeber.backends.python.functions import LOG_2PI, log_sum_exp
from vaeber.data.types import Array, Floats
from vaeber.model import Network


class PythonLearner(PythonEngine):
    def __init__(self, network: Network) -> None:
        super().__init__(network)
        self.state = {
            slot: np.zeros(network.n_parameters, network.dtype) for slot in get_args(Slot)
        }
        # The layers are views of the flat vector, so a change to it reaches them.
        self.state["parameters"] = network.flatten()
        self.network = network.viewing(self.state["parameters"])

    def read(self, slot: Slot) -> Array:
        return self.state[slot].copy()

    def write(self, slot: Slot, values: Array) -> None:
        self.state[slot][:] = values

    @np.errstate(all="ignore")
    def latent_gradient(self, x: Array, z: Array, threads: int) -> tuple[Floats, Array]:
        inputs = np.repeat(passes.scaled(self.network, x), z.shape[1], axis=0)
        decoded = passes.decode(self.network, z.reshape(-1, z.shape[-1]))
        log_p, d_mean, d_logvar = passes.log_likelihood(self.network, inputs, decoded)
        return log_p.reshape(z.shape[:2]), decoded.backward(d_mean, d_logvar)[0].reshape(z.shape)

    def gradient(self, x: Array, objective: Objective, threads: int) -> tuple[Floats, Array]:
        values, _, part = self._differentiate(x, objective)
        gradient = np.zeros_like(self.state["parameters"])
        gradient[self._reach(objective)] = part
        return values, gradient

    @np.errstate(all="ignore")
    def train(
        self, x: Array, objective: Objective, optimizer: Optimizer, schedule: Schedule, threads: int
    ) -> float:
        n, size, total = len(x) - len(schedule.gaps), schedule.batch_size, 0.0
        state = [self.state[slot][self._reach(objective)] for slot in get_args(Slot)]
        for step in range(schedule.first_step, schedule.first_step + schedule.steps):
            epoch, batch = divmod(step, math.ceil(n / size))
            rows = np.arange(batch * size, min(batch * size + size, n))
            if schedule.shuffle:
                rows = keys.shuffled(rows, n, objective.rule.seed, epoch)
                rows += np.searchsorted(schedule.gaps, rows, side="right")
            ramp = min(1, (step + 1) / max(1, schedule.kl_warmup_steps))
            now = objective._replace(
                rule=objective.rule._replace(seed=keys.step_seed(objective.rule.seed, step)),
                kl_weight=objective.kl_weight * ramp,
            )
            _, reported, gradient = self._differentiate(x[rows], now)
            total += float(reported.sum())
            if not math.isfinite(total):
                break
            optimizer.ascend(step, gradient / len(rows), *state)
        return total

    def _reach(self, objective: Objective) -> slice:
        split = self.network.n_encoder_parameters
        ends = {"bound": (0, None), "encoder": (0, split), "decoder": (split, None)}
        return slice(*ends[objective.kind])

    @np.errstate(all="ignore")
    def _differentiate(self, x: Array, objective: Objective) -> tuple[Floats, Floats, Array]:
        """Each row's objective and reported value, and the gradient in the layers reached."""
        network, z, weights = self.network, objective.z, objective.weights
        row_keys = noise.row_keys(x, objective.rule.seed)
        inputs = passes.scaled(network, x)
        if objective.binarize:
            inputs = noise.binarize(inputs, row_keys)
        weight = (np.ones(len(x)) if weights is None else weights).astype(network.dtype)[:, None]
        if z is None:
            return self._differentiate_bound(inputs, row_keys, objective, weight)
        if objective.kind == "decoder":
            forward = passes.decode(network, z)
            values, d_mean, d_logvar = passes.log_likelihood(network, inputs, forward)
        else:
            forward = passes.encode(network, inputs)
            inverse_sigma = np.exp(-forward.logvar / 2)
            eps = (z - forward.mean) * inverse_sigma
            values = -(eps**2 + forward.logvar + LOG_2PI).sum(axis=1, dtype=np.float64) / 2
            d_mean, d_logvar = eps * inverse_sigma, (eps**2 - 1) / 2
        return values, values, forward.backward(weight * d_mean, weight * d_logvar)[1]

    def _differentiate_bound(
        self, inputs: Array, row_keys: Array, objective: Objective, weight: Array
    ) -> tuple[Floats, Floats, Array]:
        network, draws, beta = self.network, objective.rule, objective.kl_weight
        n, count, m = len(inputs), draws.n_samples, network.latent_dim
        encoded = passes.encode(network, inputs)
        mu, logvar = encoded.mean, encoded.logvar
        eps = noise.normals(row_keys, draws, np.arange(count), m).astype(mu.dtype)
        spread = np.exp(logvar / 2)[:, None] * eps
        z = mu[:, None] + spread
        decoded = passes.decode(network, z.reshape(-1, m))
        log_p, *d_outputs = passes.log_likelihood(network, inputs.repeat(count, axis=0), decoded)
        log_p = log_p.reshape(n, count)

        # `ratio` is the KL or its one-draw estimate. It depends on mu and logvar directly, and
        # through z with gradient `pull`.
        if draws.estimator == "B":
            latent_kl, kl_d_mu, kl_d_logvar = passes.closed_kl(network.prior, mu, logvar)
            ratio, pull = latent_kl.sum(axis=1, dtype=np.float64)[:, None], np.zeros_like(z)
        else:
            ratio, pull = passes.log_ratio(network.prior, z, eps, logvar)
            kl_d_mu, kl_d_logvar = np.zeros_like(mu), np.full_like(mu, -0.5)
        log_w = log_p - beta * ratio
        if draws.estimator == "importance":
            values = log_sum_exp(log_w) - math.log(count)
            shares = np.exp(log_w - values[:, None])
        else:
            values, shares = log_w.mean(axis=1), np.ones_like(log_w)
        shares = (weight * shares / count).astype(mu.dtype).reshape(-1, 1)

        d_z, decoder_gradient = decoded.backward(*(shares * part for part in d_outputs))
        d_z = (d_z - beta * shares * pull.reshape(-1, m)).reshape(z.shape)
        d_mu = d_z.sum(axis=1) - beta * weight * kl_d_mu
        d_logvar = (d_z * spread).sum(axis=1) / 2 - beta * weight * kl_d_logvar
        gradient = np.concatenate([encoded.backward(d_mu, d_logvar)[1], decoder_gradient])
        return values, (log_p - ratio).mean(axis=1), gradient
