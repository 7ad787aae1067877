"""The formulas of `linear` as Numba kernels, parallel over blocks of rows."""

from functools import cache, partial
from typing import Any

import numpy as np

from benchmarks.peers import linear
from benchmarks.peers.libraries import BLAS, Formula, Weights
from benchmarks.peers.linear import LOG_2PI
from benchmarks.suite.inputs import Array
from benchmarks.suite.workload import Variants

_MOST_UNROLLED = 128  # Up to this d x m, loops of a constant length beat BLAS.


def run_numba(formula: Formula, weights: Weights, x: Array, sizes: list[int]) -> Variants:
    (n, d), m = x.shape, len(weights["W"])
    given, expands = "mu" in weights, formula is linear.expanded
    unrolled = d * m <= _MOST_UNROLLED and not (given or expands)
    block, blocks = _kernels(*((d, m) if unrolled else (0, 0)), expands)
    heads = np.empty((0, d)) if given else weights["factors" if expands else "heads"].T.copy()

    def call(size: int) -> tuple[Array, ...]:
        w, rows, posterior, out = weights, x, np.empty((n, len(heads) or 2 * m)), np.empty((4, n))
        if given:
            rows = x - w["b"]
            posterior[:, :m], posterior[:, m:] = w["mu"], w["logvar"]
        arguments = (heads, w["W"], w["e"], w["mix"], w["gram"], posterior, out)
        if size == n:
            block(rows, 0, n, *arguments)
        else:
            with BLAS.limit(limits=1):
                blocks(rows, size, *arguments)
        return posterior[:, :m], posterior[:, m : 2 * m], *out

    return {f"chunks of {size}": partial(call, size) for size in sizes}


@cache
def _kernels(fixed_d: int, fixed_m: int, expands: bool) -> tuple[Any, Any]:
    """Numba compiles the arguments in as constants. Sizes of 0 mean any size, through BLAS."""
    import numba

    @numba.njit(fastmath=True, error_model="numpy")
    def block(x, start, stop, heads, w, e, mix, gram, posterior, out):
        d, m, rows = fixed_d or x.shape[1], fixed_m or len(w), stop - start
        x, posterior = x[start:stop], posterior[start:stop]
        if fixed_d:
            for i in range(rows):
                for j in range(2 * m):
                    total = 0.0
                    for k in range(d):
                        total += x[i, k] * heads[j, k]
                    posterior[i, j] = total
        elif len(heads):
            np.dot(x, heads.T, posterior)

        sigma, z = np.empty((rows, m)), np.empty((2 * rows, m))
        for i in range(rows):
            for j in range(m):
                sigma[i, j] = np.exp(posterior[i, m + j] / 2)
                z[2 * i, j], z[2 * i + 1, j] = posterior[i, j], posterior[i, j] + sigma[i, j] * e[j]
        fitted, mixed = (z, sigma) if fixed_d else (z @ (gram if expands else w), sigma @ mix)
        along = x @ w.T if expands and not len(heads) else posterior[:, 2 * m :]

        for i in range(rows):
            kl = analytic = sampled = 0.0
            for k in range(d if expands else 0):
                analytic += x[i, k] ** 2
            sampled = analytic
            for j in range(m if expands else 0):
                analytic += z[2 * i, j] * (fitted[2 * i, j] - 2 * along[i, j])
                sampled += z[2 * i + 1, j] * (fitted[2 * i + 1, j] - 2 * along[i, j])
            for k in range(0 if expands else d):
                at_mean, at_draws = x[i, k], x[i, k]
                if fixed_d:
                    for j in range(m):
                        at_mean -= z[2 * i, j] * w[j, k]
                        at_draws -= z[2 * i + 1, j] * w[j, k]
                else:
                    at_mean -= fitted[2 * i, k]
                    at_draws -= fitted[2 * i + 1, k]
                analytic += at_mean**2
                sampled += at_draws**2
            for j in range(m):
                kl += (posterior[i, j] ** 2 + sigma[i, j] ** 2 - 1 - posterior[i, m + j]) / 2
                analytic += sigma[i, j] ** 2 * gram[j, j]
                if fixed_d:
                    for k in range(m):
                        sampled += sigma[i, j] * mix[j, k] * sigma[i, k]
                else:
                    sampled += sigma[i, j] * mixed[i, j]
            recon = -(d * LOG_2PI + sampled) / 2
            out[0, start + i], out[1, start + i], out[3, start + i] = kl, recon, recon - kl
            out[2, start + i] = -(d * LOG_2PI + analytic) / 2

    @numba.njit(parallel=True)
    def blocks(x, size, heads, w, e, mix, gram, posterior, out):
        for index in numba.prange(len(x) // size):
            start = np.int64(index) * size
            block(x, start, start + size, heads, w, e, mix, gram, posterior, out)

    return block, blocks
