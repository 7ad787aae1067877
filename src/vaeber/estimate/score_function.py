"""The score-function gradient f(z) grad log q(z), and its variance beside the reparameterised one.

Here f = log p(x, z) - log q(z | x). The gradient of f itself in the encoder has mean zero and is
left out. The decoder's gradient needs no trick, and is the same under both estimators.
"""

import math
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np

from vaeber.backends.protocol import Objective
from vaeber.data import checks
from vaeber.data.arrays import require_finite
from vaeber.data.result import Result
from vaeber.data.types import Array, BackendName, Floats
from vaeber.estimate.chains import hmc
from vaeber.estimate.chains.job import Job
from vaeber.estimate.gradient import MAX_GRADIENT_DRAWS, GradientResult
from vaeber.estimate.rule import plan_draws
from vaeber.estimate.scoring import model_tables, require_probabilities
from vaeber.estimate.summary import student_t
from vaeber.vae import VAE

_MAX_PAIRS = 2**20


class VarianceResult(Result):
    """The variance of the mean gradient over rows, summed over the encoder's parameters."""

    ratio: float
    """`score_function` over `reparameterised`."""
    mc_error: float
    """Half the width of a 95% interval for the ratio."""
    score_function: float
    reparameterised: float
    score_function_per_parameter: dict[str, Floats]
    reparameterised_per_parameter: dict[str, Floats]
    estimator: str
    n: int

    def __repr__(self) -> str:
        return (
            f"VarianceResult(ratio={self.ratio:.4g}, mc_error={self.mc_error:.3g}, "
            f"score_function={self.score_function:.4g}, "
            f"reparameterised={self.reparameterised:.4g}, n={self.n})"
        )


class _ScoreFunction:
    def __init__(self, job: Job, n_samples: Any, baseline: bool) -> None:
        job.require_encoder("the score-function gradient")
        self.job, self.baseline = job, baseline
        self.count = checks.count(n_samples, "n_samples", 1, MAX_GRADIENT_DRAWS)
        if baseline and self.count < 2:
            raise ValueError("baseline is the mean of a row's other draws: pass n_samples >= 2")

    def blocks(self, x: Any) -> Iterator[tuple[int, Array]]:
        """Checked blocks, each with the number of its first row."""
        model = self.job.model
        for first_row, table in model_tables(model, x):
            for start, block in table.blocks(self.job.block_rows(self.count)):
                require_finite(block, "x", first_row + start)
                if model.is_bernoulli:
                    require_probabilities(model, block, first_row + start)
                yield first_row + start, block

    @np.errstate(all="ignore")
    def __call__(self, x: Array, first_row: int) -> tuple[float, Floats]:
        """The sums over rows of the bound and of its flat gradient."""
        job, model, count = self.job, self.job.model, self.count
        drawn = job.encoder_draws(x, count)[0]
        rows, z = x.repeat(count, axis=0), drawn.z.reshape(-1, model.latent_dim)
        recon, decoder = job.learner.gradient(rows, Objective("decoder"), z, None, job.threads)
        prior = hmc.prior_density(model.prior, model.latent_dim, model.dtype)(drawn.z)
        f = recon.reshape(-1, count) + prior.log_p - drawn.log_p
        for row in first_row + np.flatnonzero(~np.isfinite(f).all(axis=1))[:1]:
            raise OverflowError(f"the bound overflowed at row {row}, so it has no gradient")
        signal = (f - f.mean(axis=1, keepdims=True)) * count / (count - 1) if self.baseline else f
        _, encoder = job.learner.gradient(
            rows, Objective("encoder"), z, signal.ravel(), job.threads
        )
        return float(f.sum()) / count, np.add(encoder, decoder, dtype=np.float64) / count


def score_function_gradient(
    model: VAE,
    x: Any,
    n_samples: int = 1,
    seed: int = 0,
    *,
    baseline: bool = False,
    n_threads: int | None = None,
    backend: BackendName = "auto",
) -> GradientResult:
    """An unbiased gradient of the mean ELBO without reparameterisation, as in `VAE.gradient`.

    With `baseline`, each draw's f has the mean of the row's other draws taken off, which lowers
    the variance and adds no bias.
    """
    estimate = _ScoreFunction(Job(model, seed, backend, n_threads), n_samples, baseline)
    value, gradient, n = 0.0, np.zeros(model.n_parameters), 0
    for first_row, block in estimate.blocks(x):
        total, part = estimate(block, first_row)
        value, gradient, n = value + total, gradient + part, n + len(block)
    named = model.unflatten((gradient / n).astype(model.dtype))
    return GradientResult(value=value / n, gradient=named, estimator="score-function", n=n)


def gradient_variance(
    model: VAE,
    x: Any,
    n_samples: int = 1,
    seed: int = 0,
    *,
    n_pairs: int = 100,
    baseline: bool = False,
    estimator: Literal["A", "B"] | None = None,
    n_threads: int | None = None,
    backend: BackendName = "auto",
) -> VarianceResult:
    """The variance of both estimators of the encoder's gradient on the minibatch x.

    Each takes `n_samples` pseudo-random draws a row. The variance is half the squared difference of
    two independent gradients, averaged over `n_pairs`. `baseline` goes to the score-function
    estimator and `estimator` to the reparameterised one.
    """
    job = Job(model, seed, backend, n_threads)
    score = _ScoreFunction(job, n_samples, baseline)
    pairs = checks.count(n_pairs, "n_pairs", 2, _MAX_PAIRS)
    if estimator is not None:
        checks.choice(estimator, "estimator", ("A", "B"))
    draws = plan_draws(model, estimator, score.count, noise="random")

    def both(block: Array, first_row: int) -> Floats:
        objective = Objective("bound", draws._replace(seed=int(job.random.integers(2**63))))
        _, reparameterised = job.learner.gradient(block, objective, None, None, job.threads)
        return np.stack([score(block, first_row)[1], reparameterised])

    # Blocks have independent noise, so their variances add.
    split, n = model.n_encoder_parameters, 0
    by_parameter, by_pair = np.zeros((2, model.n_parameters)), np.zeros((2, pairs))
    for first_row, block in score.blocks(x):
        for pair in range(pairs):
            squares = np.square(both(block, first_row) - both(block, first_row))[:, :split] / 2
            by_parameter[:, :split] += squares / pairs
            by_pair[:, pair] += squares.sum(axis=1)
        n += len(block)
    totals = by_pair.mean(axis=1)
    with np.errstate(all="ignore"):  # a decoder that ignores z leaves estimator B no variance
        ratio = float(totals[0] / totals[1])
        relative = math.sqrt((by_pair.var(axis=1, ddof=1) / totals**2).sum() / pairs)
    named = [
        {name: part for name, part in model.unflatten(flat).items() if name.startswith("encoder")}
        for flat in by_parameter / n**2
    ]
    return VarianceResult(
        ratio=ratio,
        mc_error=student_t(pairs - 1) * relative * ratio,
        score_function=float(totals[0]) / n**2,
        reparameterised=float(totals[1]) / n**2,
        score_function_per_parameter=named[0],
        reparameterised_per_parameter=named[1],
        estimator=draws.estimator,
        n=n,
    )
