"""Show the backend, instruction set and threads, and run a self-check.

The exit status is 1 if the self-check fails.
"""

import math
import platform
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import vaeber
from vaeber import VAE, Bernoulli, Dense, Encoder, ScaleHead
from vaeber.cli.display import aligned


def run(arguments: Namespace) -> dict[str, Any]:
    outcomes = {check.__name__[1:].replace("_", " "): _outcome(check) for check in _CHECKS}
    failed = [name for name, outcome in outcomes.items() if outcome != "ok"]
    return {
        "version": vaeber.__version__,
        "python": platform.python_version(),
        "numpy": np.__version__,
        **vaeber.info(),
        "self_check": outcomes,
    } | ({"error": f"the self-check failed: {', '.join(failed)}"} if failed else {})


def describe(result: dict[str, Any]) -> Iterator[str]:
    yield f"vaeber {result['version']} on Python {result['python']} and NumPy {result['numpy']}"
    available = ", ".join(result["instruction_sets"])
    sets = f"{result['instruction_set']} (available: {available})" if available else "none"
    threads = f"{result['threads']} ({'with' if result['openmp'] else 'without'} OpenMP)"
    table = [["backend", result["backend"]], ["instruction set", sets], ["threads", threads]]
    table.insert(2, ["integer tile", "yes" if result["integer_tile"] else "no"])
    table += [[f"check: {name}", outcome] for name, outcome in result["self_check"].items()]
    yield from aligned(table)


def _outcome(check: Callable[[], tuple[float, float]]) -> str:
    try:
        got, expected = check()
    except vaeber.BackendMismatchError as error:
        return f"FAILED: {error}"
    return "ok" if math.isclose(got, expected, rel_tol=1e-6) else f"FAILED: {got}, not {expected}"


def _normal_quantile() -> tuple[float, float]:
    return float(vaeber.ndtri(0.975)), 1.959963984540054


def _linear_bound() -> tuple[float, float]:
    """With q the prior and W = I, the bound of x = (1, -1) is -log(2 pi) - 2."""
    encoder = {"mu": [[0, 0]], "logvar": [[0, 0]]}
    decoder = {"W": np.eye(2), "b": [0, 0]}
    result = vaeber.Vaeber([[1, -1]], encoder, decoder, check=True)
    return result.elbo_analytic, -math.log(2 * math.pi) - 2


def _neural_bound() -> tuple[float, float]:
    """Two copies of a hidden layer cancel in the logits, which leaves log(1/2) a pixel, less KL."""
    random = np.random.default_rng(0)
    into, out = (random.normal(size=shape).astype(np.float32) / 4 for shape in [(2, 9), (9, 20)])
    mean, logvar = (Dense(np.zeros((20, 2), np.float32), [bias, bias]) for bias in (1, 0))
    decoder = [Dense(np.hstack([into, into]), None, "tanh"), Dense(np.vstack([out, -out]))]
    model = VAE(Encoder([], mean, ScaleHead(logvar, "logvar")), decoder, Bernoulli())
    return model.elbo(random.random((70, 20)) < 0.5).elbo, -20 * math.log(2) - 1


def _trained_model() -> tuple[float, float]:
    """There is no closed form here, but the backends must agree, and so must any split of x."""
    x = np.random.default_rng(0).normal(size=(200, 12))
    model = vaeber.fit(x, epochs=1).model
    halves = [model.elbo(half).elbo for half in (x[:100], x[100:])]
    return model.elbo(x, check=True).elbo, sum(halves) / 2


def _integer_products() -> tuple[float, float]:
    """A layer that is wide enough for integers, where the CPU has them, against floats."""
    random = np.random.default_rng(0)
    into, out = (random.normal(size=s).astype(np.float32) / 8 for s in [(2, 100), (100, 200)])
    model, q = VAE(None, [Dense(into, None, "tanh"), Dense(out)], Bernoulli()), np.zeros((9, 2))
    score = partial(model.elbo, random.random((9, 200)) < 0.5, mu=q, logvar=q)
    return score().elbo, score(precision="full").elbo


_CHECKS = (_normal_quantile, _linear_bound, _neural_bound, _integer_products, _trained_model)
