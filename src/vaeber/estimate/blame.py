"""Which cells make a row unlikely.

A cell is left out, the posterior is fitted to the others, and the cell is given the value that they
suggest. Its blame is how far log p of the row then rises: half its squared z-score given the other
cells, if they are jointly normal. So it has no unit, and if one cell is off, no other gains more.
"""

from dataclasses import dataclass

import numpy as np

from vaeber import backends
from vaeber.backends.protocol import Engine, Fits, Scores
from vaeber.data import Array, BackendName, Floats, NanPolicy, checks
from vaeber.data.bad_rows import Flag
from vaeber.estimate import proposals
from vaeber.estimate.driver import Task, policy_for
from vaeber.estimate.effort import Chooser
from vaeber.estimate.marginal import decoded, fitted_rows
from vaeber.estimate.request import can_fit, log_likelihood_request
from vaeber.model.families import Outputs
from vaeber.model.graph import Graph
from vaeber.model.terms import Term

_NARROW, _SUSPECTS = 32, 12  # a wider row leaves out only so many of its cells


def blame_task(
    model: Graph, seed: int, nan_policy: NanPolicy, backend: BackendName, n_threads: int | None
) -> Task:
    """It gives "blame" and "expected", with a value for each cell."""
    model.require_encoder()
    model, policy = backends.precise(model, backend), policy_for(model, nan_policy)
    own = checks.seed(seed), checks.threads(n_threads), policy == "marginalize"
    suspects = model.n_features if model.n_features <= _NARROW else _SUSPECTS
    size = max(1, 4 * fitted_rows(model) // suspects)
    return Task(_Blamer(backends.engine(model, backend), model, *own), model, size, policy)


@dataclass
class _Blamer:
    engine: Engine
    model: Graph
    seed: int
    threads: int
    marginal: bool

    @property
    def _chooser(self) -> Chooser:
        request = log_likelihood_request(self.model, seed=self.seed)
        return Chooser(self.engine, self.model, request, self.threads)

    @np.errstate(all="ignore")
    def __call__(self, x: Array) -> Scores:
        flags = self.model.screen(x, self.model.usable(x, self.marginal))
        blame, expected = np.full((2, len(x), self.model.n_features), np.nan)
        if (good := flags & Flag.UNSCORED == 0).any():
            blame[good], expected[good] = self._explained(x[good].astype(np.float64))
        return Scores({"blame": blame, "expected": expected}, flags, {})

    def _explained(self, x: Floats) -> tuple[Floats, Floats]:
        model, cells = self.model, x[:, : self.model.n_features]
        centres, _ = q = self.engine.encode(x, self.threads, True)
        if fitted := can_fit(model):
            whole = proposals.best(self._chooser.search(x, q)[0])
            centres = np.where(np.isfinite(whole.bounds), whole.centres[:, 0], centres)
        blame, expected = self._at(x, centres)
        penalties = model.column_steps.penalties(x) if model.column_steps else np.zeros(blame.shape)
        outside = penalties > 0
        if fitted and len((suspects := self._suspects(x, blame, outside))[0]):
            after, expected[suspects] = self._repaired(x, *suspects, whole)
            blame[suspects] = np.fmax(after - whole.bounds[suspects[0], 0], 0)
        settled = np.isfinite(blame) | np.isnan(cells) | outside
        if len(lost := np.flatnonzero(~settled.all(axis=1))):
            # The networks overflowed, so the largest input is to blame.
            sizes = np.nan_to_num(abs(model.standardised(x[lost])[:, np.argsort(model.order)]))
            blame[lost] = np.where(sizes == sizes.max(axis=1, keepdims=True), np.inf, 0)
        blame[outside] = penalties[outside]
        return np.where(np.isnan(cells), np.nan, blame), expected

    def _at(self, x: Floats, z: Array) -> tuple[Floats, Floats]:
        """At one z, what each cell loses against a decoder that is exact for it, and its mean."""
        model, scaled = self.model, self.model.standardised(x)
        outputs, totals = decoded(self.engine, model, x, z, self.threads)

        def loss(term: Term, own: Outputs) -> Array:
            family, cells = term.family, np.nan_to_num(scaled[:, term.columns])
            return np.asarray(family.best_log_density(cells, own) - family.log_density(cells, own))

        outputs = [output.astype(np.float64) for output in outputs]
        losses = model.terms.cells(outputs, loss)[:, np.argsort(model.order)]
        return losses.clip(0), model.unscaled(model.terms.mean(outputs, totals))

    def _suspects(self, x: Floats, losses: Floats, outside: Array) -> tuple[Array, Array]:
        """The rows and columns of the cells to leave out. In a wide row they lose most at its own
        z, or else at a typical z, since z may have moved far to suit one cell."""
        model = self.model
        free = ~(np.isnan(x) | model.indispensable)[:, : model.n_features] & ~outside
        if model.n_features > _NARROW:
            means = model.prior.tables(model.latent_dim, np.float64)[0]
            typical = np.tile(np.average(means, 0, model.prior.weights), (len(x), 1))
            own, other = (
                np.argsort(np.argsort(np.where(free, -each, np.inf), kind="stable"))
                for each in (losses, self._at(x, typical)[0])
            )
            ranks = np.argsort(np.argsort(np.minimum(own, 2 * other), kind="stable"))
            free &= ranks < _SUSPECTS
        rows, columns = free.nonzero()
        return rows, columns

    def _repaired(
        self, x: Floats, rows: Array, columns: Array, whole: Fits
    ) -> tuple[Floats, Floats]:
        """About log p of each row with that cell replaced, and the cell's mean given the others."""
        model, engine, threads = self.model, self.engine, self.threads
        x, cell = x[rows], (np.arange(len(rows)), columns)
        x[cell] = np.nan
        near = engine.fit(x, whole.centres[rows], whole.factors[rows], self.seed, threads)
        far = self._chooser.first_fits(x, engine.encode(x, threads, True))
        others = proposals.best(Fits(*map(np.hstack, zip(near, far, strict=True))))
        means = model.terms.mean(*decoded(engine, model, x, others.centres, threads))
        x[cell] = model.unscaled(np.where(model.terms.discrete, np.rint(means), means))[cell]
        fits = engine.fit(x, others.centres, others.factors, self.seed, threads)
        return fits.bounds[:, 0], model.unscaled(means)[cell]
