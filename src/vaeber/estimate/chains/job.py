"""Runs a chain method over rows a block at a time, with the policy of `VAE.elbo` for bad rows."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from vaeber import backends
from vaeber.backends.protocol import Draws, Flag
from vaeber.data import checks
from vaeber.data.progress import progress_bar
from vaeber.data.types import Array, BackendName, NanPolicy
from vaeber.estimate.chains import hmc
from vaeber.estimate.scoring import Scoring, model_tables
from vaeber.estimate.summary import Moments
from vaeber.model.frozen import require_type
from vaeber.vae import VAE

_BLOCK_CELLS = 2**22
_BLOCK_CHAINS = 2**13  # keeps the chains' own arrays in cache

Columns: TypeAlias = dict[str, Array]
"""Arrays with one entry for each row."""


class Job:
    """A model ready to differentiate, its random stream and its thread count."""

    def __init__(self, model: VAE, seed: Any, backend: BackendName, n_threads: Any) -> None:
        require_type(model, "model", VAE)
        model = model._precise(backend)
        self.model, self.seed, self.threads = model, checks.seed(seed), checks.threads(n_threads)
        self.backend = backends.select(backend)
        self.learner = self.backend.learner(model)
        self.random = np.random.default_rng(self.seed)

    def require_encoder(self, purpose: str) -> None:
        if self.model.encoder is None:
            raise ValueError(f"{purpose} needs an encoder, and this model has no encoder")

    def posterior(self, x: Array) -> hmc.LogDensity:
        return hmc.posterior_density(self.learner, self.model.prior, x, self.threads)

    def prior_draws(self, *shape: int) -> Array:
        m = self.model.latent_dim
        draws = self.model.prior.sample(math.prod(shape), m, self.random)
        return draws.reshape(*shape, m).astype(self.model.dtype)

    def encoder_draws(self, x: Array, count: int) -> tuple[hmc.State, hmc.LogDensity, Array]:
        """`count` draws for each row from q(z | x), that density, and its sigma."""
        mu, logvar = (part[:, None] for part in self.learner.encode(x, self.threads))
        sigma, density = np.exp(logvar / 2), hmc.normal_density(mu, logvar)
        eps = self.random.standard_normal((len(x), count, mu.shape[-1]), mu.dtype)
        return density(mu + sigma * eps), density, sigma

    def prior_scale(self) -> Array:
        """The width of the prior's narrowest component in each latent."""
        logvar = self.model.prior.tables(self.model.latent_dim, self.model.dtype)[1]
        return np.asarray(np.exp(logvar.min(axis=0) / 2))

    def block_rows(self, chains: int, cells_per_chain: int = 0) -> int:
        """How many rows fit at once, if each chain keeps some cells beside its activations."""
        model = self.model
        cells = sum(layer.outputs for layer in model.decoder) + cells_per_chain
        cells += model.prior.components * model.latent_dim
        return max(1, min(_BLOCK_CHAINS, _BLOCK_CELLS // cells) // chains)

    def run(
        self,
        x: Any,
        method: Callable[[Array], Columns],
        block_rows: int,
        nan_policy: NanPolicy,
        progress: bool,
    ) -> "Rows":
        """Applies `method` to the rows without missing cells. The others get NaN."""
        if not hasattr(x, "__next__"):
            for _ in self._blocks(x, self.block_rows(1), nan_policy):
                pass  # refuse a bad row before the chains have run for hours
        parts, flags = [], []
        with progress_bar(progress, getattr(x, "shape", [None])[0], "rows") as advance:
            for block, found in self._blocks(x, block_rows, nan_policy):
                kept = found & Flag.MISSING.value == 0
                if kept.any():
                    with np.errstate(all="ignore"):
                        parts.append(method(block[kept]))
                flags.append(found)
                advance(len(block))
        if not parts:
            raise ValueError("every row of x has a missing cell")
        scored = {key: np.concatenate([part.pop(key) for part in parts]) for key in list(parts[0])}
        return Rows(scored, np.concatenate(flags), nan_policy)

    def _blocks(self, x: Any, size: int, nan_policy: NanPolicy) -> Iterator[tuple[Array, Array]]:
        """Each block and its rows' flags. One draw from a stand-in posterior finds the bad rows."""
        scoring = Scoring(self.model, self.learner, Draws("A"), nan_policy, self.threads)
        for first_row, table in model_tables(self.model, x):
            for start, block in table.blocks(size):
                zeros = np.zeros((len(block), self.model.latent_dim))
                yield block, scoring.score(block, first_row + start, (zeros, zeros)).flags


@dataclass(frozen=True)
class Rows:
    """A method's columns for the rows that it ran on, and the flags of all rows."""

    scored: Columns
    flags: Array
    nan_policy: NanPolicy

    @property
    def kept(self) -> Array:
        return np.asarray(self.flags & Flag.MISSING.value == 0)

    @property
    def counts(self) -> dict[str, int]:
        return {"n": len(self.flags), "n_missing": int(np.count_nonzero(~self.kept))}

    def per_point(self, values: Array) -> Array:
        """Values of the scored rows, with NaN put in for the others."""
        if len(values) == len(self.flags):
            return values
        column = np.full((len(self.flags), *values.shape[1:]), np.nan, values.dtype)
        column[self.kept] = values
        return column

    def overall(self, statistic: float) -> float:
        """A statistic of the scored rows, or NaN where missing rows propagate."""
        return float(statistic) if self.nan_policy == "omit" or self.kept.all() else math.nan

    def mean(self, key: str) -> float:
        return self.overall(Moments.of(self.scored[key]).mean)

    def standard_error(self, key: str) -> float:
        return self.overall(Moments.of(self.scored[key]).standard_error)
