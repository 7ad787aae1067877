"""The bound of `Vaeber`, summed literally over draws."""

import math

import numpy as np

from vaeber.backends.protocol import LinearModel, Scores
from vaeber.backends.python import normal
from vaeber.data import Array, Floats
from vaeber.data.bad_rows import Flag
from vaeber.model.functions import LOG_2PI, exp_excess

_BLOCK_CELLS = 2**18


def default_matrix(first: int, rows: int, columns: int, factor: float = 1.0) -> Floats:
    """Consecutive values of the stream, row by row, times factor / sqrt(rows)."""
    values = normal.stream(first + np.arange(rows * columns))
    return values.reshape(rows, columns) * (factor / math.sqrt(rows))


class LiteralEngine:
    def __init__(self, model: LinearModel) -> None:
        d, m, skip = model.d, model.m, model.skip
        self.model = model
        if model.default_encoder:
            self.to_mu = default_matrix(skip, d, m)
            self.to_logvar = default_matrix(skip + d * m, d, m, 0.1)
        given = model.weights
        self.weights = default_matrix(skip + 2 * d * m, m, d) if given is None else given
        self.bias = np.zeros(d) if model.bias is None else model.bias
        self.draw_block = min(model.n_samples, max(1, _BLOCK_CELLS // max(d, m)))
        self.first_noise = self._noise(0)
        self.sums = np.zeros(3)

    def totals(self) -> tuple[float, float, float]:
        kl, recon, analytic = self.sums.tolist()
        return kl, recon, analytic

    def score(self, x: Array, *given: Array) -> Scores:
        n, size = len(x), max(1, _BLOCK_CELLS // (self.draw_block * max(self.weights.shape)))
        out: dict[str, Array] = {key: np.empty((n, self.model.m)) for key in ("mu", "logvar")}
        if given:
            out["mu"][:], out["logvar"][:] = given
        out |= {key: np.empty(n) for key in ("elbo", "kl", "recon")}
        flags = [
            self._score_block(x[rows].astype(np.float64), *(a[rows] for a in out.values()))
            for rows in (slice(start, start + size) for start in range(0, n, size))
        ]
        return Scores(out, np.concatenate(flags), {})

    def _noise(self, first_draw: int) -> Floats:
        d, m, n_samples = self.model[:3]
        t0 = self.model.skip + 3 * d * m
        draws = np.arange(first_draw, min(first_draw + self.draw_block, n_samples))
        if self.model.stream == "sobol":
            return normal.sobol_normals(t0 + draws, m)
        return normal.stream(t0 + draws[:, None] * m + np.arange(m))

    def _squares(self, residual: Array) -> Array:
        return np.asarray(((residual / self.model.scale) ** 2).sum(axis=-1))

    @np.errstate(all="ignore")
    def _score_block(self, x: Floats, *out: Floats) -> Array:
        """Fills the columns of some rows, and gives their flags."""
        model, mu, logvar = self.model, out[0], out[1]
        if model.default_encoder:
            missing = ~np.isfinite(x).all(axis=1)
            mu[:], logvar[:] = x @ self.to_mu, x @ self.to_logvar
        else:
            missing = ~np.isfinite(np.hstack([x, mu, logvar])).all(axis=1)
        sigma = np.exp(logvar / 2)
        kl = (mu**2 + exp_excess(logvar)).sum(axis=1) / 2

        centred = x - self.bias
        sampled = np.zeros(len(x))
        for first in range(0, model.n_samples, self.draw_block):
            eps = self._noise(first) if first else self.first_noise
            z = mu[:, None] + sigma[:, None] * eps
            sampled += self._squares(centred[:, None] - z @ self.weights).sum(axis=1)
        expected = self._squares(centred - mu @ self.weights)
        expected += sigma**2 @ self._squares(self.weights)
        constant = model.d * (LOG_2PI + 2 * math.log(model.scale))
        recon, analytic = -(constant + sampled / model.n_samples) / 2, -(constant + expected) / 2

        overflowed = ~np.isfinite(recon - kl) | ~np.isfinite(analytic)
        kl[np.isnan(kl)] = np.inf
        recon[overflowed] = analytic[overflowed] = -np.inf
        out[2][:], out[3][:], out[4][:] = recon - kl, kl, recon
        for field in out:
            field[missing] = np.nan
        self.sums += [values[~missing].sum() for values in (kl, recon, analytic)]
        return np.where(missing, Flag.MISSING, overflowed * Flag.OVERFLOW)
