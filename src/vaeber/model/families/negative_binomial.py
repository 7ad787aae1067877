"""The twins of csrc/families/negative_binomial.h and zinb.h, which have the formulas."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from vaeber.data import Array, Floats, Random
from vaeber.model.families.counts import CountFamily, draw_counts, peak
from vaeber.model.families.family import LOG_SHAPE_LIMIT, Outputs
from vaeber.model.functions import exp_excess, sigmoid, softplus, stirling_error

_REACH = 600


@dataclass(frozen=True, eq=False)
class NegativeBinomial(CountFamily):
    """The decoder's last layer gives the log of the mean, and the variance is
    mean + mean^2 / `dispersion`. That is fixed, or a `Dense` head for its log."""

    name, extras = "negative_binomial", ("dispersion",)
    dispersion: Any

    @staticmethod
    def log_density(x: Array, outputs: Outputs) -> Array:
        theta, u, logarithm = _parts(x, outputs)
        errors = stirling_error(x + theta)[0] - stirling_error(theta)[0]
        best = peak(x) + errors - np.log1p(x / theta) / 2
        best += np.minimum(outputs[-1] + LOG_SHAPE_LIMIT, 0)
        linear = np.where(x > 0, best + np.minimum(x, theta) * np.where(x > 0, u, 0), 0)
        return np.asarray(linear - (x + theta) * logarithm)

    @staticmethod
    def gradient(x: Array, outputs: Outputs) -> Outputs:
        theta, u, logarithm = _parts(x, outputs)
        fall, both = np.where(x > theta, u, 0) - logarithm, x + theta
        errors = stirling_error(both)[1] * theta / both - stirling_error(theta)[1]
        return [theta * np.expm1(fall), errors + x / both / 2 - theta * exp_excess(fall)]

    @staticmethod
    def fisher(x: Array, outputs: Outputs) -> Outputs:
        odds = sigmoid(outputs[0] - outputs[-1])
        return [_theta(outputs) * odds, odds**2 / 2]

    @staticmethod
    def sample(outputs: Outputs, random: Random) -> Array:
        theta = _theta(outputs)
        spread = random.standard_gamma(theta, outputs[0].shape) / theta
        return draw_counts(np.exp(outputs[0], dtype=float) * spread, random)


@dataclass(frozen=True, eq=False)
class ZeroInflatedNegativeBinomial(CountFamily):
    """A zero with the chance `inflation`, and else a `NegativeBinomial`. That chance is fixed, or a
    `Dense` head for its logit."""

    name, extras = "zinb", ("inflation", "dispersion")
    inflation: Any
    dispersion: Any

    @staticmethod
    def log_density(x: Array, outputs: Outputs) -> Array:
        plain, logit = NegativeBinomial.log_density(x, outputs), outputs[1].astype(float)
        return np.asarray(np.where(x > 0, plain, np.logaddexp(plain, logit)) - softplus(logit))

    @staticmethod
    def gradient(x: Array, outputs: Outputs) -> Outputs:
        own = np.where(x > 0, 1, sigmoid(NegativeBinomial.log_density(x, outputs) - outputs[1]))
        location, shape = NegativeBinomial.gradient(x, outputs)
        return [own * location, 1 - own - sigmoid(outputs[1]), own * shape]

    @staticmethod
    def fisher(x: Array, outputs: Outputs) -> Outputs:
        location, shape = NegativeBinomial.fisher(x, outputs)
        log_zero = -_theta(outputs) * softplus(outputs[0] - outputs[2])
        chance, zero = sigmoid(outputs[1]), np.exp(log_zero)
        inflated = sigmoid(outputs[1] - log_zero)
        location = np.maximum((1 - chance) * location * (1 - location * zero * inflated), 0)
        return [location, chance * (1 - chance) * (1 - zero) * inflated, (1 - chance) * shape]

    @staticmethod
    def mean(outputs: Outputs) -> Array:
        return np.asarray(np.exp(outputs[0]) * sigmoid(-outputs[1]))

    @staticmethod
    def sample(outputs: Outputs, random: Random) -> Array:
        counts = NegativeBinomial.sample(outputs, random)
        return np.asarray(counts * (random.random(counts.shape) >= sigmoid(outputs[1])))


def _theta(outputs: Outputs) -> Floats:
    return np.asarray(np.exp(outputs[-1].clip(-LOG_SHAPE_LIMIT, LOG_SHAPE_LIMIT), dtype=float))


def _parts(x: Array, outputs: Outputs) -> tuple[Floats, Floats, Floats]:
    """theta, u and the logarithm."""
    theta = _theta(outputs)
    v = outputs[0] - np.log(np.where(x > 0, x, theta))
    u = np.where(x > theta, -v, v)
    near, share = np.minimum(u, _REACH), np.minimum(x, theta) / (x + theta)
    grown = np.where(x > 0, share * np.expm1(near), np.exp(near))
    return theta, u, np.log1p(grown) + np.maximum(u - _REACH, 0)
