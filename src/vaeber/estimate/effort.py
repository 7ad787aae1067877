"""Chooses each row's proposal and its amount of work, from the row alone.

The choices rest on pilot draws that never enter a value. A row that went on only while its own
draws looked poor would stop early exactly when it had missed something, and so be biased.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from vaeber.backends.keys import side_seed
from vaeber.backends.protocol import MAX_REPLICATES, Engine, Fits, Mixture, Proposal, Rule, take
from vaeber.data import Array, Floats
from vaeber.estimate import proposals
from vaeber.estimate.error_bars import jackknife_variance
from vaeber.estimate.request import ENOUGH_REPLICATES, Request
from vaeber.model.graph import Graph

MOST_PASSES = 2**16
"""What `tolerance` may give a row."""
_PILOT_DRAWS, _TOLERANCE_PILOT = 64, 256
_POOR = 0.18  # the effective share of the pilot's draws below which a row gets more starts
_STRAYED = 0.25  # trained encoders keep ordinary rows below about 0.2
_WILD = 2  # a useless encoder leaves them near 1; past this, a row gets three times the starts
_DOUBLINGS = np.array([0.2, 0.1, 0.05])  # below each, after those starts, its draws are doubled
_LOOSE, _NARROWER = 1, (0.75, 0.55, 0.4)  # nats below log p; shares of a fit's width
_TOLERANCE_MULTIPLE = 3  # of a row's standard error, which its pilot knows only roughly
_FIRST_FIT, _FIRST_PILOT, _SECOND_PILOT, _LAST_PILOT, _FURTHER_FITS = range(5)
FIRST_SPARE = _FURTHER_FITS + 3
"""The first `side_seed` of spare runs."""
COMPLETION = FIRST_SPARE + MAX_REPLICATES
"""That of the draws that fill a row's gaps."""


class Effort(NamedTuple):
    """For each row."""

    mixture: Mixture | None
    doublings: Array
    """Of the request's rule."""
    passes: Array
    """Spent on choosing."""
    strayed: Floats
    """The mean square of its best fit's distance from q, in the prior's widths, if that is far, and
    else 0. Such a row tends to have many modes, so which of them are found is part of its noise."""
    capped: Array
    """Whether the tolerance asks for more than a row may get."""

    def of(self, rows: Array) -> "Effort":
        return Effort(self.mixture and take(self.mixture, rows), *(part[rows] for part in self[1:]))


def block_cells(model: Graph, request: Request) -> int:
    """The numbers that a row's proposal holds, and its replicates."""
    m, cells = model.latent_dim, 2 * model.latent_dim + request.rule.replicates
    if request.proposal == "fitted":
        first, further = proposals.start_counts(model)
        cells += (2 + first + 2 * further) * (m * m + m + 8) + 6 * model.prior.components
    return cells


