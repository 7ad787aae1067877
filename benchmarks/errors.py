"""How far the estimates are off on trained models: error bars, rules, and the inference gap.

    python -m benchmarks.errors DATA MODELS [coverage] [rules] [gap] [modes]

The folders are those of `python -m benchmarks`.
"""

import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy import special, stats
from sklearn.datasets import load_digits

import vaeber
from benchmarks.sections import Lines, print_sections
from benchmarks.suite.inputs import EXAMPLES, FREY, MNIST, Array, Inputs

_NAMES = {MNIST: "MNIST", EXAMPLES: "pytorch/examples", FREY: "Frey Face"}
_SEEDS = {1: 300, 16: 200, 1000: 60}
_BUDGETS = (64, 512, 4096, 32_768)


def _trained(data: Path, models: Path, name: str) -> tuple[vaeber.VAE, Array]:
    inputs = Inputs("", str(data), str(models), quick=False)
    return inputs.model(name), inputs.rows(name)


def _digits(m: int) -> tuple[vaeber.VAE, Array]:
    x = load_digits().data
    return vaeber.fit(x, m, 128, epochs=100, scale="head").model, x


def _held(estimate: Callable[..., Any], seeds: int) -> str:
    results = [estimate(seed=seed) for seed in range(seeds)]
    values, bars = np.array([(float(result), result.mc_error) for result in results]).T
    return f"{np.mean(abs(values - values.mean()) <= bars):.0%}, {bars.mean() / values.std():.1f}"


def coverage(data: Path, models: Path) -> Lines:
    """The share of seeds whose bar holds the mean over all, and the mean bar over the RMS error."""
    random = np.random.default_rng(0)
    (wide, images), (small, digits) = _trained(data, models, MNIST), _digits(20)
    cases = {
        "MNIST": (wide, images, random.integers(2, size=784)),
        "digits": (small, digits, digits[0] + 20 * digits.std(axis=0) * random.normal(size=64)),
    }
    columns = [(method, name) for method in ("elbo", "log_likelihood") for name in cases]
    yield ["Rows", *(f"`{method}`, {name}" for method, name in columns)]
    for n, seeds in _SEEDS.items():
        for kind in ("", ", a third equal", ", one wild")[: 1 if n == 1 else None]:
            line = [f"{n:,}{kind}"]
            for method, name in columns:
                model, rows, wild = cases[name]
                x = rows[:n].copy()
                if "equal" in kind:
                    x[: n // 3] = x[0]
                if "wild" in kind:
                    x[0] = wild
                slow = (n, method, name) == (1000, "log_likelihood", "MNIST")
                line.append("not run" if slow else _held(partial(getattr(model, method), x), seeds))
            yield line


def rules(data: Path, models: Path) -> Lines:
    """The RMS error of Sobol' points over that of cubature, at equal budgets."""

    def error(model: vaeber.VAE, x: Array, budget: int, noise: str) -> float:
        run = partial(model.elbo, x, budget, noise=noise, replicates=1, precision="full")
        return float(np.var([run(seed=s).elbo_per_point for s in range(4)], axis=0).mean() ** 0.5)

    yield ["Model", "Latents", *(f"{budget:,} passes" for budget in _BUDGETS)]
    trained = [(label, *_trained(data, models, name)) for name, label in _NAMES.items()]
    for label, model, x in *trained, *(("Digits", *_digits(m)) for m in (1, 2, 5)):
        line = [label, str(model.latent_dim)]
        for budget in _BUDGETS:
            rows = x[: max(16, 2**16 // budget)]
            sobol, cubature = (error(model, rows, budget, rule) for rule in ("sobol", "cubature"))
            line.append(f"{sobol / cubature:.3g}")
        yield line


def gap(data: Path, models: Path) -> Lines:
    """Nats a row over 64 test rows, at the defaults."""
    yield [
        *("Model", "ELBO", "`log_likelihood`", "Annealed", "Gap"),
        *("The encoder's share", "The diagonal's"),
    ]
    for name in MNIST, FREY:
        model, x = _trained(data, models, name)
        found = vaeber.inference_gap(model, x[:64])
        values = model.elbo(x[:64]), model.log_likelihood(x[:64]), found.annealed
        yield [
            f"{_NAMES[name]}, {model.latent_dim} latents",
            *(f"{float(value):.2f}" for value in values),
            f"{found.gap:.2f} ± {found.mc_error:.1g}",
            *(f"{share:.2f}" for share in (found.encoder_gap, found.diagonal_gap)),
        ]


def modes(*_: Path) -> Lines:
    """How often the bar of a posterior mean holds that of quadrature, for x = |z| + noise."""
    yield ["The lesser mode's mass", "Covered"]
    decoder = [vaeber.Dense([[1.0, -1.0]], None, "relu"), vaeber.Dense([[1.0], [1.0]])]
    x, scale, z = 1.5, 0.05, np.linspace(-6, 6, 4001)
    for centre in 0, 0.35, 0.75, 1.15:
        model = vaeber.VAE(None, decoder, vaeber.Gaussian(scale), vaeber.Prior(centre))
        mass = special.softmax(stats.norm.logpdf(z, centre) + stats.norm.logpdf(x, abs(z), scale))
        found = vaeber.sample_posterior(model, np.full((400, 1), x))
        covered = abs(found.mean - mass @ z) <= found.mc_error
        yield [f"{mass[z < 0].sum():.0%}", f"{covered.mean():.0%}"]


if __name__ == "__main__":
    warnings.simplefilter("ignore", RuntimeWarning)
    print_sections(__doc__, ["data", "models"], coverage, rules, gap, modes)
