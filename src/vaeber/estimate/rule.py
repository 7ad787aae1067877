"""Turns the options that say how z is drawn into a rule."""

from typing import Any

from vaeber.backends import sobol
from vaeber.backends.protocol import MAX_REPLICATES, Estimator, Rule
from vaeber.data import checks
from vaeber.data.types import Noise
from vaeber.model.graph import Graph


def choose_rule(
    model: Graph,
    estimator: Estimator | None,
    n_samples: Any,
    seed: Any = 0,
    noise: Noise = "sobol",
    replicates: Any = None,
) -> Rule:
    """The default estimator is B where the prior has a closed-form KL, and else A."""
    mixture = model.prior.components > 1
    if estimator is None:
        estimator = "A" if mixture else "B"
    if checks.choice(estimator, "estimator", ("A", "B", "importance")) == "B" and mixture:
        raise ValueError(
            "estimator 'B' needs the KL in closed form, and a mixture prior has none; "
            "use estimator='A'"
        )
    checks.choice(noise, "noise", ("sobol", "random"))
    if noise == "sobol" and model.latent_dim > sobol.MAX_DIMENSIONS:
        raise ValueError(f"past {sobol.MAX_DIMENSIONS:,} latents, pass noise='random'")
    count = checks.count(n_samples, "n_samples", 1, checks.MAX_DRAWS)
    if replicates is None:
        replicates = min(count, _default_replicates(estimator, count, noise))
    replicates = checks.count(replicates, "replicates", 1, min(count, MAX_REPLICATES))
    return Rule(estimator, count, checks.seed(seed), noise, replicates)


def _default_replicates(estimator: Estimator, n_samples: int, noise: Noise) -> int:
    """More replicates steady the error bar, but shorten each Sobol' run and so cost accuracy."""
    if estimator == "importance":
        return 4
    if noise == "random" or n_samples >= 2048:
        return 8
    return 4 if n_samples >= 256 else 2
