"""Annealed importance sampling (Neal 2001) along base^(1 - beta) p(x, z)^beta.

Steps that adapted to a chain's own path would bias its weight. So each row has one more chain,
the pilot, whose acceptance alone tunes the row's step and whose weight is thrown away. Given the
pilot's path, the other chains run under fixed kernels, and their weights have mean p(x) exactly.
"""

import math
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from vaeber.backends.protocol import Fits, Scores
from vaeber.data import Array, BackendName, Floats, NanPolicy, checks
from vaeber.data.bad_rows import Flag
from vaeber.estimate.chains import hmc
from vaeber.estimate.chains.explorer import Explorer, MarginalResult
from vaeber.estimate.chains.fitted import Normals, stratified
from vaeber.estimate.driver import Part
from vaeber.estimate.error_bars import jackknife_variance
from vaeber.model.functions import log_sum_exp
from vaeber.model.graph import Graph

MAX_CHAINS = 2**12
AVERAGED = ("log_likelihood", "acceptance", "ess")
_ACCEPTANCE = 0.7
_LEAST_GAIN = 0.1
_LEAST_SHARE = 1 / 15  # of the chains beside the heaviest that must count, or they have not mixed
_FIRST_STEP = 0.5  # in widths of the base density

Start: TypeAlias = Literal["fitted", "encoder", "prior"]


class AnnealedResult(MarginalResult):
    """The log of an unbiased estimate of p(x): biased low, and less so with more steps."""

    ess: float
    ess_per_point: Floats
    """The effective number of chains, from 1 to `n_chains`."""
    n_steps: int
    start: Start


class Particles(NamedTuple):
    """Weighted draws from each row's posterior, and the row's acceptance and last step."""

    z: Array
    log_weights: Floats
    acceptance: Floats
    step_size: Array


class Annealing:
    def __init__(self, explorer: Explorer, steps: Any, chains: Any, leapfrog: Any, start: Start):
        if checks.choice(start, "start", ("fitted", "encoder", "prior")) == "encoder":
            explorer.model.require_encoder("start='encoder' needs an encoder")
        self.explorer, self.n_steps = explorer, checks.count(steps, "n_steps")
        self.start = "prior" if start == "fitted" and not explorer.can_fit else start
        self.n_chains = checks.count(chains, "n_chains", 2, MAX_CHAINS)
        self.n_leapfrog = checks.count(leapfrog, "n_leapfrog")
        self.block_rows = explorer.block_rows(
            self.n_chains + 1, explorer.fit_cells() // self.n_chains
        )

    def fits(self, x: Array) -> Fits | None:
        return self.explorer.fits(x, thorough=True) if self.start == "fitted" else None

    def particles(self, x: Array, fits: Fits | None) -> Particles:
        """Anneals a block of rows. Chain 0 is the pilot."""
        random, posterior = self.explorer.random, self.explorer.posterior(x)
        z, base, width = self._base(x, fits)
        if coordinates := base.best if isinstance(base, Normals) else None:
            z, base, posterior = coordinates.u(z), *map(coordinates.density, (base, posterior))
        target = posterior(z)
        step = np.full((len(x), 1, 1), _FIRST_STEP)
        log_weights, accepted = np.zeros_like(target.log_p), np.zeros(len(x))

        def tempered(beta: float, z: Array) -> hmc.State:
            return _blend(base(z), posterior(z), beta)

        for index in range(self.n_steps):
            beta, here = self._beta(index + 1), base(target.z)
            log_weights += (beta - self._beta(index)) * (target.log_p - here.log_p)
            density, state = partial(tempered, beta), _blend(here, target, beta)
            state, chance = hmc.transition(density, state, step * width, self.n_leapfrog, random)
            target = state.target or target
            gain = min(1, max(_LEAST_GAIN, 12 / (index + 1)))  # large while the density narrows
            step = hmc.adapt(step, chance[:, :1, None], _ACCEPTANCE, gain)
            accepted += chance[:, 1:].mean(axis=1)
        log_weights[~np.isfinite(log_weights)] = -np.inf
        z = coordinates.z(target.z) if coordinates else target.z
        return Particles(z[:, 1:], log_weights[:, 1:], accepted / self.n_steps, step * width)

    def scores(self, x: Array, fits: Fits | None) -> Scores:
        """The estimate of log p(x) for a block of rows, with its diagnostics."""
        _, log_weights, acceptance, _ = self.particles(x, fits)
        total = log_sum_exp(log_weights)
        columns = {
            "log_likelihood": total - math.log(self.n_chains),
            "variance": jackknife_variance(_log_sums_of_others(log_weights)),
            "acceptance": acceptance,
            "ess": np.nan_to_num(np.exp(2 * total - log_sum_exp(2 * log_weights))),
        }
        columns["stuck"] = 1.0 * (columns["ess"] < 1 + (self.n_chains - 1) * _LEAST_SHARE)
        # With fits of its own: two searches that disagree show that modes are hard to find.
        check = self.explorer.check(x, self.explorer.fits(x, thorough=self.start == "fitted"))
        return Scores(columns | check.columns, (total == -np.inf) * Flag.OVERFLOW, check.sums)

    def result(self, part: Part) -> AnnealedResult:
        fields = self.explorer.marginal_fields(
            part, self.n_chains, self.n_leapfrog, self.start == "fitted"
        )
        return AnnealedResult(**fields | part.fields("ess"), n_steps=self.n_steps, start=self.start)

    def _base(self, x: Array, fits: Fits | None) -> tuple[Array, hmc.LogDensity, Array]:
        """The chains' first draws, the density that they come from, and its width.

        The chains cover a mixture's components evenly. The pilot is drawn apart from them.
        """
        explorer, model, random = self.explorer, self.explorer.model, self.explorer.random

        def picks(weights: Floats) -> Array:
            return np.hstack([stratified(weights, count, random) for count in (1, self.n_chains)])

        if self.start == "encoder":
            drawn, density, sigma = explorer.encoder_draws(x, self.n_chains + 1)
            return drawn.z, density, sigma
        if self.start == "fitted" and fits:
            normals = Normals(fits)
            return normals.draw(picks(normals.weights), random), normals, np.ones((), model.dtype)
        mean, logvar, _ = model.prior.tables(model.latent_dim, model.dtype)
        picked = picks(np.tile(model.prior.weights, (len(x), 1)))
        eps = random.standard_normal((*picked.shape, model.latent_dim), model.dtype)
        z = mean[picked] + np.exp(logvar / 2)[picked] * eps
        return z, hmc.states(model.prior_density), explorer.prior_width()

    def _beta(self, index: int) -> float:
        """From the prior, the density narrows fastest at small beta, so steps crowd there."""
        return math.pow(index / self.n_steps, 4 if self.start == "prior" else 1)


