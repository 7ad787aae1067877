"""Reparameterised gradients, the optimisers and the minibatch loop (Algorithm 1)."""

import math
from typing import get_args

import numpy as np

from vaeber.backends import keys
from vaeber.backends.protocol import Gradients, Objective, Optimizer, Schedule, Slot
from vaeber.backends.python import noise, passes
from vaeber.backends.python.engine import PythonEngine
from vaeber.backends.reach import require_backward
from vaeber.data import Array, Floats
from vaeber.model.families import Gaussian
from vaeber.model.functions import log_sum_exp
from vaeber.model.graph import Graph


class PythonLearner(PythonEngine):
    def __init__(self, model: Graph, gradients: Gradients = "parameters") -> None:
        require_backward(model, gradients)
        super().__init__(model)
        self.state = {slot: np.zeros(model.n_parameters, model.dtype) for slot in get_args(Slot)}
        # The nodes' tensors are views of the flat vector, so a change to it reaches them.
        self.state["parameters"] = model.flatten()
        self.model = model.holding(model.unflatten(self.state["parameters"]))

    def read(self, slot: Slot) -> Array:
        return self.state[slot].copy()

    def write(self, slot: Slot, values: Array) -> None:
        self.state[slot][:] = values

    @np.errstate(all="ignore")
    def latent_gradient(self, x: Array, z: Array, threads: int) -> tuple[Floats, Array]:
        inputs = np.repeat(passes.loaded(self.model, x), z.shape[1], axis=0)
        decoded = passes.decode(self.model, z.reshape(-1, z.shape[-1]), inputs)
        log_p = passes.log_likelihood(self.model, inputs, decoded)
        d_z, _ = decoded.backward(self.model.terms.gradient(inputs, decoded.outputs))
        return log_p.reshape(z.shape[:2]), d_z.reshape(z.shape)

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
        steps = range(schedule.first_step, schedule.first_step + schedule.steps)
        seed = objective.rule.seed if schedule.shuffle else None
        for step, rows in keys.minibatches(n, size, seed, steps):
            if schedule.shuffle:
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
        split = self.model.n_encoder_parameters
        ends = {"bound": (0, None), "encoder": (0, split), "decoder": (split, None)}
        return slice(*ends[objective.kind])

    @np.errstate(all="ignore")
    def _differentiate(self, x: Array, objective: Objective) -> tuple[Floats, Floats, Array]:
        """Each row's objective and reported value, and the gradient in the layers reached."""
        model, z, weights = self.model, objective.z, objective.weights
        row_keys = noise.row_keys(self.model, x, objective.rule.seed)
        inputs = passes.loaded(model, x)
        if objective.binarize:
            x, others = np.hsplit(inputs, [model.n_features])
            inputs = np.hstack([noise.binarize(x, row_keys), others])
        weight = (np.ones(len(x)) if weights is None else weights).astype(model.dtype)[:, None]
        if z is None:
            return self._differentiate_bound(inputs, row_keys, objective, weight)
        if objective.kind == "decoder":
            forward = passes.decode(model, z, inputs)
            values = passes.log_likelihood(model, inputs, forward)
            deltas = model.terms.gradient(inputs, forward.outputs)
        else:
            forward = passes.encode(model, inputs)
            cells = Gaussian.log_density(z, forward.outputs) + Gaussian.constant
            values = cells.sum(axis=1, dtype=np.float64)
            deltas = Gaussian.gradient(z, forward.outputs)
        return values, values, forward.backward([weight * delta for delta in deltas])[1]

    def _differentiate_bound(
        self, inputs: Array, row_keys: Array, objective: Objective, weight: Array
    ) -> tuple[Floats, Floats, Array]:
        model, rule, beta = self.model, objective.rule, objective.kl_weight
        n, count, m = len(inputs), rule.n_samples, model.latent_dim
        encoded = passes.encode(model, inputs)
        mu, logvar = encoded.outputs
        eps = noise.normals(row_keys, rule, np.arange(count), m).astype(mu.dtype)
        spread = np.exp(logvar / 2)[:, None] * eps
        z = mu[:, None] + spread
        repeated = inputs.repeat(count, axis=0)
        decoded = passes.decode(model, z.reshape(-1, m), repeated)
        log_p = passes.log_likelihood(model, repeated, decoded).reshape(n, count)

        # `ratio` is the KL or its one-draw estimate. It depends on mu and logvar directly, and
        # through z with gradient -`pull`.
        if rule.estimator == "B":
            latent_kl, kl_d_mu, kl_d_logvar = model.prior.closed_kl(mu, logvar)
            ratio, pull = latent_kl.sum(axis=1, dtype=np.float64)[:, None], np.zeros_like(z)
        else:
            ratio, pull = model.prior.log_ratio(z, eps, logvar)
            kl_d_mu, kl_d_logvar = np.zeros_like(mu), np.full_like(mu, -0.5)
        log_w = log_p - beta * ratio
        if rule.estimator == "importance":
            values = log_sum_exp(log_w) - math.log(count)
            shares = np.exp(log_w - values[:, None])
        else:
            values, shares = log_w.mean(axis=1), np.ones_like(log_w)
        shares = (weight * shares / count).astype(mu.dtype).reshape(-1, 1)

        deltas = model.terms.gradient(repeated, decoded.outputs)
        d_z, decoder_gradient = decoded.backward([shares * delta for delta in deltas])
        d_z = (d_z + beta * shares * pull.reshape(-1, m)).reshape(z.shape)
        d_mu = d_z.sum(axis=1) - beta * weight * kl_d_mu
        d_logvar = (d_z * spread).sum(axis=1) / 2 - beta * weight * kl_d_logvar
        gradient = np.concatenate([encoded.backward([d_mu, d_logvar])[1], decoder_gradient])
        return values, (log_p - ratio).mean(axis=1), gradient
