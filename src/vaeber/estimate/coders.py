"""The encoder and the decoder on their own, a block at a time."""

from typing import Any

import numpy as np

from vaeber import backends
from vaeber.backends.protocol import Scores
from vaeber.data import Array, BackendName, checks
from vaeber.data.arrays import real_array, require_finite, widen
from vaeber.data.bad_rows import Flag
from vaeber.data.images import flattened
from vaeber.data.tables import tables
from vaeber.estimate.bound import block_rows
from vaeber.estimate.driver import Task, given_covariates, run
from vaeber.model.graph import Graph
from vaeber.model.layers import Scaler

_DECODED_CELLS = 2**20
_FEWEST_ROWS, _MOST_CELLS = 24, 2**22  # a few tiles of large images, where they fit


class Coders:
    def __init__(self, model: Graph, backend: BackendName, n_threads: int | None) -> None:
        self.model, self.threads = backends.precise(model, backend), checks.threads(n_threads)
        self.engine = backends.engine(self.model, backend)
        widest = max(model.n_features, *map(model.widths.__getitem__, model.terms.outputs))
        self.block = max(1, _DECODED_CELLS // widest, min(_FEWEST_ROWS, _MOST_CELLS // widest))

    def encode(self, x: Any, covariates: Any) -> dict[str, Array]:
        def work(block: Array) -> dict[str, Array]:
            return self.engine.encode(block, self.threads)._asdict()

        return self._run(work, block_rows(self.model, 1), x, covariates)

    def reconstruct(self, x: Any, covariates: Any) -> Array:
        model = self.model

        def work(block: Array) -> dict[str, Array]:
            inputs, totals = self.engine.encode(block, self.threads).mu, np.ones(())
            if model.n_context or model.takes_totals:
                scaled = model.scaled(block)
                inputs, totals = (
                    np.hstack([inputs, model.context(scaled)]),
                    model.terms.totals(scaled),
                )
            return {"x": self._decoded(inputs, totals)}

        return self._run(work, self.block, x, covariates)["x"]

    def decode(self, z: Any, covariates: Any, total: Any, random: Any = None) -> Array:
        """The mean of p(x | z), or with a `random` generator a draw from it."""
        model = self.model
        with np.errstate(over="ignore"):
            chunks = tables(flattened(z, "z"), "z", model.latent_dim)
            latents = np.concatenate([table.whole().astype(model.dtype) for _, table in chunks])
        require_finite(latents, f"z, as {model.dtype},")
        n, parts = len(latents), [latents]
        if given := given_covariates(model, covariates):
            scaler = model.covariate_scaler or Scaler()
            parts.append(_for_each(scaler.apply(given.whole()), n, "covariates"))
            for label in model.labels:
                label.require(given.whole(), given.whole(), "covariates")
        elif model.n_covariates:
            raise ValueError(f"this model takes {model.n_covariates} covariates: pass `covariates`")
        totals = _totals(total, n, random is not None) if model.takes_totals else latents[:, :0]
        parts += [totals] * ("total" in model.widths)
        rows = np.empty((n, model.n_features), np.float64 if model.scaler else model.dtype)
        for at in (slice(start, start + self.block) for start in range(0, n, self.block)):
            inputs = np.concatenate([part[at] for part in parts], 1).astype(model.dtype, "C")
            rows[at] = self._decoded(inputs, totals[at], random)
        return rows

    @np.errstate(all="ignore")
    def _decoded(self, inputs: Array, totals: Any, random: Any = None) -> Array:
        model, outputs = self.model, self.engine.decode(inputs, self.threads)
        terms = model.terms
        scaled = terms.sample(outputs, random, totals) if random else terms.mean(outputs, totals)
        return model.unscaled(scaled.astype(model.dtype, copy=False))

    def _run(self, work: Any, size: int, x: Any, covariates: Any) -> dict[str, Array]:
        """The networks take any number, but for labels and counts."""
        model = self.model
        model.require_encoder()
        labelled = model.labels or any(term.family.whole for term in model.terms)

        def flagged(block: Array) -> Scores:
            flags = model.screen(block) & Flag.OUTSIDE if labelled else np.zeros(len(block), bool)
            return Scores(work(block), flags, {})

        return run(Task(flagged, model, size, "propagate"), x, covariates=covariates).columns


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
