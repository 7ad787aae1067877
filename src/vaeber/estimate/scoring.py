"""Runs an estimator over rows a block at a time, and applies the policy for bad rows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from vaeber import backends
from vaeber.backends.protocol import Draws, Engine, Flag, Scores
from vaeber.data import checks
from vaeber.data.nonfinite import NAN_POLICIES, refuse_missing, warn_overflow
from vaeber.data.progress import progress_bar
from vaeber.data.tables import Table, as_table, tables
from vaeber.data.types import Array, Floats, NanPolicy
from vaeber.estimate import verify
from vaeber.estimate.results import per_point_fields, summary_fields
from vaeber.estimate.summary import Summary
from vaeber.model import Network

_BLOCK_LATENTS = 2**19  # bounds the memory for mu and logvar
_BLOCK_ROWS = 2**17
_BLOCK_WORK = 2**38  # multiply-adds: a few seconds on one core, so that progress shows
_CHECK_TOLERANCE = {4: 2e-4, 8: 1e-9}  # by bytes a weight


def model_tables(network: Network, x: Any) -> Iterator[tuple[int, Table]]:
    """The tables of x, with columns matched to the model's."""
    return tables(x, "x", network.n_features, network.feature_names)


def block_rows(network: Network, n_samples: int) -> int:
    """How many rows go to the backend at once."""
    by_work = _BLOCK_WORK // (network.n_parameters * n_samples)
    return max(1, min(_BLOCK_ROWS, _BLOCK_LATENTS // network.latent_dim, by_work))


def require_probabilities(network: Network, x: Array, first_row: int) -> None:
    """Raises for the first cell that a Bernoulli likelihood cannot have."""
    with np.errstate(over="ignore"):
        p = (network.scaler.apply(x) if network.scaler else x).astype(network.dtype)
    outside = (p < 0) | (p > 1)
    if outside.any():
        row, column = np.unravel_index(outside.argmax(), outside.shape)
        after = " after the model's scaler" if network.scaler else ""
        raise ValueError(
            f"x holds {x[row, column]} at row {first_row + row}, column {column}, but a Bernoulli "
            f"likelihood needs values in [0, 1]{after}; scale pixels first, as in x / 255"
        )


@dataclass(frozen=True)
class Scoring:
    """A model, its draws, and how to run them."""

    network: Network
    engine: Engine
    draws: Draws
    nan_policy: NanPolicy = "raise"
    threads: int = 0
    check: bool = False

    def __post_init__(self) -> None:
        checks.choice(self.nan_policy, "nan_policy", NAN_POLICIES)

    def score(self, x: Array, first_row: int = 0, given: tuple[Array, ...] = ()) -> Scores:
        """Scores one block. `given` holds its mu and logvar, if the caller has them."""
        scores = self._run(self.engine, x, given)
        if np.count_nonzero(scores.flags):
            self._refuse_bad_rows(scores.flags, x, first_row, given)
        if self.check:
            self._check(scores, x, first_row, given)
        return scores

    def fields(self, x: Any, mu: Any, logvar: Any, progress: bool) -> dict[str, Any]:
        """Scores all of x, and gives the fields of a result."""
        posterior = self._posterior(mu, logvar)
        parts: list[dict[str, Floats]] = []
        summaries: list[Summary] = []
        with progress_bar(progress, getattr(x, "shape", [None])[0], "rows") as advance:
            for first_row, table in model_tables(self.network, x):
                n = first_row + table.n
                if posterior and posterior[0].n < n:
                    break
                parts.append(self._score_table(table, first_row, posterior, summaries, advance))
        if posterior and posterior[0].n != n:
            raise ValueError(f"mu and logvar have {posterior[0].n} rows, but x has {n}")
        columns = parts[0]
        if len(parts) > 1:
            columns = {
                key: np.concatenate([part.pop(key) for part in parts]) for key in list(columns)
            }
        (summary,) = summaries
        if summary.overflowed:
            warn_overflow(int(np.argmax(columns["value"] == -np.inf)), summary.overflowed)
        scalars = summary_fields(self.network, self.draws, summary, self.nan_policy)
        return scalars | per_point_fields(self.draws, columns)

    def _score_table(
        self,
        table: Table,
        first_row: int,
        posterior: list[Table],
        summaries: list[Summary],
        advance: Callable[[int], object],
    ) -> dict[str, Floats]:
        """The table's per-row columns. Its summary joins the one in `summaries`."""
        keys = ["value", "recon", "kl"] + ["ess"] * (self.draws.estimator == "importance")
        columns = {key: np.empty(table.n) for key in keys}
        for start, block in table.blocks(block_rows(self.network, self.draws.n_samples)):
            row = first_row + start
            given = tuple(source.read(row, row + len(block)) for source in posterior)
            scores = self.score(block, row, given)
            for key, column in columns.items():
                column[start : start + len(block)] = getattr(scores, key)
            summaries[:] = [sum(summaries, Summary.of(scores))]
            advance(len(block))
        return columns

    def _posterior(self, mu: Any, logvar: Any) -> list[Table]:
        if mu is None and logvar is None:
            self.network.require_encoder()
            return []
        if mu is None or logvar is None:
            raise ValueError("mu and logvar stand in for the encoder together: pass both")
        m = self.network.latent_dim
        given = [as_table(mu, "mu", m), as_table(logvar, "logvar", m)]
        shapes = [(table.n, table.d) for table in given]
        if shapes != [(given[0].n, m)] * 2:
            raise ValueError(f"mu and logvar must both be n x {m}, got {shapes[0]} and {shapes[1]}")
        return given

    def _run(self, engine: Engine, x: Array, given: tuple[Array, ...]) -> Scores:
        mu, logvar = map(self._narrow, given) if given else engine.encode(x, self.threads)
        return engine.score(x, mu, logvar, self.draws, bool(given), self.threads)

    def _narrow(self, values: Array) -> Array:
        """In the model's dtype. Finite values stay finite, or they would count as missing."""
        largest = np.finfo(self.network.dtype).max
        clipped = np.where(np.isinf(values), values, np.clip(values, -largest, largest))
        return np.ascontiguousarray(clipped, self.network.dtype)

    def _refuse_bad_rows(
        self, flags: Array, x: Array, first_row: int, given: tuple[Array, ...]
    ) -> None:
        refused = Flag.OUT_OF_RANGE | (Flag.MISSING if self.nan_policy == "raise" else 0)
        for row in np.flatnonzero(flags & int(refused))[:1].tolist():
            sources = zip(("x", "mu", "logvar"), (x, *given), strict=False)
            refuse_missing(first_row + row, {name: rows[row : row + 1] for name, rows in sources})
            require_probabilities(self.network, x[row : row + 1], first_row + row)

    def _check(self, scores: Scores, x: Array, first_row: int, given: tuple[Array, ...]) -> None:
        rows = verify.spread(len(x))
        reference = backends.select("python").engine(self.network)
        expected = self._run(reference, x[rows], tuple(values[rows] for values in given))
        keys = ("value", "recon", "kl")
        verify.require_agreement(
            {key: getattr(scores, key)[rows] for key in keys},
            {key: getattr(expected, key) for key in keys},
            [first_row + row for row in rows],
            _CHECK_TOLERANCE[self.network.dtype.itemsize],
            self.network.n_features,
        )