class Chooser(NamedTuple):
    engine: Engine
    model: Graph
    request: Request
    threads: int

    @np.errstate(all="ignore")
    def __call__(self, x: Array, q: Proposal) -> Effort:
        doublings, passes = np.zeros((2, len(x)), int)
        effort = Effort(None, doublings, passes, np.zeros(len(x)), np.zeros(len(x), bool))
        if self.request.proposal == "fitted":
            effort = effort._replace(mixture=self._fit(x, q, effort))
        if self.request.tolerance is not None:
            self._meet(self.request.tolerance, x, q, effort)
        return effort

    def _fit(self, x: Array, q: Proposal, effort: Effort) -> Mixture:
        fits, poor, effort.passes[:], effort.strayed[:] = self.search(x, q)
        if self.request.rule.estimator != "importance":
            return self._tightened(x, q, proposals.posterior(fits, q), effort)
        mixture = proposals.mixture(self.model, fits, q)
        if self.request.grows and len(poor):
            draws, own = 2 * _PILOT_DRAWS, (x[poor], take(q, poor), take(mixture, poor))
            share = self._effective_share(*own, draws, _SECOND_PILOT)
            effort.doublings[poor] = (share[:, None] < _DOUBLINGS).sum(axis=1)
            effort.passes[poor] += draws
        return mixture

    def _tightened(self, x: Array, q: Proposal, normals: Mixture, effort: Effort) -> Mixture:
        """A fit follows the curvature at a mode, and can reach over a cliff further out, where a
        few draws ruin a bound. A row that shows this takes the best of narrower fits and of q."""
        rule = Rule("importance", _PILOT_DRAWS, side_seed(self.request.rule.seed, _SECOND_PILOT))
        pilot = self.engine.score(x, q, rule, self.threads, normals).columns
        best = pilot["recon"] - pilot["kl"]
        rows = np.flatnonzero(pilot["log_likelihood"] - best > _LOOSE)
        effort.passes[:] += _PILOT_DRAWS
        if len(rows):
            own, alone = take(normals, rows), np.zeros_like(normals.weights[rows])
            alone[:, -2] = 1
            others = [own._replace(factors=own.factors * share) for share in _NARROWER]
            for other in [*others, own._replace(weights=alone)]:
                trial = x[rows], take(q, rows), rule._replace(estimator="A"), self.threads, other
                bound = self.engine.score(*trial).columns["elbo"]
                better = bound > best[rows]
                for kept, found in zip((*normals, best), (*other, bound), strict=True):
                    kept[rows[better]] = found[better]
                effort.passes[rows] += _PILOT_DRAWS
        return normals

    def first_fits(self, x: Array, q: Proposal, ranked: Any = None, random: Any = None) -> Fits:
        """From the starts that every row gets."""
        model, m = self.model, self.model.latent_dim
        starts = [proposals.encoder_starts(model, q, np.zeros((1, m)))]
        if first := proposals.start_counts(model)[0]:
            if ranked is None:
                ranked = proposals.ranked_components(self.engine, model, x, self.threads)
            random = random or np.random.default_rng(self.request.rule.seed)
            offsets = proposals.spread_offsets(first, m, random)
            starts.append(proposals.prior_starts(model, ranked, offsets))
        return self._fits(x, starts, _FIRST_FIT)

    def search(self, x: Array, q: Proposal) -> tuple[Fits, Array, Array, Floats]:
        """The fits, the rows that needed further starts, and `Effort`'s `passes` and `strayed`."""
        model, m = self.model, self.model.latent_dim
        first, further = proposals.start_counts(model)
        random = np.random.default_rng(self.request.rule.seed)
        ranked = proposals.ranked_components(self.engine, model, x, self.threads)
        fits = self.first_fits(x, q, ranked, random)
        passes = fits.passes.sum(axis=1) + _PILOT_DRAWS + ranked.shape[1] * (ranked.shape[1] > 1)
        mixture = proposals.mixture(model, fits, q)
        share = self._effective_share(x, q, mixture, _PILOT_DRAWS, _FIRST_PILOT)
        best = fits.centres[np.arange(len(x)), fits.bounds.argmax(axis=1)]
        moved = np.square((best - q.mu) / proposals.prior_widths(model).max(axis=0)).mean(axis=1)
        poor = np.flatnonzero((share > 0) & ((share < _POOR) | (moved > _STRAYED)))
        wild = poor[moved[poor] > _WILD]
        for search, rows in enumerate([poor, wild, wild] if further else []):
            if len(rows):
                offsets = proposals.spread_offsets(further, m, random)
                untried = np.roll(ranked[rows], -first - search * further, axis=1)
                if search:  # q knows nothing of a wild row, whose modes lie far out
                    wide = 2 * proposals.spread_offsets(further, m, random)
                    starts = [proposals.prior_starts(model, untried, wide)]
                else:
                    starts = [proposals.encoder_starts(model, take(q, rows), 2 * offsets)]
                starts.append(proposals.prior_starts(model, untried, offsets))
                more = self._fits(x[rows], starts, _FURTHER_FITS + search)
                passes[rows] += more.passes.sum(axis=1)
                fits = _best_of(fits, more, rows, 1 + first + 2 * further)
        return fits, poor, passes, np.where(moved > _STRAYED, moved, 0)

    def _fits(self, x: Array, starts: list[proposals.Starts], purpose: int) -> Fits:
        seed = side_seed(self.request.rule.seed, purpose)
        return proposals.fit(self.engine, self.model, x, starts, seed, self.threads)

    def _effective_share(
        self, x: Array, q: Proposal, mixture: Mixture, draws: int, purpose: int
    ) -> Floats:
        rule = Rule("importance", draws, side_seed(self.request.rule.seed, purpose))
        return self.engine.score(x, q, rule, self.threads, mixture).columns["ess"] / draws

    def _meet(self, tolerance: float, x: Array, q: Proposal, effort: Effort) -> None:
        """Takes the variance to go as 1 / passes. For even points that is cautious above the length
        of one of the pilot's replicates, and too hopeful below it, so no row gets less."""
        rule, runs = self.request.rule, ENOUGH_REPLICATES
        centre, count = rule.noise == "cubature", _TOLERANCE_PILOT
        if centre:
            frame = 2 * self.request.latents
            count = frame * runs * math.ceil(count / (frame * runs))
        elif rule.estimator == "importance":
            count *= 4
        seed = side_seed(rule.seed, _LAST_PILOT)
        pilot = rule._replace(n_samples=centre + count, seed=seed, replicates=runs)
        without = self.engine.score(x, q, pilot, self.threads, effort.mixture).columns["without"]
        variance = np.nan_to_num(jackknife_variance(without), posinf=0)
        needed = count * variance * np.square(_TOLERANCE_MULTIPLE / np.float64(tolerance))
        needed = np.fmax(needed, count // runs)
        most = max(0, (MOST_PASSES // (rule.n_samples - centre)).bit_length() - 1)
        doublings = (needed[:, None] > (rule.n_samples - centre) << np.arange(most + 1)).sum(axis=1)
        effort.capped[:] = doublings > most
        effort.doublings[:] = np.maximum(effort.doublings, np.minimum(doublings, most))
        effort.passes[:] += pilot.n_samples


def _best_of(fits: Fits, more: Fits, rows: Array, count: int) -> Fits:
    """`count` fits a row: the best of both for these rows, and the others' as they are."""
    order = np.argsort(-np.hstack([fits.bounds[rows], more.bounds]), kind="stable")[:, :count]
    kept = []
    for ours, theirs, unusable in zip(fits, more, (0, 0, -np.inf, 0), strict=True):
        kept.append(np.full((len(ours), count, *ours.shape[2:]), unusable, ours.dtype))
        kept[-1][:, : ours.shape[1]] = ours
        kept[-1][rows] = np.hstack([ours[rows], theirs])[np.arange(len(rows))[:, None], order]
    return Fits(*kept)
