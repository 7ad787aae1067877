"""Hamiltonian Monte Carlo (Neal 2011) on many chains at once.

z is rows x chains x latents, in the model's dtype. Each leapfrog step is one forward and backward
pass of the decoder over all of it.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from vaeber.backends.protocol import Learner
from vaeber.data import Array, Floats, Random
from vaeber.model.functions import dot
from vaeber.model.prior import Density


class State(NamedTuple):
    """Where the chains are, with a log density (rows x chains) and its gradient there."""

    z: Array
    log_p: Floats
    gradient: Array
    target: "State | None" = None
    """Under a tempered density, the untempered state at z, which the next temperature reuses."""


LogDensity: TypeAlias = Callable[[Array], State]
"""`log_density(z)` is the state from which chains at z start."""


def states(density: Density) -> LogDensity:
    return lambda z: State(z, *density(z))


def posterior_density(learner: Learner, prior: Density, x: Array, threads: int = 0) -> LogDensity:
    """log p(x, z) for each row of x, under the learner's parameters at the time of each call."""

    def log_density(z: Array) -> State:
        log_prior, pull = prior(z)
        recon, gradient = learner.latent_gradient(x, z, threads)
        return State(z, recon + log_prior, gradient + pull)

    return log_density


@np.errstate(all="ignore")
def transition(
    log_density: LogDensity, state: State, step_size: Array | float, n_leapfrog: int, random: Random
) -> tuple[State, Floats]:
    """One proposal and Metropolis test; the next state and each chain's acceptance probability.

    `step_size` broadcasts against z; a step for each latent acts as a diagonal mass matrix. Each
    chain's step is jittered by up to a factor sqrt(2), so that no trajectory is periodic. A
    proposal that overflows is rejected.
    """
    z, chains = state.z, state.log_p.shape
    jitter = np.exp((random.random((*chains, 1), z.dtype) - 0.5) * math.log(2))
    step = np.empty_like(z)
    np.multiply(step_size, jitter, out=step)
    momentum = random.standard_normal(z.shape, z.dtype)
    energy = dot(momentum, momentum) / 2 - state.log_p

    proposal, half = state, step / 2
    momentum += half * state.gradient
    for remaining in reversed(range(n_leapfrog)):
        proposal = log_density(proposal.z + step * momentum)
        momentum += (step if remaining else half) * proposal.gradient

    log_odds = energy - (dot(momentum, momentum) / 2 - proposal.log_p)
    acceptance = np.where(np.isnan(log_odds), 0.0, np.exp(np.minimum(log_odds, 0)))
    return _select(random.random(chains) < acceptance, proposal, state), acceptance


def _select(chosen: Array, first: State, second: State) -> State:
    """`first` for the chosen chains, and `second` for the others."""
    return State(
        np.where(chosen[..., None], first.z, second.z),
        np.where(chosen, first.log_p, second.log_p),
        np.where(chosen[..., None], first.gradient, second.gradient),
        _select(chosen, first.target, second.target) if first.target and second.target else None,
    )


def adapt(step_size: Array | float, acceptance: Array | float, target: float, gain: float) -> Array:
    """A step that brings the acceptance nearer its target: one Robbins-Monro move of log step.

    `acceptance` broadcasts against `step_size`: average it over the chains that share a step.
    """
    return np.asarray(step_size * np.exp(gain * (acceptance - target)))