def annealed_log_likelihood(
    model: Graph,
    x: Any,
    n_steps: int = 500,
    n_chains: int = 16,
    n_leapfrog: int = 5,
    seed: int = 0,
    *,
    start: Start = "fitted",
    covariates: Any = None,
    nan_policy: NanPolicy | None = None,
    n_threads: int | None = None,
    backend: BackendName = "auto",
    progress: bool = False,
) -> AnnealedResult:
    """log p(x) by annealed importance sampling, at any latent size and with or without an encoder.

    A row costs n_steps x (n_chains + 1) x n_leapfrog gradients of the decoder. The estimate is
    biased low: raise `n_steps` until it stops rising.

    Args:
        model: The model to score under.
        x: Rows in raw units, in any form that `VAE.elbo` takes.
        n_steps: Temperatures, each with one HMC transition.
        n_chains: Independent weights for each row.
        n_leapfrog: Leapfrog steps in a transition.
        seed: Fixes the result for these rows in this order.
        start: Anneal from normals "fitted" to each posterior from many starts, in whose shape the
            chains then move. The "prior" rests on no fit, and serves where one is too large, but
            needs far more steps. The "encoder"'s q(z | x) misses the modes that q misses.
        nan_policy: As in `VAE.elbo`, like the remaining arguments.
    """
    explorer = Explorer(model, seed, backend, n_threads)
    annealing = Annealing(explorer, n_steps, n_chains, n_leapfrog, start)

    def estimate(block: Array) -> Scores:
        return annealing.scores(block, annealing.fits(block))

    part = explorer.run(
        x, covariates, estimate, annealing.block_rows, nan_policy, progress, AVERAGED
    )
    return annealing.result(part)


def _blend(base: hmc.State, target: hmc.State, beta: float) -> hmc.State:
    log_p = (1 - beta) * base.log_p + beta * target.log_p
    return hmc.State(base.z, log_p, (1 - beta) * base.gradient + beta * target.gradient, target)


def _log_sums_of_others(log_weights: Floats) -> Floats:
    """The log sum without each chain. Subtracting from the total would cancel under one giant."""
    padded = np.pad(log_weights, ((0, 0), (1, 1)), constant_values=-np.inf)
    before = np.logaddexp.accumulate(padded, axis=1)[:, :-2]
    after = np.logaddexp.accumulate(padded[:, ::-1], axis=1)[:, -3::-1]
    return np.asarray(np.logaddexp(before, after))
