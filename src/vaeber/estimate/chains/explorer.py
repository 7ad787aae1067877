"""What the methods that run chains share. Values are nats per row."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from vaeber import backends
from vaeber.backends.protocol import Fits, Gradients, Proposal, Rule, Scores
from vaeber.data import Array, BackendName, Floats, NanPolicy, checks
from vaeber.data.bad_rows import Flag, warn
from vaeber.data.result import Mean
from vaeber.estimate import proposals
from vaeber.estimate.chains import hmc
from vaeber.estimate.driver import Part, Task, blank, policy_for, run
from vaeber.estimate.error_bars import (
    jackknife_variance,
    monte_carlo_error,
    pooled_t,
    replicate_sums,
)
from vaeber.estimate.request import ENOUGH_REPLICATES, can_fit
from vaeber.estimate.summary import student_t
from vaeber.model.graph import Graph, require_model
from vaeber.model.prior import normal_density

_BLOCK_CELLS = 2**22
_BLOCK_CHAINS = 2**13  # keeps the chains' own arrays in cache
_FIT_EFFORT = 16  # beside a row's chains, many starts cost little
_CHECK_DRAWS = 512
_CHECK_SLACK = 0.1  # nats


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
    unmixed_per_point: Array
    """Whether a row's chains did not mix: one holds all the weight, or they contradict a check."""
    n_unmixed: int
    n_chains: int
    n_leapfrog: int
    seed: int
    _shown = (
        "log_likelihood={log_likelihood:.7g}, {errors}, acceptance={acceptance:.2f}, n={n}, "
        "n_unmixed={n_unmixed}"
    )


