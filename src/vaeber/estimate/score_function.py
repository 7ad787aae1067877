"""The score-function gradient f(z) grad log q(z), and its variance beside the reparameterised one.

Here f = log p(x, z) - log q(z | x). The gradient of f itself in the encoder has mean zero and is
left out. The decoder's gradient needs no trick, and is the same under both estimators.
"""

import math
from typing import Any, Literal

import numpy as np

from vaeber.backends.protocol import Objective
from vaeber.data import Array, BackendName, Floats, checks
from vaeber.data.result import Result
from vaeber.estimate.chains.explorer import Explorer
from vaeber.estimate.gradient import GradientResult, gradient_result, sum_over_rows
from vaeber.estimate.request import choose_rule
from vaeber.estimate.summary import student_t
from vaeber.model.graph import Graph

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
    _shown = (
        "ratio={ratio:.4g}, mc_error={mc_error:.3g}, score_function={score_function:.4g}, "
        "reparameterised={reparameterised:.4g}, n={n}"
    )


class _ScoreFunction:
    def __init__(self, explorer: Explorer, n_samples: Any, baseline: bool) -> None:
        explorer.model.require_encoder("the score-function gradient needs an encoder")
        self.explorer, self.baseline = explorer, baseline
        self.count = checks.count(n_samples, "n_samples", 1, checks.MAX_GRADIENT_DRAWS)
        if baseline and self.count < 2:
            raise ValueError("baseline is the mean of a row's other draws: pass n_samples >= 2")
        self.block_rows = explorer.block_rows(self.count)

    @np.errstate(all="ignore")
    def __call__(self, x: Array) -> tuple[Floats, dict[str, Floats]]:
        """Each row's bound, and the sum over rows of its flat gradient."""
        explorer, model, count = self.explorer, self.explorer.model, self.count
        learner, drawn = explorer.learner, explorer.encoder_draws(x, count)[0]
        rows, z = x.repeat(count, axis=0), drawn.z.reshape(-1, model.latent_dim)
        recon, decoder = learner.gradient(rows, Objective("decoder", z=z), explorer.threads)
        f = recon.reshape(-1, count) + model.prior_density(drawn.z)[0] - drawn.log_p
        signal = (f - f.mean(axis=1, keepdims=True)) * count / (count - 1) if self.baseline else f
        weighted = Objective("encoder", z=z, weights=signal.ravel())
        _, encoder = learner.gradient(rows, weighted, explorer.threads)
        return f.mean(axis=1), {"gradient": np.add(encoder, decoder, dtype=np.float64) / count}


def score_function_gradient(
    model: Graph,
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
    estimate = _ScoreFunction(
        Explorer(model, seed, backend, n_threads, "parameters"), n_samples, baseline
    )
    summary = sum_over_rows(estimate.explorer.model, x, estimate.block_rows, estimate)
    return gradient_result(model, summary, "score-function")


def gradient_variance(
    model: Graph,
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
    explorer = Explorer(model, seed, backend, n_threads, "parameters")
    score = _ScoreFunction(explorer, n_samples, baseline)
    pairs = checks.count(n_pairs, "n_pairs", 2, _MAX_PAIRS)
    if estimator is not None:
        checks.choice(estimator, "estimator", ("A", "B"))
    rule = choose_rule(model, estimator, score.count, noise="random")
    split = model.n_encoder_parameters

    def both(block: Array) -> tuple[Floats, Floats]:
        objective = Objective("bound", rule._replace(seed=int(explorer.random.integers(2**63))))
        _, reparameterised = explorer.learner.gradient(block, objective, explorer.threads)
        values, sums = score(block)
        return values, np.stack([sums["gradient"], reparameterised])

    @np.errstate(all="ignore")
    def variances(block: Array) -> tuple[Floats, dict[str, Floats]]:
        """Blocks have independent noise, so their variances add."""
        bounds, by_parameter = np.zeros(len(block)), np.zeros((2, model.n_parameters))
        by_pair = np.zeros((2, pairs))
        for pair in range(pairs):
            (first, left), (second, right) = both(block), both(block)
            squares = np.square(left - right)[:, :split] / 2
            by_parameter[:, :split] += squares / pairs
            by_pair[:, pair], bounds = squares.sum(axis=1), bounds + first + second
        return bounds, {"by parameter": by_parameter, "by pair": by_pair}

    summary = sum_over_rows(explorer.model, x, score.block_rows, variances)
    n, by_parameter, by_pair = summary.n, summary.sums["by parameter"], summary.sums["by pair"]
    totals = by_pair.mean(axis=1)
    with np.errstate(all="ignore"):  # a decoder that ignores z leaves estimator B no variance
        ratio = float(totals[0] / totals[1])
        relative = math.sqrt((by_pair.var(axis=1, ddof=1) / totals**2).sum() / pairs)
    encoder = {node.name for node in model.encoder_nodes}
    named = [
        {k: part for k, part in model.unflatten(flat).items() if k.rpartition(".")[0] in encoder}
        for flat in by_parameter / n**2
    ]
    return VarianceResult(
        ratio=ratio,
        mc_error=student_t(pairs - 1) * relative * ratio,
        score_function=float(totals[0]) / n**2,
        reparameterised=float(totals[1]) / n**2,
        score_function_per_parameter=named[0],
        reparameterised_per_parameter=named[1],
        estimator=rule.estimator,
        n=n,
    )
