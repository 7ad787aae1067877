"""The work on one block of rows. It is the same in a local job and on a Dask worker."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from vaeber.backends.protocol import Draws
from vaeber.data.types import Array, BackendName, Floats, NanPolicy
from vaeber.estimate.results import summary_fields
from vaeber.estimate.rule import plan_draws
from vaeber.estimate.scoring import block_rows
from vaeber.estimate.summary import Summary
from vaeber.vae import VAE


class Scored(NamedTuple):
    """A column for each of `Scorer.columns`, and a summary for each of `Scorer.draws`."""

    columns: dict[str, Floats]
    summaries: tuple[Summary, ...]


@dataclass(frozen=True)
class Scorer:
    """The ELBO, and on request the log-likelihood. It pickles, and so travels to workers."""

    model: VAE
    draws: tuple[Draws, ...]
    nan_policy: NanPolicy
    backend: BackendName

    @classmethod
    def plan(
        cls,
        model: VAE,
        n_samples: int,
        log_likelihood_samples: int | None,
        seed: int,
        nan_policy: NanPolicy,
        backend: BackendName,
    ) -> "Scorer":
        if not isinstance(model, VAE):
            raise TypeError(f"model must be a VAE, not {type(model).__name__}; see vaeber.load")
        model.require_encoder()
        draws = [plan_draws(model, None, n_samples, seed)]
        if log_likelihood_samples is not None:
            draws.append(plan_draws(model, "importance", log_likelihood_samples, seed))
        model._scoring(draws[0], nan_policy, backend)  # refuses bad options before any work
        return cls(model, tuple(draws), nan_policy, backend)

    @property
    def columns(self) -> list[str]:
        return ["elbo", "recon", "kl"] + ["log_likelihood"] * (len(self.draws) > 1)

    @property
    def block_rows(self) -> int:
        return block_rows(self.model, sum(draws.n_samples for draws in self.draws))

    def score(self, x: Array, first_row: int, n_threads: int | None) -> Scored:
        results = [
            self.model._scoring(draws, self.nan_policy, self.backend, n_threads).score(x, first_row)
            for draws in self.draws
        ]
        bound, *weighted = results
        values = [bound.value, bound.recon, bound.kl, *(scores.value for scores in weighted)]
        return Scored(dict(zip(self.columns, values, strict=True)), tuple(map(Summary.of, results)))

    def fields(self, summaries: tuple[Summary, ...]) -> dict[str, Any]:
        """The means and error bars of merged summaries."""
        bound, *weighted = (
            summary_fields(self.model, draws, summary, self.nan_policy)
            for draws, summary in zip(self.draws, summaries, strict=True)
        )
        for fields in weighted:
            bound |= {key: fields[key] for key in ("log_likelihood", "bits_per_dim", "ess")}
            bound["log_likelihood_mc_error"] = fields["mc_error"]
            bound["log_likelihood_samples"] = fields["n_samples"]
        return bound | {"n_overflowed": summaries[0].overflowed}


def merge(*groups: tuple[Summary, ...]) -> tuple[Summary, ...]:
    """The summaries of all the groups' rows. An empty tuple stands for no rows."""
    return tuple(sum(rest, first) for first, *rest in zip(*filter(None, groups), strict=True))


def records(columns: dict[str, Array], dtype: Any) -> Array:
    """Columns as one structured array. Fields without a column are zero or empty."""
    rows = np.zeros(len(columns["elbo"]), dtype)
    for name, values in columns.items():
        rows[name] = values
    return rows
