"""What the methods that run chains share. Values are nats per row."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from vaeber import backends
from vaeber.backends.protocol import Scores
from vaeber.data import Array, BackendName, Floats, NanPolicy, checks
from vaeber.data.bad_rows import Flag
from vaeber.data.result import Mean
from vaeber.estimate.chains import hmc
from vaeber.estimate.driver import Part, Task, blank, checked_policy, run
from vaeber.estimate.summary import student_t
from vaeber.model.graph import Graph, require_model
from vaeber.model.prior import normal_density

_BLOCK_CELLS = 2**22
_BLOCK_CHAINS = 2**13  # keeps the chains' own arrays in cache


class MarginalResult(Mean):
    """An estimate of log p(x) from independent chains."""

    log_likelihood: float
    bits_per_dim: float
    acceptance: float
    log_likelihood_per_point: Floats
    mc_error_per_point: Floats
    acceptance_per_point: Floats
    binary: bool | None
    """Whether Bernoulli data held only 0 and 1. If not, the values are no log-probabilities."""
    n_chains: int
    n_leapfrog: int
    seed: int
    _shown = "log_likelihood={log_likelihood:.7g}, {errors}, acceptance={acceptance:.2f}, n={n}"


def jackknife_variance(without_each: Floats) -> Floats:
    """The variance of each row's estimate, from the estimates that leave out one chain each."""
    return np.asarray((without_each.shape[1] - 1) * without_each.var(axis=1))


class Explorer:
    """A model ready to differentiate, its random stream and its thread count."""

    def __init__(self, model: Graph, seed: Any, backend: BackendName, n_threads: Any) -> None:
        require_model(model, "model")
        self.model = backends.precise(model, backend)
        self.seed, self.threads = checks.seed(seed), checks.threads(n_threads)
        self.backend = backends.select(backend)
        self.learner = self.backend.learner(self.model)
        self.random = np.random.default_rng(self.seed)

    def posterior(self, x: Array) -> hmc.LogDensity:
        return hmc.posterior_density(self.learner, self.model.prior_density, x, self.threads)

    def prior_draws(self, *shape: int) -> Array:
        m = self.model.latent_dim
        draws = self.model.prior.sample(math.prod(shape), m, self.random)
        return draws.reshape(*shape, m).astype(self.model.dtype)

    def encoder_draws(self, x: Array, count: int) -> tuple[hmc.State, hmc.LogDensity, Array]:
        """`count` draws for each row from q(z | x), that density, and its sigma."""
        mu, logvar = (part[:, None] for part in self.learner.encode(x, self.threads))
        sigma, density = np.exp(logvar / 2), hmc.states(normal_density(mu, logvar))
        eps = self.random.standard_normal((len(x), count, mu.shape[-1]), mu.dtype)
        return density(mu + sigma * eps), density, sigma

    def prior_width(self) -> Array:
        """The width of the prior's narrowest component in each latent."""
        logvar = self.model.prior.tables(self.model.latent_dim, self.model.dtype)[1]
        return np.asarray(np.exp(logvar.min(axis=0) / 2))

    def block_rows(self, chains: int, cells_per_chain: int = 0) -> int:
        """How many rows fit at once, if each chain keeps some cells beside its activations."""
        cells = sum(self.model.widths[n.name] for n in self.model.decoder_nodes if n.tensors)
        cells += self.model.prior.components * self.model.latent_dim + cells_per_chain
        return max(1, min(_BLOCK_CHAINS, _BLOCK_CELLS // cells) // chains)

    def run(
        self,
        x: Any,
        method: Callable[[Array], Scores],
        block_rows: int,
        nan_policy: NanPolicy,
        progress: bool,
        averaged: Sequence[str],
        failure: Callable[[int], Exception] | None = None,
    ) -> Part:
        """Applies `method` to the rows without missing cells. The others get NaN."""
        model = self.model

        @np.errstate(all="ignore")
        def work(block: Array) -> Scores:
            flags = model.screen(block)
            good = flags & Flag.UNSCORED == 0
            if not good.any():
                return Scores({}, flags, {})
            columns, found, sums = method(block[good])
            flags[good] |= found.astype(np.uint8)
            for key, values in () if good.all() else columns.items():
                columns[key] = blank(len(block), values)
                columns[key][good] = values
            return Scores(columns, flags, sums)

        task = Task(work, model, block_rows, checked_policy(nan_policy))
        if not hasattr(x, "__next__"):  # refuse a bad row before the chains have run for hours
            only_screen = task._replace(work=lambda block: Scores({}, model.screen(block), {}))
            run(only_screen._replace(block_rows=self.block_rows(1)), x)
        task = task._replace(averaged=averaged, with_error=averaged, failure=failure)
        part = run(task, x, (), progress)
        if not part.summary.scored:
            raise ValueError("every row of x has a missing cell")
        part.summary.warn_of_overflow()
        return part

    @np.errstate(all="ignore")
    def marginal_fields(self, part: Part, n_chains: int, n_leapfrog: int) -> dict[str, Any]:
        """Of a `MarginalResult`, from the columns "log_likelihood", "acceptance" and "variance"."""
        (columns, summary), key = part, "log_likelihood"
        variance = columns["variance"][~np.isnan(columns[key])]
        total = variance.sum()
        degrees = (n_chains - 1) / np.square(variance / total).sum()  # Satterthwaite
        return part.fields(key, "acceptance") | {
            "mc_error": student_t(np.nan_to_num(degrees)) * math.sqrt(total) / summary.divisor,
            "standard_error": summary.standard_error(key),
            "bits_per_dim": -summary.mean(key) / (self.model.n_features * math.log(2)),
            "mc_error_per_point": student_t(n_chains - 1) * np.sqrt(columns["variance"]),
            "binary": summary.binary(self.model),
            "n_chains": n_chains,
            "n_leapfrog": n_leapfrog,
            "seed": self.seed,
        }
