"""Gauss-Newton fits of normals to posteriors: the twin of csrc/neural/fit.h, which explains it."""

import math

import numpy as np

from vaeber.backends.keys import derive
from vaeber.backends.protocol import Fits
from vaeber.backends.python import noise, passes
from vaeber.data import Array, Floats
from vaeber.model.functions import LOG_2PI, whitened
from vaeber.model.graph import Graph

_MOST_ROUNDS = 50
_SETTLED = 0.025
_SLACK = 1


def fit(model: Graph, x: Array, centres: Array, factors: Array, seed: int) -> Fits:
    n, starts, m = centres.shape
    keys = derive(noise.row_keys(model, x, seed)[:, None], np.arange(starts))
    frames = noise.rotations(keys, np.zeros(starts, int), m)
    inputs = np.broadcast_to(passes.loaded(model, x)[:, None], (n, starts, x.shape[1] + 1))
    fits = Fits(
        centres.copy(), factors.copy(), np.full(keys.shape, -np.inf), np.zeros_like(keys, int)
    )
    kept, steps = centres.copy(), np.zeros_like(centres)
    damping, gains, moving = np.ones(keys.shape), np.zeros(keys.shape), np.ones(keys.shape, bool)
    for _ in range(_MOST_ROUNDS):
        if not moving.any():
            break
        centre, best = fits.centres[moving], fits.bounds[moving]
        bound, gain, factor, step = _round(
            model, inputs[moving], centre, fits.factors[moving], frames[moving]
        )
        usable = (bound > best - _SLACK) & np.isfinite(bound + gain)
        gained, now = usable & (bound > best), damping[moving]
        damping[moving] = np.where(gained, np.minimum(1, 2 * now), now / 4)
        taken = tuple(index[usable] for index in moving.nonzero())
        fits.bounds[taken], gains[taken], kept[taken] = bound[usable], gain[usable], centre[usable]
        fits.factors[taken], steps[taken] = factor[usable], step[usable]
        fits.centres[:] = kept + damping[..., None] * steps
        fits.passes[moving] += 2 * m + 1
        moving &= damping * gains >= _SETTLED * m
    for own in range(1, starts):
        offsets = fits.centres[:, :own] - fits.centres[:, own, None]
        near = np.square(whitened(offsets, fits.factors[:, own])).sum(axis=-1) < 1
        repeated = near & (fits.bounds[:, :own] > fits.bounds[:, own, None] - _SLACK)
        fits.bounds[repeated.any(axis=1), own] = -np.inf
    return fits


def _round(
    model: Graph, inputs: Array, centre: Array, factor: Array, frame: Floats
) -> tuple[Floats, Floats, Floats, Floats]:
    """Each normal's bound, the KL from it to the next, that one's factor, and the step to it."""
    n, m = centre.shape
    points = 2 * m + 1
    axes = math.sqrt(m) * frame @ factor
    z = (centre[:, None] + np.concatenate([axes, -axes, np.zeros((n, 1, m))], axis=1)).astype(
        centre.dtype
    )
    inputs = inputs.repeat(points, axis=0)
    decoded = passes.decode(model, z.reshape(-1, m), inputs)
    log_p = passes.log_likelihood(model, inputs, decoded).reshape(n, -1)
    log_p += model.prior_density(z)[0]
    entropy = np.log(np.einsum("nii->ni", factor)).sum(axis=1, dtype=float) + m * (1 + LOG_2PI) / 2

    def slopes(values: Array) -> Floats:
        """Along the frame's directions, by central differences: n x m x columns."""
        plus, minus, _ = np.split(values.reshape(n, points, -1).astype(float), [m, 2 * m], axis=1)
        return np.asarray((plus - minus) / (2 * math.sqrt(m)))

    weighted = [(z, model.prior.precision(centre)[:, None])]
    outputs = decoded.outputs
    for output, weights in zip(outputs, model.terms.fisher(inputs, outputs), strict=True):
        each = np.broadcast_to(weights, output.shape).reshape(n, points, -1)
        weighted.append((output, each.mean(axis=1, keepdims=True)))
    curvature = np.zeros((n, m, m))
    for values, weights in weighted:
        jacobian = slopes(values)
        curvature += (jacobian * weights) @ jacobian.mT
    diagonal, bends = np.einsum("nii->ni", curvature), log_p[:, -1:] - log_p[:, :-1]
    diagonal[:] = np.maximum(diagonal, (bends[:, :m] + bends[:, m:]) / (2 * m))
    curvature = frame.mT @ curvature @ frame

    # Elimination on [curvature, R, gradient] leaves L^-1 of the last two, or NaN where singular.
    trace = np.einsum("nii->n", curvature)
    ridge = 8 * np.finfo(centre.dtype).eps * trace[:, None, None] * np.eye(m)
    rows = np.concatenate([curvature + ridge, factor, frame.mT @ slopes(log_p)], axis=2)
    for k in range(m):
        rows[:, k] /= np.sqrt(rows[:, k, k, None])
        rows[:, k + 1 :] -= rows[:, k, k + 1 : m, None] * rows[:, k, None]
    pivots, factor, pull = np.einsum("nii->ni", rows[..., :m]), rows[..., m:-1], rows[..., -1]
    gain = (trace - m + np.square(pull).sum(axis=1)) / 2 - np.log(pivots).sum(axis=1)
    return log_p[:, :-1].mean(axis=1) + entropy, gain, factor, (pull[:, None] @ factor)[:, 0]
