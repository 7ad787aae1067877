"""The posterior given only some cells of a row, and what it says of the others."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from vaeber.backends.keys import side_seed
from vaeber.backends.protocol import Engine, Proposal, Rule
from vaeber.data import Array, Floats
from vaeber.estimate import proposals
from vaeber.estimate.effort import COMPLETION, Chooser, Effort, block_cells
from vaeber.estimate.keyed import KeyedRandom
from vaeber.estimate.request import can_fit, elbo_request
from vaeber.model.families import Outputs
from vaeber.model.graph import Graph
from vaeber.model.terms import Term

_REFILLS = 8
_LEAST_WEIGHT = 1e-3
_BLOCK_CELLS = 2**22


def with_gaps(model: Graph, x: Array) -> Array:
    """The numbers of the rows that lack some cells, and can do without them."""
    if x.dtype.kind != "f" or not np.isnan(x).any():
        return np.empty(0, np.intp)
    return np.flatnonzero(np.isnan(x).any(axis=1) & model.usable(x, True))


def fitted_rows(model: Graph) -> int:
    """How many rows one `Posterior` should hold."""
    cells = sum(model.widths[name] for name in model.terms.outputs)
    if can_fit(model):
        request = elbo_request(model).for_gaps(model)
        cells = max(2 * model.latent_dim * cells, 4 * block_cells(model, request))
    return max(1, _BLOCK_CELLS // cells)


def decoded(
    engine: Engine, model: Graph, x: Array, z: Array, threads: int
) -> tuple[Outputs, Array]:
    """The decoder's outputs and totals at z, which has as many points for each row of x."""
    z, totals = z.reshape(-1, model.latent_dim), np.ones(())
    if model.n_context or model.takes_totals:
        scaled = model.scaled(x).repeat(len(z) // len(x), axis=0)
        z, totals = np.hstack([z, model.context(scaled)]), model.terms.totals(scaled)
    return engine.decode(np.ascontiguousarray(z, model.dtype), threads), totals


class Posterior:
    """Of rows with gaps: normals that are fitted to its modes, or where a fit would be too large,
    the encoder's at the row that it has filled in."""

    @np.errstate(all="ignore")
    def __init__(self, engine: Engine, model: Graph, x: Array, seed: int, threads: int) -> None:
        self.engine, self.model, self.x, self.seed, self.threads = engine, model, x, seed, threads
        self.q: Proposal = engine.encode(x, threads, True)
        self.effort: Effort | None = None
        if can_fit(model):
            request = elbo_request(model, seed=seed).for_gaps(model)
            self.effort = Chooser(engine, model, request, threads)(x, self.q)
            self.q = proposals.moments(self.effort.mixture)  # type: ignore[arg-type]
        for _ in range(0 if self.effort or model.takes_gaps else _REFILLS):
            self.q = engine.encode(self._filled(self._means()), threads, True)

    def imputed(self) -> Floats:
        """The rows, with each gap's mean, or for a discrete cell the value nearest to that."""
        return self._filled(self._means(), rounded=True)

    @np.errstate(all="ignore")
    def completions(self, count: int) -> list[Floats]:
        """Copies of the rows with draws from the model in their gaps, keyed by each row."""
        rule = Rule("A", 1, side_seed(self.seed, COMPLETION))
        random = KeyedRandom(self.engine.score(self.x, self.q, rule, self.threads).columns["key"])
        return [self._completed(random) for _ in range(count)]

    def _completed(self, random: Any) -> Floats:
        eps = random.standard_normal(self.q.mu.shape)
        z = self.q.mu + np.exp(self.q.logvar / 2) * eps
        if fits := self.effort and self.effort.mixture:
            sums = fits.weights.cumsum(axis=1)
            picked = np.arange(len(z)), (sums < random.random((len(z), 1)) * sums[:, -1:]).sum(1)
            z = fits.centres[picked] + (eps[..., None] * fits.factors[picked]).sum(axis=1)

        def draw(term: Term, own: Outputs) -> Array:
            family = term.family
            return family.mean(own) if family.takes_total else family.sample(own, random)

        outputs, totals = decoded(self.engine, self.model, self.x, z, self.threads)
        return self._filled(self.model.terms.cells(outputs, draw, totals))

    def _points(self) -> Iterator[tuple[Array, Floats, Array]]:
        """For each normal: the rows that have it, its weights, and points with its moments."""
        if not (fits := self.effort and self.effort.mixture):
            yield np.arange(len(self.x)), np.ones(len(self.x)), self.q.mu[:, None]
            return
        for index, weights in enumerate(fits.weights[:, :-1].T):
            if len(rows := np.flatnonzero(weights > _LEAST_WEIGHT)):
                axes = math.sqrt(self.model.latent_dim) * fits.factors[rows, index]
                yield (
                    rows,
                    weights[rows],
                    fits.centres[rows, index, None] + np.hstack([axes, -axes]),
                )

    @np.errstate(all="ignore")
    def _means(self) -> Floats:
        """In scaled units. A category gets its likeliest class."""
        terms, n = self.model.terms, len(self.x)
        sums, total = [np.zeros((n, term.width, term.classes or 1)) for term in terms], np.zeros(n)
        for rows, weights, z in self._points():
            outputs = decoded(self.engine, self.model, self.x[rows], z, self.threads)
            total[rows] += weights
            for (term, own), so_far in zip(terms.each(*outputs), sums, strict=True):
                values = np.exp(own[0]) if term.classes else term.family.mean(own)
                means = values.reshape(*z.shape[:2], *so_far.shape[1:]).mean(axis=1, dtype=float)
                so_far[rows] += weights[:, None, None] * means
        pairs = zip(terms, sums, strict=True)
        return np.hstack(
            [s.argmax(2) if t.classes else s[..., 0] / total[:, None] for t, s in pairs]
        )

    def _filled(self, scaled: Array, rounded: bool = False) -> Floats:
        model, rows = self.model, self.x.astype(np.float64)
        values = model.unscaled(np.where(rounded & model.terms.discrete, np.rint(scaled), scaled))
        cells = rows[:, : model.n_features]
        np.copyto(
            cells, model.schema.tidied(values) if model.schema else values, where=np.isnan(cells)
        )
        return rows


def posteriors(
    engine: Engine, model: Graph, x: Array, gaps: Array, seed: int, threads: int
) -> Iterator[tuple[Array, Posterior]]:
    """For these rows of x, a few at a time, each group with its numbers."""
    size = fitted_rows(model)
    for rows in (gaps[start : start + size] for start in range(0, len(gaps), size)):
        yield rows, Posterior(engine, model, x[rows], seed, threads)
