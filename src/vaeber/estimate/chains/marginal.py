"""The marginal-likelihood estimator of Appendix D of Kingma and Welling (2014).

For any density q, 1 / p(x) is the posterior mean of q(z) / p(x, z). The paper fits q to some HMC
draws and takes the mean over fresh ones. Two choices make that safe on trained networks:

- q is zero outside an ellipsoid around the draws, so the ratio is bounded.
- A chain seldom leaves its mode, and then measures only that mode's mass. So chain c, with its own
  q_c, counts for its mean of the share w_c(z), where the shares of all chains sum to 1 at each z.
  Chains in one mode are thereby averaged, and separate modes are added.
"""

import math
from typing import Any

import numpy as np

from vaeber.backends.protocol import Scores
from vaeber.data import Array, BackendName, Floats, NanPolicy, checks
from vaeber.data.bad_rows import Flag
from vaeber.estimate.chains.explorer import Explorer, MarginalResult
from vaeber.estimate.chains.fitted import Coordinates
from vaeber.estimate.chains.sampler import FIRST_STEP, MAX_DRAWS, MIN_WARMUP, Sampler, Trace
from vaeber.estimate.chains.search import likely_draws
from vaeber.estimate.error_bars import jackknife_variance
from vaeber.model.functions import log_sum_exp
from vaeber.model.graph import Graph

MAX_LATENTS = 5
_MAX_CHAINS = 32
_MOST_VARIANCE = 4  # of a row whose chains agree, in nats squared
_AVERAGED = ("log_likelihood", "acceptance")


def marginal_log_likelihood(
    model: Graph,
    x: Any,
    n_samples: int = 50,
    n_chains: int = 4,
    n_leapfrog: int = 4,
    seed: int = 0,
    *,
    n_warmup: int = 45,
    covariates: Any = None,
    nan_policy: NanPolicy | None = None,
    n_threads: int | None = None,
    backend: BackendName = "auto",
    progress: bool = False,
) -> MarginalResult:
    """log p(x) by the estimator of the paper's Appendix D, for at most 5 latents.

    It never uses the encoder, so models with and without one are measured alike. Each chain makes
    `n_warmup` transitions, then `n_samples` to fit q to, then `n_samples` for the estimate. A mode
    that no chain finds is left out. Other arguments are as in `annealed_log_likelihood`.
    """
    explorer = Explorer(model, seed, backend, n_threads)
    if model.latent_dim > MAX_LATENTS:
        raise ValueError(
            f"this estimator holds for at most {MAX_LATENTS} latents, and the model has "
            f"{model.latent_dim}; use vaeber.annealed_log_likelihood"
        )
    count = checks.count(n_samples, "n_samples", 20, MAX_DRAWS)
    chains = checks.count(n_chains, "n_chains", 2, _MAX_CHAINS)
    leapfrog = checks.count(n_leapfrog, "n_leapfrog")
    warmup = checks.count(n_warmup, "n_warmup", MIN_WARMUP)

    def estimate(block: Array) -> Scores:
        fits = explorer.fits_from(block, likely_draws(explorer, block, chains))
        eps = explorer.random.standard_normal(fits.centres.shape, fits.centres.dtype)
        start = Coordinates(Coordinates(fits.centres, fits.factors).z(eps), fits.factors)
        sampler = Sampler(explorer.posterior(block), start, FIRST_STEP, leapfrog, explorer.random)
        sampler.warm_up(warmup)
        fitted = sampler.draw(count)
        columns, flags, _ = _estimate(fitted, sampler.draw(count), sampler.moves)
        check = explorer.check(block, fits)
        return Scores(columns | check.columns, flags, check.sums)

    def unsettled(row: int) -> Exception:
        return RuntimeError(
            f"every chain of row {row} was still drifting after the warm-up; "
            "raise n_warmup, n_leapfrog or n_chains"
        )

    size = explorer.block_rows(chains, count * (chains + model.latent_dim))
    part = explorer.run(x, covariates, estimate, size, nan_policy, progress, _AVERAGED, unsettled)
    return MarginalResult(**explorer.marginal_fields(part, chains, leapfrog, True))


def _estimate(fitted: Trace, fresh: Trace, moves: Array) -> Scores:
    """Indices are row, the chain that drew z, draw, and the chain whose fit is taken at z."""
    _, chains, count, m = fresh.z.shape
    squares, log_volume = _distances(fitted.z, fresh.z, moves)
    own = np.einsum("ncsc->ncs", squares)

    # q is proportional to (1 - r^2 / limit)^2, and this limit gives it the draws' covariance.
    limit = m + 6
    log_norm = math.lgamma(m / 2 + 3) - math.log(2) - m / 2 * math.log(math.pi * limit)
    log_q = 2 * np.log(np.maximum(1 - own / limit, 0)) + log_norm - log_volume[..., None]
    log_mass = math.log(count) - log_sum_exp(log_q - fresh.log_p)
    # A chain that left its ellipsoid for good, or overflowed, measured nothing and has no share.
    measured = np.isfinite(log_mass)
    log_mass[~measured] = -np.inf
    log_normal = -squares / 2 - log_volume[:, None, None]

    def combine(members: Array) -> Floats:
        log_all = log_sum_exp(np.where(members[:, None, None], log_normal, -np.inf))
        shares = np.exp(np.einsum("ncsc->ncs", log_normal) - log_all).mean(axis=2)
        return log_sum_exp(np.where(members, log_mass + np.log(shares), -np.inf))

    without_each = [combine(measured & (np.arange(chains) != left)) for left in range(chains)]
    variance = jackknife_variance(np.stack(without_each, axis=1))
    value, variance = combine(measured), np.where(measured.sum(axis=1) > 1, variance, np.inf)
    unsettled = ~measured.any(axis=1) & np.isfinite(fresh.log_p).any(axis=(1, 2))
    flags = np.where(unsettled, Flag.FAILED, (value == -np.inf) * Flag.OVERFLOW)
    columns = {"log_likelihood": value, "variance": variance, "acceptance": fresh.acceptance}
    return Scores(columns | {"stuck": 1.0 * ~(variance < _MOST_VARIANCE)}, flags, {})


def _distances(fitted: Array, fresh: Array, moves: Array) -> tuple[Floats, Floats]:
    """Squared Mahalanobis distances of fresh draws from every fit, and each fit's log volume."""
    count = fitted.shape[2]
    centre = fitted.mean(axis=2, dtype=np.float64)
    offsets = fitted - centre[:, :, None]
    covariance = offsets.swapaxes(2, 3) @ offsets / (count - 1)
    # The ridge keeps the fit of a chain that hardly moved from being singular.
    covariance += 1e-3 * moves.mT @ moves
    diagonal = np.einsum("ncii->nci", covariance)
    diagonal += 1e-13 * diagonal + np.finfo(np.float64).tiny
    factor = np.linalg.cholesky(covariance)
    whiten = np.linalg.inv(factor).swapaxes(2, 3)
    squares = [
        np.square((fresh - centre[:, fit, None, None]) @ whiten[:, fit, None]).sum(axis=-1)
        for fit in range(centre.shape[1])
    ]
    return np.stack(squares, axis=-1), np.log(np.einsum("ncii->nci", factor)).sum(axis=-1)
