"""Chains that tune themselves during a warm-up, and then sample under a fixed kernel."""

import math
from typing import Any, NamedTuple

import numpy as np

from vaeber.data import Array, Floats, Random
from vaeber.estimate.chains import hmc
from vaeber.estimate.chains.fitted import Coordinates

MAX_DRAWS = 2**16
MIN_WARMUP = 30
FIRST_STEP = 0.5
"""In the coordinates of a fit."""
_ACCEPTANCE = 0.8


class Trace(NamedTuple):
    """z is rows x chains x draws x latents, and log_p likewise. Acceptance is each row's mean."""

    z: Array
    log_p: Floats
    acceptance: Floats


class Sampler:
    """Each chain starts at the origin of its coordinates, and has its own step in each of them."""

    def __init__(
        self, density: hmc.LogDensity, start: Coordinates, step: Any, leaps: int, random: Random
    ):
        self.density, self.coordinates = start.density(density), start
        self.n_leapfrog, self.random = leaps, random
        self.state = self.density(np.zeros_like(start.origin))
        self.step_size = np.broadcast_to(step, start.origin.shape)

    @property
    def moves(self) -> Array:
        """Each chain's step in each coordinate, as a vector in z. It needs their factor."""
        return np.asarray(self.step_size[..., None] * self.coordinates.factor)

    def warm_up(self, n_transitions: int) -> None:
        """A third to settle, a third to measure the widths, and a third to tune."""
        third = n_transitions // 3
        for _ in range(n_transitions - 2 * third):
            self._move(gain=1.5)
        self._reshape_steps(third)
        for index in range(third):
            self._move(gain=1 / math.sqrt(1 + index))

    def draw(self, count: int) -> Trace:
        rows, chains, m = self.state.z.shape
        z = np.empty((rows, chains, count, m), self.state.z.dtype)
        log_p, accepted = np.empty((rows, chains, count)), np.zeros(rows)
        for index in range(count):
            accepted += self._move().mean(axis=1)
            z[:, :, index], log_p[:, :, index] = self.coordinates.z(self.state.z), self.state.log_p
        return Trace(z, log_p, accepted / count)

    def _move(self, gain: float = 0.0) -> Floats:
        self.state, acceptance = hmc.transition(
            self.density, self.state, self.step_size, self.n_leapfrog, self.random
        )
        if gain:
            self.step_size = hmc.adapt(self.step_size, acceptance[..., None], _ACCEPTANCE, gain)
        return acceptance

    def _reshape_steps(self, n_transitions: int) -> None:
        """Makes steps proportional to the coordinates' widths, and keeps the tightest one's step.

        Under a normal density, var(z) / var(gradient) is sigma^4 over any stretch of a chain,
        however short. So a few transitions are enough.
        """
        origin = np.array([self.state.z, self.state.gradient], np.float64)
        sums, squares = np.zeros((2, *origin.shape))
        for _ in range(n_transitions):
            self._move(gain=1.0)
            offset = np.array([self.state.z, self.state.gradient]) - origin
            sums += offset
            squares += offset**2
        spread_z, spread_gradient = squares - sums**2 / (n_transitions + 1)
        width = (spread_z / spread_gradient) ** 0.25
        steps = width * np.minimum((self.step_size / width).max(axis=-1, keepdims=True), 1)
        self.step_size = np.where(steps > 0, steps, self.step_size)  # NaN where a chain never moved
