"""The twins of csrc/families/laplace.h and student_t.h, which have the formulas."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from vaeber.data import Array, Random
from vaeber.model.families.family import LOG_SHAPE_LIMIT, Outputs, ScaleFamily
from vaeber.model.functions import LOG_2PI, sigmoid, softplus, stirling_error


class Laplace(ScaleFamily):
    """The decoder's last layer gives the mean, and `scale` is the mean distance from it."""

    name, constant = "laplace", -math.log(2)

    @staticmethod
    def log_density(x: Array, outputs: Outputs) -> Array:
        return np.asarray(-outputs[1] / 2 - np.abs(x - outputs[0]) * np.exp(-outputs[1] / 2))

    @staticmethod
    def gradient(x: Array, outputs: Outputs) -> Outputs:
        gap, inverse = x - outputs[0], np.exp(-outputs[1] / 2)
        return [np.where(gap < 0, -inverse, inverse), (np.abs(gap) * inverse - 1) / 2]

    @staticmethod
    def fisher(x: Array, outputs: Outputs) -> Outputs:
        return [np.exp(-outputs[1]), np.full_like(outputs[1], 0.25)]

    @staticmethod
    def sample(outputs: Outputs, random: Random) -> Array:
        return np.asarray(random.laplace(outputs[0], np.exp(outputs[1] / 2)))


@dataclass(frozen=True, eq=False)
class StudentT(ScaleFamily):
    """The decoder's last layer gives the centre. `df` is fixed, or a `Dense` head for its log."""

    name, constant, extras = "student_t", -LOG_2PI / 2, ("scale", "df")
    df: Any

    @staticmethod
    def log_density(x: Array, outputs: Outputs) -> Array:
        df, _, log_square = _standard(x, outputs)
        errors = stirling_error(df / 2 + 0.5)[0] - stirling_error(df / 2)[0]
        peak = df / 2 * np.log1p(1 / df) - 0.5 + errors
        peak += np.minimum(outputs[2] + LOG_SHAPE_LIMIT, 0) / 2
        return np.asarray(peak - outputs[1] / 2 - (df + 1) / 2 * softplus(log_square))

    @staticmethod
    def gradient(x: Array, outputs: Outputs) -> Outputs:
        df, gap, log_square = _standard(x, outputs)
        pull = (df + 1) / 2 * sigmoid(log_square)
        errors = stirling_error(df / 2 + 0.5)[1] * df / (df + 1) - stirling_error(df / 2)[1]
        shape = df / 2 * (np.log1p(1 / df) - 1 / (df + 1) - softplus(log_square))
        location = (df + 1) * gap / (df * np.exp(outputs[1], dtype=float) + gap**2)
        return [location, pull - 0.5, shape + errors + pull]

    @staticmethod
    def fisher(x: Array, outputs: Outputs) -> Outputs:
        df = _df(outputs)
        location = np.exp(-outputs[1]) * (df + 1) / (df + 3)
        return [location, df / (df + 3) / 2, 3.5 / (df * (df + 3.5) + 3.5)]

    @staticmethod
    def sample(outputs: Outputs, random: Random) -> Array:
        t = random.standard_t(_df(outputs), outputs[0].shape)
        return np.asarray(outputs[0] + np.exp(outputs[1] / 2) * t)


def _df(outputs: Outputs) -> Array:
    return np.asarray(np.exp(outputs[2].clip(-LOG_SHAPE_LIMIT, LOG_SHAPE_LIMIT), dtype=float))


@np.errstate(divide="ignore")
def _standard(x: Array, outputs: Outputs) -> tuple[Array, Array, Array]:
    """df, x less the centre, and the log of that squared over df scale^2."""
    df, gap = _df(outputs), np.subtract(x, outputs[0], dtype=float)
    return df, gap, 2 * np.log(np.abs(gap)) - outputs[1] - np.log(df)
