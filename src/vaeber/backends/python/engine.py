"""Evaluation of a neural model: estimators A and B (Eqs. 6 and 7), and importance weighting."""

from typing import Any

import numpy as np

from vaeber.backends.protocol import MIXTURE_WORDS, Fits, Mixture, Proposal, Rule, Scores, take
from vaeber.backends.python import mixture as mixtures
from vaeber.backends.python import noise, pareto, passes
from vaeber.backends.python.fit import fit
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
    def encode(self, x: Array, threads: int, marginal: bool = False) -> Proposal:
        mu, logvar = np.empty((2, len(x), self.model.latent_dim), self.model.dtype)
        for rows in self._blocks(len(x), 1):
            encoded = passes.encode(self.model, self.model.scaled(x[rows]))
            finite = np.isfinite(x[rows]).all(axis=1, keepdims=True) | marginal
            mu[rows], logvar[rows] = np.where(finite, encoded.outputs, np.nan)
        return Proposal(mu, logvar)

    @np.errstate(all="ignore")
    def decode(self, z: Array, threads: int) -> Outputs:
        m, blocks = self.model.latent_dim, self._blocks(len(z), 1)
        parts = [passes.Pass(self.model, "z", z[at, :m], z[at, m:]).outputs for at in blocks]
        return [np.concatenate(each) for each in zip(*parts, strict=True)]

    @np.errstate(all="ignore")
    def score(
        self,
        x: Array,
        proposal: Proposal,
        rule: Rule,
        threads: int,
        mixture: Mixture | None = None,
        seeds: Array | None = None,
    ) -> Scores:
        seeds = np.full(len(x), rule.seed, np.uint64) if seeds is None else seeds
        blocks = [
            self._score_rows(
                x[at], seeds[at], take(proposal, at), rule, mixture and take(mixture, at)
            )
            for at in self._blocks(len(x), rule.n_samples)
        ]
        columns, flags, sums = zip(*blocks, strict=True)
        return Scores(
            {key: np.concatenate([part[key] for part in columns]) for key in columns[0]},
            np.concatenate(flags),
            {key: sum(part[key] for part in sums) for key in sums[0]},
        )

    @np.errstate(all="ignore")
    def fit(self, x: Array, centres: Array, factors: Array, seed: int, threads: int) -> Fits:
        blocks = self._blocks(len(x), 2 * centres[0].size)
        parts = [fit(self.model, x[rows], centres[rows], factors[rows], seed) for rows in blocks]
        return Fits(*map(np.concatenate, zip(*parts, strict=True)))

    def _blocks(self, n: int, passes_a_row: int) -> list[slice]:
        size = max(1, self.block // passes_a_row)
        return [slice(start, start + size) for start in range(0, n, size)]

    def _draw(
        self, x: Array, keys: Array, q: Proposal, rule: Rule, mixture: Mixture | None, index: Array
    ) -> tuple[Floats, Any]:
        """log p(x | z) and log q - log p(z) at the numbered points of each row, and any weights."""
        model, m, weights = self.model, self.model.latent_dim, None
        if mixture:
            z = mixtures.draw(
                mixture, model.prior, noise.uniforms(keys, rule, index, m + MIXTURE_WORDS)
            )
            ratio = mixtures.log_ratio(mixture, z, model.prior_density(z)[0])
        else:
            if rule.noise == "cubature":
                eps, weights = noise.frame_points(keys, rule, index, m)
            else:
                eps = noise.normals(keys, rule, index, m)
            eps = eps.astype(model.dtype)
            z = q.mu[:, None] + np.exp(q.logvar / 2)[:, None] * eps
            ratio = model.prior.log_ratio(z, eps, q.logvar)[0]
        inputs = passes.loaded(model, x).repeat(len(index), axis=0)
        recon = passes.log_likelihood(model, inputs, passes.decode(model, z.reshape(-1, m), inputs))
        return np.stack([recon.reshape(ratio.shape), ratio]), weights

    def _score_rows(
        self, x: Array, seeds: Array, q: Proposal, rule: Rule, mixture: Mixture | None
    ) -> Scores:
        prior, (n, m) = self.model.prior, q.mu.shape
        total, replicates, stops = rule.n_samples, rule.replicates, rule.curve_draws
        weighted, keys = rule.estimator == "importance", noise.row_keys(self.model, x, seeds)
        latent_kl = np.zeros((n, m))
        if prior.components == 1:
            latent_kl += prior.closed_kl(*q)[0]

        # The first axis of `terms`, `centre` and `sums` holds recon and then the KL.
        sums, sizes, moments = np.zeros((2, n, replicates)), np.zeros(replicates), np.zeros((2, n))
        log_sums, log_squares = np.full((n, replicates), -np.inf), np.full(n, -np.inf)
        curve, tail = np.full((n, len(stops)), -np.inf), np.full((n, 1), -np.inf)
        for first in range(0, total, self.block):
            index = np.arange(first, min(first + self.block, total))
            terms, weights = self._draw(x, keys, q, rule, mixture, index)
            if rule.estimator == "B":
                terms[1] = latent_kl.sum(axis=1, keepdims=True)
            if first == 0:
                origin = terms[..., :1].copy()
                centre = np.zeros_like(origin) if weights is None else origin
            offsets = terms[0] - origin[0]
            moments += np.stack([offsets, offsets**2]).sum(axis=2) / total
            runs = (index if weights is None else (index - 1) // (2 * m)) % replicates
            np.add.at(sums.T, runs, (terms if weights is None else weights * (terms - centre)).T)
            np.add.at(sizes, runs, 1 if weights is None else index > 0)
            if weighted:
                log_w = terms[0] - terms[1]
                np.logaddexp.at(log_sums.T, runs, log_w.T)
                log_squares = np.logaddexp(log_squares, log_sum_exp(2 * log_w))
                tail = pareto.largest(np.hstack([tail, log_w]), total)
                for k, stop in enumerate(stops):
                    curve[:, k] = np.logaddexp(curve[:, k], log_sum_exp(log_w[:, index < stop]))

        def estimate(used: Array) -> tuple[Floats, Floats, Floats]:
            """The value, recon and KL from some of the replicates."""
            recon, kl = centre[..., 0] + sums[..., used].sum(axis=2) / sizes[used].sum()
            kl = latent_kl.sum(axis=1) if rule.estimator == "B" else kl
            log_mean = log_sum_exp(log_sums[:, used]) - np.log(sizes[used].sum())
            return log_mean if weighted else recon - kl, recon, kl

        value, recon, kl = estimate(np.ones(replicates, bool))
        columns, curve = {rule.metric: value, "recon": recon, "kl": kl}, curve - np.log(stops)
        flags = self.model.screen(x, ~np.isnan(q.mu[:, 0]))
        kept = flags & Flag.UNSCORED == 0
        kl[~np.isfinite(kl) | ~np.isfinite(np.exp(q.logvar)).all(axis=1)] = np.inf
        overflowed = kept & ~np.isfinite(recon - kl)
        flags[overflowed] |= Flag.OVERFLOW
        wide = q.mu.astype(np.float64)
        totals = {"latent": np.stack([wide, wide**2, latent_kl])[:, kept].sum(axis=1)}
        if weighted:
            ess = np.exp(2 * (value + np.log(total)) - log_squares)
            columns["ess"] = np.where(overflowed, 0, ess)
            columns["pareto_k"] = np.where(overflowed, np.inf, list(map(pareto.pareto_k, tail)))
            totals["curve"] = np.where(overflowed[:, None], -np.inf, curve)[kept].sum(axis=0)
        else:
            columns["spread"] = moments[1] - moments[0] ** 2
        value[overflowed] = recon[overflowed] = -np.inf
        for column in columns.values():
            column[~kept] = np.nan
        if replicates > 1:
            others = ~np.eye(replicates, dtype=bool)
            columns["without"] = np.stack([estimate(used)[0] for used in others], axis=1)
        return Scores(columns | {"key": keys}, flags, totals)
