"""AEVB by the paper's recipe in JAX and PyTorch. Each call trains afresh and gives the weights."""

from functools import partial
from typing import Any

import numpy as np

from benchmarks.peers.libraries import JaxOps, TorchOps
from benchmarks.peers.neural import elbo, weights_of
from benchmarks.suite.inputs import Array
from benchmarks.suite.workload import Variants
from vaeber import VAE

BATCH, _RATE, _EPSILON, _IDLE_STEPS = 100, 0.02, 1e-8, 100


def _schedule(n: int, epochs: int) -> tuple[Array, Array]:
    """The rows and the step size of each minibatch."""
    random = np.random.default_rng(0)
    batches = np.concatenate([random.permutation(n) for _ in range(epochs)]).reshape(-1, BATCH)
    return batches, np.where(np.arange(len(batches)) < _IDLE_STEPS, 0, _RATE).astype(np.float32)


def train_jax(start: VAE, x: Array, epochs: int) -> Variants:
    import jax

    def step(data: Any, state: Any, batch: Any, rate: Any) -> Any:
        w, squares, key = state
        key, noise = jax.random.split(key)
        slopes = jax.grad(lambda w: elbo(1)(JaxOps(noise), w, data[batch])[0].mean())(w)
        slopes = {name: slopes[name] - w[name] / len(data) for name in w}
        squares = {name: squares[name] + slopes[name] ** 2 for name in w}
        spread = {name: jax.numpy.sqrt(squares[name]) + _EPSILON for name in w}
        return {name: w[name] + rate * slopes[name] / spread[name] for name in w}, squares, key

    @partial(jax.jit, donate_argnums=1)
    def scanned(data: Any, state: Any, *schedule: Any) -> Any:
        return jax.lax.scan(lambda state, at: (step(data, state, *at), None), state, schedule)[0]

    jitted = jax.jit(step, donate_argnums=1)

    def stepped(data: Any, state: Any, *schedule: Any) -> Any:
        for batch, rate in zip(*schedule, strict=True):
            state = jitted(data, state, batch, rate)
        return state

    data = jax.device_put(x)

    def call(loop: Any) -> Any:
        w = jax.device_put(weights_of(start))
        state = w, jax.tree.map(jax.numpy.zeros_like, w), jax.random.key(0)
        return jax.device_get(loop(data, state, *_schedule(len(x), epochs))[0])

    return {"scan": partial(call, scanned), "jitted step": partial(call, stepped)}


def train_torch(start: VAE, x: Array, epochs: int, compiled: bool = False) -> Variants:
    import torch

    ops, data, bound = TorchOps(), torch.from_numpy(x), elbo(1)

    def loss(w: Any, batch: Any) -> Any:
        return -bound(ops, w, data.index_select(0, batch))[0].mean()

    objective = torch.compile(loss, dynamic=False) if compiled else loss

    def call() -> Any:
        w = {
            name: torch.tensor(each, requires_grad=True) for name, each in start.parameters.items()
        }
        optimizer = torch.optim.Adagrad(
            w.values(), weight_decay=1 / len(x), eps=_EPSILON, fused=True
        )
        for batch, rate in zip(*_schedule(len(x), epochs), strict=True):
            optimizer.param_groups[0]["lr"] = float(rate)
            optimizer.zero_grad()
            objective(w, torch.from_numpy(batch)).backward()
            optimizer.step()
        return {name: each.detach().numpy() for name, each in w.items()}

    return {"fused Adagrad": call}
