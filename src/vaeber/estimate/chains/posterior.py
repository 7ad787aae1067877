"""Samples from the true posterior p(z | x)."""

from typing import Any

import numpy as np

from vaeber.backends.protocol import Scores
from vaeber.data import Array, BackendName, Floats, NanPolicy, Random, checks
from vaeber.data.bad_rows import Flag
from vaeber.data.result import Result
from vaeber.estimate.chains.annealing import MAX_CHAINS, Annealing, Particles, Start
from vaeber.estimate.chains.explorer import Explorer
from vaeber.estimate.chains.fitted import Coordinates
from vaeber.estimate.chains.sampler import FIRST_STEP, MAX_DRAWS, MIN_WARMUP, Sampler
from vaeber.estimate.summary import student_t
from vaeber.model.functions import log_sum_exp
from vaeber.model.graph import Graph

_PARTICLES_PER_CHAIN = 4
_MIXED_R_HAT = 1.1
_STRAY = 5  # standard deviations from the draws, past which a particle is in another mode


class PosteriorResult(Result):
    """HMC draws of z for each row, and the diagnostics to judge them by."""

    acceptance: float
    z: Array
    """Rows x chains x draws x latents."""
    mean: Floats
    std: Floats
    mc_error: Floats
    """Half the width of a 95% interval for each `mean`, over the modes that annealing found."""
    r_hat: Floats
    """Each row's largest split R-hat. Well above 1.1, its chains are slow or in different modes."""
    n_unmixed: int
    """The rows whose `r_hat` is above 1.1."""
    acceptance_per_point: Floats
    step_size: Floats
    """Rows x chains x latents: how far a tuned step reaches in each."""
    n: int
    n_missing: int
    n_leapfrog: int
    seed: int

    def __repr__(self) -> str:
        return (
            f"PosteriorResult(z of shape {self.z.shape}, acceptance={self.acceptance:.2f}, "
            f"largest r_hat={np.fmax.reduce(self.r_hat):.3g}, n_unmixed={self.n_unmixed})"
        )


def sample_posterior(
    model: Graph,
    x: Any,
    n_samples: int = 200,
    n_chains: int = 16,
    n_leapfrog: int = 5,
    seed: int = 0,
    *,
    n_warmup: int = 150,
    start: Start = "fitted",
    covariates: Any = None,
    nan_policy: NanPolicy | None = None,
    n_threads: int | None = None,
    backend: BackendName = "auto",
    progress: bool = False,
) -> PosteriorResult:
    """`n_samples` draws from p(z | x) on each of `n_chains` chains for each row, by HMC.

    Chains start from annealed particles picked by weight, so that they fall into separate modes
    about as often as the posterior does. The annealing takes `n_warmup` steps, and tuning the step
    toward 80% acceptance as many again. Other arguments are as in `annealed_log_likelihood`.

    A mode that no chain holds is invisible in `z`, `mean`, `std` and `r_hat`. It widens `mc_error`
    only if one of the particles, four for each chain, reached it.
    """
    explorer = Explorer(model, seed, backend, n_threads)
    count = checks.count(n_samples, "n_samples", 4, MAX_DRAWS)
    chains = checks.count(n_chains, "n_chains", 2, MAX_CHAINS // _PARTICLES_PER_CHAIN)
    warmup = checks.count(n_warmup, "n_warmup", MIN_WARMUP)
    annealing = Annealing(explorer, warmup, _PARTICLES_PER_CHAIN * chains, n_leapfrog, start)
    leapfrog, random = annealing.n_leapfrog, explorer.random

    def sample(block: Array) -> Scores:
        particles = annealing.particles(block, annealing.fits(block))
        z = _resample(particles.z, particles.log_weights, chains, random)
        factor = explorer.fits_from(block, z).factors if explorer.can_fit else None
        step = particles.step_size if factor is None else FIRST_STEP
        sampler = Sampler(explorer.posterior(block), Coordinates(z, factor), step, leapfrog, random)
        sampler.warm_up(warmup)
        trace = sampler.draw(count)
        columns = _diagnostics(trace.z, particles)
        step = sampler.step_size if factor is None else np.linalg.norm(sampler.moves, axis=2)
        columns |= {"z": trace.z, "step_size": step, "acceptance": trace.acceptance}
        return Scores(columns, ~np.isfinite(trace.log_p.min(axis=(1, 2))) * Flag.FAILED, {})

    def overflow(row: int) -> Exception:
        return OverflowError(f"log p(x, z) overflowed at row {row}; check the scale of x")

    factors = 4 * model.latent_dim**2 * explorer.can_fit
    size, seed = min(annealing.block_rows, explorer.block_rows(chains, factors)), explorer.seed
    part = explorer.run(x, covariates, sample, size, nan_policy, progress, ["acceptance"], overflow)
    arrays = {key: values for key, values in part.columns.items() if key != "acceptance"}
    fields = part.fields("acceptance") | arrays
    unmixed = int(np.count_nonzero(arrays["r_hat"] > _MIXED_R_HAT))
    return PosteriorResult(**fields, n_unmixed=unmixed, n_leapfrog=leapfrog, seed=seed)


def _resample(z: Array, log_weights: Floats, count: int, random: Random) -> Array:
    """`count` particles of each row, each picked by weight (the Gumbel-max trick)."""
    picks = [(log_weights + random.gumbel(size=z.shape[:2])).argmax(axis=1) for _ in range(count)]
    return np.take_along_axis(z, np.stack(picks, axis=1)[..., None], axis=1)


def _diagnostics(z: Array, particles: Particles) -> dict[str, Array]:
    rows, chains, count, m = z.shape
    half = count // 2
    halves = z[:, :, : 2 * half].reshape(rows, 2 * chains, half, m)
    within = halves.var(axis=2, ddof=1, dtype=np.float64).mean(axis=1)
    between = halves.mean(axis=2, dtype=np.float64).var(axis=1, ddof=1)
    chain_means = z.mean(axis=2, dtype=np.float64)
    std = z.std(axis=(1, 2), ddof=1, dtype=np.float64)
    return {
        "mean": chain_means.mean(axis=1),
        "std": std,
        "mc_error": _mean_error(chain_means, std, particles),
        "r_hat": np.sqrt((half - 1) / half + between / within).max(axis=1),
    }


def _mean_error(chain_means: Floats, std: Floats, particles: Particles) -> Floats:
    """The chains' spread, plus the pull of particles in modes that no chain holds."""
    chains, log_weights = chain_means.shape[1], particles.log_weights
    weights = np.exp(log_weights - log_sum_exp(log_weights)[:, None])[..., None]
    # Chains that keep to their modes inherit the noise of 1 / sum w^2 effective particles.
    variance = chain_means.var(axis=1, ddof=1) * (1 / chains + np.square(weights).sum(axis=1))
    offsets = particles.z - chain_means.mean(axis=1, keepdims=True)
    stray = (np.abs(offsets) > _STRAY * std[:, None]).any(axis=2, keepdims=True)
    pulls = np.where(stray & (weights > 0), weights * offsets, 0)
    variance += np.square(pulls).sum(axis=1)
    return np.asarray(np.abs(pulls.sum(axis=1)) + student_t(chains - 1) * np.sqrt(variance))
