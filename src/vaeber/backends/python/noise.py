"""Counter-based noise for neural models: a function of the seed and the row's values alone."""

import numpy as np
from numpy.polynomial.chebyshev import chebval

from vaeber.backends import radii, sobol
from vaeber.backends.keys import derive, mix64, root
from vaeber.backends.protocol import Rule
from vaeber.backends.python import normal
from vaeber.data import Array, Floats
from vaeber.model.functions import dot
from vaeber.model.graph import Graph

_GOLDEN_32 = np.uint32(0x9E3779B9)
_SET_DIRECTIONS, _LEAST_RADIUS = 32, 2.0**-6


def _mix32(word: Array) -> Array:
    """Wellons's lowbias32."""
    word = (word ^ word >> 16) * np.uint32(0x7FEB352D)
    word = (word ^ word >> 15) * np.uint32(0x846CA68B)
    return np.asarray(word ^ word >> 16)


def _words(keys: Array, coordinates: Array) -> Array:
    """A random 32-bit word for each key and coordinate, which make the last axis."""
    low, high = keys.astype(np.uint32)[..., None], (keys >> 32).astype(np.uint32)[..., None]
    return _mix32(_mix32(low + coordinates.astype(np.uint32) * _GOLDEN_32) ^ high)


def _uniform(words: Array) -> Floats:
    return np.asarray((words + 0.5) * 2.0**-32)


def _word_of(values: Array) -> Array:
    """The bits of the nearest float32, with -0 and denormals as 0."""
    bits = values.astype(np.float32).view(np.uint32)
    return np.asarray(bits * (bits & 0x7F800000 != 0))


@np.errstate(all="ignore")
def row_keys(model: Graph, x: Array, seed: int | Array) -> Array:
    """A key for each row, from its values after the scaler, whatever the model's dtype."""
    cells = model.standardised(x.astype(np.float64))
    cells = np.where(np.isnan(cells), np.finfo(np.float32).max, cells)
    rounded = cells.astype(np.float32)
    rest = _word_of(cells - rounded) * (np.abs(rounded) >= 4096)  # where float32 is coarse
    salted = _word_of(rounded) + (np.arange(x.shape[1], dtype=np.uint32) + rest) * _GOLDEN_32
    return derive(root(seed), _mix32(salted).sum(axis=1, dtype=np.uint64))


def uniforms(keys: Array, rule: Rule, indices: Array, width: int) -> Floats:
    """For the numbered draws of each row: rows x draws x width."""
    if rule.noise == "random":
        return _uniform(_words(derive(keys[:, None], indices), np.arange(width)))
    points = normal.sobol_words(indices // rule.replicates, width) >> (sobol.BITS - 32)
    shifts = _words(derive(keys[:, None], indices % rule.replicates), np.arange(width))
    return _uniform(shifts ^ points)


def normals(keys: Array, rule: Rule, indices: Array, m: int) -> Floats:
    return normal.ndtri(uniforms(keys, rule, indices, m))


def radius(scores: Floats, degrees: int) -> Floats:
    """The quantiles of the chi distribution that have these normal scores."""
    return np.asarray(np.exp(chebval(scores / radii.REACH, radii.log_radius(degrees))))


def rotations(keys: Array, places: Array, m: int) -> Floats:
    """A Haar-random orthogonal matrix for each of rows x frames keys, and its place in its set."""
    count = m * (m + 1) // 2
    draws = normal.ndtri(_uniform(_words(keys, places[:, None] * count + np.arange(count))))
    q = np.zeros((*keys.shape, m, m))
    for size, v in enumerate(np.split(draws, np.cumsum(range(1, m)), axis=-1), 1):
        corner, length = q[..., -size:, -size:], np.copysign(np.sqrt(dot(v, v)), v[..., 0])
        corner[..., 0, 0] = -np.sign(length)
        v[..., 0] += length
        corner -= (v / (length * v[..., 0])[..., None])[..., None] * (v[..., None, :] @ corner)
    return q


def frame_points(keys: Array, rule: Rule, indices: Array, m: int) -> tuple[Floats, Floats]:
    """Cubature's numbered points, rows x points x m, and their weights: see csrc/neural/frame.h."""
    directions, runs = np.maximum(indices - 1, 0) // 2, rule.replicates
    frames = np.arange(directions[0] // m, directions[-1] // m + 1)
    sets, places = np.divmod(frames, max(1, _SET_DIRECTIONS // m))
    set_keys = derive(keys[:, None], sets)
    jitter = _uniform(_words(mix64(set_keys), places[:, None] * m + np.arange(m)))
    strata = m * -((frames % runs - rule.n_samples // (2 * m)) // runs)
    u = ((frames // runs * m)[:, None] + np.arange(m) + jitter) / strata[:, None]
    r = np.maximum(radius(normal.ndtri(u.clip(2.0**-33, 1 - 2.0**-33)), m + 2), _LEAST_RADIUS)

    frame, j = directions // m - frames[0], directions % m
    sides, r = np.where(indices % 2, 1, -1) * (indices > 0), r[:, frame, j]
    return rotations(set_keys, places, m)[:, frame, j] * (sides * r)[..., None], sides**2 * m / r**2


def binarize(p: Array, keys: Array) -> Array:
    """A Bernoulli(p) draw for each cell."""
    drawn = (_words(mix64(keys), np.arange(p.shape[1])) >> 8) * 2.0**-24 < p
    return np.where(np.isnan(p), p, drawn)
