"""The encoder and the decoder on their own, a block at a time."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from vaeber import backends
from vaeber.backends.protocol import Scores
from vaeber.data import Array, BackendName, NanPolicy, checks
from vaeber.data.arrays import real_array, require_finite, widen
from vaeber.data.bad_rows import Flag
from vaeber.data.images import flattened
from vaeber.data.input_steps import InputSteps, Preparer
from vaeber.data.tables import tables
from vaeber.estimate.bound import block_rows
from vaeber.estimate.driver import Task, given_covariates, policy_for, run
from vaeber.estimate.marginal import Posterior, decoded, posteriors, with_gaps
from vaeber.model.families import Outputs
from vaeber.model.graph import Graph
from vaeber.model.layers import Scaler

_DECODED_CELLS = 2**20
_FEWEST_ROWS, _MOST_CELLS = 24, 2**22  # a few tiles of large images, where they fit


class Coders:
    def __init__(self, model: Graph, backend: BackendName, n_threads: int | None) -> None:
        self.model, self.threads = backends.precise(model, backend), checks.threads(n_threads)
        self.engine = backends.engine(self.model, backend)
        widest = model.widest_output
        self.block = max(1, _DECODED_CELLS // widest, min(_FEWEST_ROWS, _MOST_CELLS // widest))

    def encode(self, x: Any, covariates: Any, nan_policy: NanPolicy | None) -> dict[str, Array]:
        return run(self.encoding(nan_policy), x, covariates=covariates).columns

    def encoding(self, nan_policy: NanPolicy | None) -> Task:
        """It gives "mu" and "logvar"."""
        return self._task(self._posterior, block_rows(self.model, 1), nan_policy)

    def reconstruct(self, x: Any, covariates: Any) -> Array:
        def work(block: Array, marginal: bool) -> dict[str, Array]:
            mu = self._posterior(block, marginal)["mu"]
            with np.errstate(all="ignore"):
                return {"x": self._rows(*decoded(self.engine, self.model, block, mu, self.threads))}

        return run(self._task(work, self.block, None), x, covariates=covariates).columns["x"]

    def imputation(self) -> Task:
        """It gives "x" and "gaps". It takes raw rows, whose other cells must stay as they are."""
        task = self._task(self._imputed, self.block, "marginalize")
        return task._replace(model=self.model.with_input_steps(None))

    def _posteriors(self, x: Array) -> Iterator[tuple[Array, Posterior]]:
        return posteriors(self.engine, self.model, x, with_gaps(self.model, x), 0, self.threads)

    def _posterior(self, x: Array, marginal: bool) -> dict[str, Array]:
        q = self.engine.encode(x, self.threads)
        for rows, posterior in self._posteriors(x) if marginal else ():
            q.mu[rows], q.logvar[rows] = posterior.q
        return q._asdict()

    def _imputed(self, x: Array, marginal: bool) -> dict[str, Array]:
        d, steps = self.model.n_features, self.model.input_steps or InputSteps()
        cells = x[:, :d].astype(x.dtype if x.dtype.kind == "f" else np.float64)
        for rows, posterior in self._posteriors(Preparer(steps, width=d).apply(x)):
            made = steps.undo(posterior.imputed()[:, :d])
            cells[rows] = np.where(np.isnan(cells[rows]), made, cells[rows])
        return {"x": cells, "gaps": np.isnan(x[:, :d])}

    @np.errstate(all="ignore")
    def decode(self, z: Any, covariates: Any, total: Any, random: Any = None) -> Array:
        """The mean of p(x | z), or with a `random` generator a draw from it."""
        model, chunks = self.model, tables(flattened(z, "z"), "z", self.model.latent_dim)
        pieces = [table.whole().astype(model.dtype, "C") for _, table in chunks]
        inputs = pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
        require_finite(inputs, "z, as float32," if inputs.itemsize == 4 else "z, as float64,")
        n, context = len(inputs), []
        if given := given_covariates(model, covariates):
            scaler = model.covariate_scaler or Scaler()
            context.append(_for_each(scaler.apply(given.whole()), n, "covariates"))
            for label in model.labels:
                label.require(given.whole(), given.whole(), "covariates")
        elif model.n_covariates:
            raise ValueError(f"this model takes {model.n_covariates} covariates: pass `covariates`")
        totals = _totals(total, n, random is not None) if model.takes_totals else inputs[:, :0]
        context += [totals] * ("total" in model.widths)
        dtype = np.float64 if model.scaler or model.schema else model.dtype

        def block(at: slice) -> Array:
            own = inputs[at]
            if context:
                own = np.hstack([own, *(part[at] for part in context)]).astype(model.dtype, "C")
            return self._rows(self.engine.decode(own, self.threads), totals[at], random)

        if n <= (size := self.block):
            return block(slice(n)).astype(dtype, "C", copy=False)
        rows = np.empty((n, model.n_features), dtype)
        for at in (slice(start, start + size) for start in range(0, n, size)):
            rows[at] = block(at)
        return rows

    def _rows(self, outputs: Outputs, totals: Any, random: Any = None) -> Array:
        model, terms = self.model, self.model.terms
        scaled = terms.sample(outputs, random, totals) if random else terms.mean(outputs, totals)
        rows = model.unscaled(scaled.astype(model.dtype, copy=False))
        return model.schema.tidied(rows) if random and model.schema else rows

    def _task(self, work: Any, size: int, nan_policy: NanPolicy | None) -> Task:
        """Of `work(x, marginal)`. By default a row that has no answer gets NaN."""
        self.model.require_encoder()
        policy = policy_for(self.model, nan_policy, "propagate")
        flagged = partial(self._flagged, work, policy, nan_policy is not None)
        return Task(flagged, self.model, size, policy)

    def _flagged(self, work: Any, policy: NanPolicy, counts: bool, x: Array) -> Scores:
        """The networks take any number, but for labels and counts."""
        model, marginal, flags = self.model, policy == "marginalize", np.zeros(len(x), np.uint8)
        if model.labels or any(term.family.whole for term in model.terms):
            flags = (model.screen(x, marginal) & Flag.OUTSIDE).astype(np.uint8)
        if counts:
            flags[~model.usable(x, marginal)] = Flag.MISSING
        return Scores(work(x, marginal), flags, {})


def _totals(total: Any, n: int, whole: bool) -> Array:
    totals = _for_each(widen(real_array(total, "total")).reshape(-1, 1), n, "total")
    if (totals < 0).any() or (whole and (totals % 1).any()):
        raise ValueError("total must not be negative, and to draw from must be whole")
    return totals


def _for_each(rows: Array, n: int, name: str) -> Array:
    require_finite(rows, name)
    if len(rows) not in (1, n):
        raise ValueError(f"{name} must have one row or {n}, got {len(rows)}")
    return np.broadcast_to(rows, (n, rows.shape[1]))
