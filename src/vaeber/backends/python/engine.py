"""Evaluation of a neural model: estimators A and B (Eqs. 6 and 7), and importance weighting."""

import numpy as np

from vaeber.backends.protocol import BUCKETS, Proposal, Rule, Scores
from vaeber.backends.python import noise, passes
from vaeber.data import Array, Floats
from vaeber.data.bad_rows import Flag
from vaeber.model.families import Outputs
from vaeber.model.functions import log_sum_exp
from vaeber.model.graph import Graph

_BLOCK_CELLS = 2**18


class PythonEngine:
    def __init__(self, model: Graph) -> None:
        self.model = model
        widest = max(*model.widths.values(), model.prior.components * model.latent_dim)
        self.block = max(1, _BLOCK_CELLS // widest)

    @np.errstate(all="ignore")
    def encode(self, x: Array, threads: int) -> Proposal:
        mu, logvar = np.empty((2, len(x), self.model.latent_dim), self.model.dtype)
        for start in range(0, len(x), self.block):
            rows = slice(start, start + self.block)
            encoded = passes.encode(self.model, self.model.scaled(x[rows]))
            finite = np.isfinite(x[rows]).all(axis=1, keepdims=True)
            mu[rows], logvar[rows] = np.where(finite, encoded.outputs, np.nan)
        return Proposal(mu, logvar)

    @np.errstate(all="ignore")
    def decode(self, z: Array, threads: int) -> Outputs:
        return passes.decode(self.model, z).outputs

    @np.errstate(all="ignore")
    def score(self, x: Array, proposal: Proposal, rule: Rule, threads: int) -> Scores:
        size = max(1, self.block // rule.n_samples)
        blocks = [
            self._score_rows(x[rows], proposal.mu[rows], proposal.logvar[rows], rule)
            for rows in (slice(start, start + size) for start in range(0, len(x), size))
        ]
        columns, flags, sums = zip(*blocks, strict=True)
        return Scores(
            {key: np.concatenate([part[key] for part in columns]) for key in columns[0]},
            np.concatenate(flags),
            {key: sum(part[key] for part in sums) for key in sums[0]},
        )

    def _draw(self, x: Array, mu: Array, logvar: Array, eps: Array) -> tuple[Floats, Floats]:
        """log p(x | z) and log q(z | x) - log p(z), rows x draws."""
        z = mu[:, None] + np.exp(logvar / 2)[:, None] * eps
        decoded = passes.decode(self.model, z.reshape(-1, z.shape[-1]))
        inputs = np.repeat(self.model.scaled(x), z.shape[1], axis=0)
        recon = passes.log_likelihood(self.model, inputs, decoded)
        return recon.reshape(z.shape[:2]), self.model.prior.log_ratio(z, eps, logvar)[0]

    def _score_rows(self, x: Array, mu: Array, logvar: Array, rule: Rule) -> Scores:
        prior, (n, m) = self.model.prior, mu.shape
        total, replicates = rule.n_samples, rule.replicates
        weighted = rule.estimator == "importance"
        stops = rule.curve_draws
        keys = noise.row_keys(x, rule.seed)
        latent_kl = np.zeros((n, m))
        if prior.components == 1:
            latent_kl += prior.closed_kl(mu, logvar)[0]

        # Weights are summed as logarithms, and ELBO terms as they are.
        add, empty = (np.logaddexp, -np.inf) if weighted else (np.add, 0.0)
        recon, kl, log_squares = np.zeros(n), np.zeros(n), np.full(n, -np.inf)
        sums, curve = np.full((n, replicates), empty), np.full((n, len(stops)), -np.inf)
        for first in range(0, total, self.block):
            index = np.arange(first, min(first + self.block, total))
            eps = noise.normals(keys, rule, index, m).astype(mu.dtype)
            log_p, ratio = self._draw(x, mu, logvar, eps)
            if rule.estimator == "B":
                ratio[:] = latent_kl.sum(axis=1, keepdims=True)
            log_w = log_p - ratio
            recon += log_p.sum(axis=1) / total
            kl += ratio.sum(axis=1) / total
            add.at(sums.T, index % replicates, log_w.T)
            log_squares = np.logaddexp(log_squares, log_sum_exp(2 * log_w))
            for k, stop in enumerate(stops):
                curve[:, k] = np.logaddexp(curve[:, k], log_sum_exp(log_w[:, index < stop]))

        sizes = (total - np.arange(replicates) + replicates - 1) // replicates
        estimates = sums - np.log(sizes) if weighted else sums / sizes
        curve -= np.log(stops)
        value = curve[:, -1].copy() if weighted else recon - kl
        ess = np.exp(2 * (value + np.log(total)) - log_squares)

        flags = self.model.screen(x)
        kept = flags & Flag.UNSCORED == 0
        kl[~np.isfinite(kl) | ~np.isfinite(np.exp(logvar)).all(axis=1)] = np.inf
        overflowed = kept & ~np.isfinite(recon - kl)
        flags[overflowed] |= Flag.OVERFLOW
        value[overflowed] = recon[overflowed] = curve[overflowed] = -np.inf
        ess[overflowed] = 0
        for field in (value, recon, kl, ess):
            field[~kept] = np.nan

        buckets = np.zeros((BUCKETS, replicates))
        np.add.at(buckets, keys[kept] % BUCKETS, (estimates - value[:, None])[kept])
        wide = mu.astype(np.float64)
        latent = np.stack([wide, wide**2, latent_kl])[:, kept].sum(axis=1)
        columns = {rule.metric: value, "recon": recon, "kl": kl}
        totals = {"latent": latent, f"{rule.metric} buckets": buckets}
        if weighted:
            columns["ess"], totals["curve"] = ess, curve[kept].sum(axis=0)
        return Scores(columns, flags, totals)