class Explorer:
    """A model ready to differentiate, its random stream and its thread count."""

    def __init__(
        self,
        model: Graph,
        seed: Any,
        backend: BackendName,
        n_threads: Any,
        gradients: Gradients = "latents",
    ) -> None:
        require_model(model, "model")
        self.model = backends.precise(model, backend)
        self.seed, self.threads = checks.seed(seed), checks.threads(n_threads)
        self.backend = backends.select(backend)
        self.learner = self.backend.learner(self.model, gradients)
        self.can_fit = can_fit(self.model)
        self.random = np.random.default_rng(self.seed)

    def posterior(self, x: Array) -> hmc.LogDensity:
        return hmc.posterior_density(self.learner, self.model.prior_density, x, self.threads)

    def prior_draws(self, *shape: int) -> Array:
        m = self.model.latent_dim
        draws = self.model.prior.sample(math.prod(shape), m, self.random)
        return draws.reshape(*shape, m).astype(self.model.dtype)

    def encoder_draws(self, x: Array, count: int) -> tuple[hmc.State, hmc.LogDensity, Array]:
        """`count` draws for each row from q(z | x), that density, and its sigma."""
        mu, logvar = (part[:, None] for part in self.learner.encode(x, self.threads, True))
        sigma, density = np.exp(logvar / 2), hmc.states(normal_density(mu, logvar))
        eps = self.random.standard_normal((len(x), count, mu.shape[-1]), mu.dtype)
        return density(mu + sigma * eps), density, sigma

    def prior_width(self) -> Array:
        """The width of the prior's narrowest component in each latent."""
        logvar = self.model.prior.tables(self.model.latent_dim, self.model.dtype)[1]
        return np.asarray(np.exp(logvar.min(axis=0) / 2))

    def fits(self, x: Array, thorough: bool) -> Fits | None:
        """Of each row's posterior, from any encoder and from the prior; None if too large."""
        if not self.can_fit:
            return None
        model, m = self.model, self.model.latent_dim
        q = self.learner.encode(x, self.threads, True) if model.posterior else None
        count = max(1, proposals.start_counts(model, _FIT_EFFORT if thorough else 1)[0])
        offsets = proposals.spread_offsets(count, m, self.random)
        ranked = proposals.ranked_components(self.learner, model, x, self.threads)
        starts = [proposals.prior_starts(model, ranked, offsets)]
        starts[:0] = [proposals.encoder_starts(model, q, np.zeros((1, m)))] if q else []
        return proposals.fit(
            self.learner, model, x, starts, int(self.random.integers(2**63)), self.threads
        )

    def fits_from(self, x: Array, z: Array) -> Fits:
        """A fit from each chain's z, narrow enough at first to keep to its mode."""
        starts = proposals.Starts(z, np.broadcast_to(self.prior_width() / 20, z.shape))
        return proposals.fit(self.learner, self.model, x, [starts], self.seed, self.threads)

    def fit_cells(self) -> int:
        """About the numbers that a row's `fits` take."""
        starts = 2 + proposals.start_counts(self.model, _FIT_EFFORT)[0]
        return (
            4 * starts * self.model.latent_dim**2 * self.can_fit + 3 * self.model.prior.components
        )

    def check(self, x: Array, fits: Fits | None) -> Scores:
        """A second opinion of log p(x) that runs no chain: importance sampling from the fits."""
        if fits is None:
            return Scores({}, np.zeros(len(x), np.uint8), {})
        mean, logvar, _ = self.model.prior.tables(self.model.latent_dim, self.model.dtype)
        q = Proposal(*(np.tile(part[0], (len(x), 1)) for part in (mean, logvar)))
        rule = Rule("importance", _CHECK_DRAWS, self.seed, replicates=ENOUGH_REPLICATES)
        columns, flags, _ = self.learner.score(
            x, q, rule, self.threads, proposals.mixture(self.model, fits, q)
        )
        value, without = columns["log_likelihood"], columns["without"]
        finite, variance = np.isfinite(value), jackknife_variance(without)
        sums = {"check replicates": replicate_sums(columns["key"][finite], without[finite])}
        error = np.where(finite, student_t(rule.replicates - 1) * np.sqrt(variance), np.inf)
        return Scores({"check": value, "check error": error}, flags, sums)

    def block_rows(self, chains: int, cells_per_chain: int = 0) -> int:
        """How many rows fit at once, if each chain keeps some cells beside its activations."""
        cells = sum(self.model.widths[n.name] for n in self.model.decoder_nodes if n.tensors)
        cells += self.model.prior.components * self.model.latent_dim + cells_per_chain
        return max(1, min(_BLOCK_CHAINS, _BLOCK_CELLS // cells) // chains)

    def run(
        self,
        x: Any,
        covariates: Any,
        method: Callable[[Array], Scores],
        block_rows: int,
        nan_policy: NanPolicy | None,
        progress: bool,
        averaged: Sequence[str],
        failure: Callable[[int], Exception] | None = None,
    ) -> Part:
        """Applies `method` to the rows that the policy lets through. The others get NaN."""
        model, policy = self.model, policy_for(self.model, nan_policy)

        def screened(block: Array) -> Array:
            return model.screen(block, model.usable(block, policy == "marginalize"))

        @np.errstate(all="ignore")
        def work(block: Array) -> Scores:
            flags = screened(block)
            good = flags & Flag.UNSCORED == 0
            if not good.any():
                return Scores({}, flags, {})
            columns, found, sums = method(block[good])
            flags[good] |= found.astype(np.uint8)
            for key, values in () if good.all() else columns.items():
                columns[key] = blank(len(block), values)
                columns[key][good] = values
            return Scores(columns, flags, sums)

        task = Task(work, model, block_rows, policy)
        if not hasattr(x, "__next__"):  # refuse a bad row before the chains have run for hours
            only_screen = task._replace(work=lambda block: Scores({}, screened(block), {}))
            run(only_screen._replace(block_rows=self.block_rows(1)), x, covariates=covariates)
        task = task._replace(averaged=averaged, with_error=averaged, failure=failure)
        part = run(task, x, (), progress, covariates)
        if not part.summary.scored:
            raise ValueError("every row of x has a missing cell")
        part.summary.warn_of_overflow()
        return part

    @np.errstate(all="ignore")
    def marginal_fields(
        self, part: Part, n_chains: int, n_leapfrog: int, two_sided: bool
    ) -> dict[str, Any]:
        """Of a `MarginalResult`, from the columns of `check`, and "log_likelihood", "acceptance",
        "variance" and "stuck". Where the check contradicts a value, its bar grows to reach it.

        Unless `two_sided`, a value above the check's is taken to have found what that missed.
        """
        (columns, summary), key = part, "log_likelihood"
        variance = columns["variance"][~np.isnan(columns[key])]
        error = pooled_t(variance, n_chains) * math.sqrt(variance.sum()) / summary.divisor
        errors = student_t(n_chains - 1) * np.sqrt(columns["variance"])
        unmixed = (columns["stuck"] > 0) & np.isfinite(columns[key])
        if self.can_fit:
            gaps = np.nan_to_num(columns["check"] - columns[key], posinf=0, neginf=0)
            gap = gaps.sum() / summary.divisor
            gap, gaps = (abs(gap), np.abs(gaps)) if two_sided else (gap, gaps)
            both = np.hypot(errors, columns["check error"])
            unmixed |= gaps > both + _CHECK_SLACK
            errors = np.where(unmixed & (gaps > 0), gaps + both, errors)
            if gap > error:
                noise = math.hypot(error, monte_carlo_error(summary, "check"))
                error = gap + noise if gap > noise or unmixed.any() else error
        if count := int(np.count_nonzero(unmixed)):
            warn(
                f"the chains of {count:,} of {summary.scored:,} rows did not mix, so their values "
                "are doubtful: see unmixed_per_point, and run longer chains"
            )
        return part.fields(key, "acceptance") | {
            "mc_error": error,
            "standard_error": summary.standard_error(key),
            "bits_per_dim": -summary.mean(key) / (self.model.n_features * math.log(2)),
            "mc_error_per_point": errors,
            "unmixed_per_point": unmixed,
            "n_unmixed": count,
            "binary": summary.binary(self.model),
            "n_chains": n_chains,
            "n_leapfrog": n_leapfrog,
            "seed": self.seed,
        }
