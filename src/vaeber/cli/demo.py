"""Try the package on the 1,797 handwritten digits that ship with it.

It shows the estimate converging to the exact bound, the native backend's speed
beside the Python one, a trained model scoring digits that it has not seen, and
what the default estimators gain over plain draws.
"""

import time
import warnings
from argparse import Namespace
from collections.abc import Iterator
from importlib.resources import files
from typing import Any

import numpy as np

import vaeber
from vaeber.cli.display import aligned
from vaeber.data import Array, BackendName

_LATENTS, _EPOCHS, _HELD_OUT, _COMPARED = 8, 60, 297, 40


def run(arguments: Namespace) -> dict[str, Any]:
    with files("vaeber").joinpath("assets/digits.npz").open("rb") as file:
        x = np.load(file)["pixels"].reshape(-1, 64) / 16
    machine = vaeber.info()
    native = machine["backend"] == "native"
    return {
        **machine,
        "n": len(x),
        # The Python backend's time grows with the draws.
        "convergence": [_bound(x, 16**power) for power in range(1, 5 if native else 3)],
        "speed": _speed(x) if native else None,
        "training": _training(x > 0.5),
    }


def describe(result: dict[str, Any]) -> Iterator[str]:
    yield f"{result['n']:,} handwritten digits, 8 x 8 pixels (Alpaydin and Kaynak, UCI, CC BY 4.0)"
    yield from ["", "1. Vaeber(x): with more draws, the estimate nears the exact bound"]
    table = [["draws", "elbo", "elbo_analytic", "mc_error"]]
    for row in result["convergence"]:
        table.append([f"{row['n_samples']:,}", *(f"{row[key]:.5f}" for key in table[0][1:])])
    yield from aligned(table, "   ")

    yield from ["", "2. The same call at 64 draws, on one thread"]
    if speed := result["speed"]:
        yield f"   native  {speed['native_seconds'] * 1e3:7.2f} ms  ({result['instruction_set']})"
        yield f"   python  {speed['python_seconds'] * 1e3:7.2f} ms  (NumPy, draw by draw)"
        yield f"   {speed['ratio']:,.0f} times as fast; rows differ by at most {speed['gap']:.0e}"
    else:
        yield "   Not timed: the native extension is missing, so all of this ran on NumPy."

    run = result["training"]
    yield ""
    yield f"3. vaeber.fit(x) on {run['n_train']:,} binarised digits: {run['seconds']:.1f} s"
    table = [
        [f"ELBO of {run['n_held_out']} held-out digits", f"{run['elbo']:.2f}"],
        ["their log-likelihood", f"{run['log_likelihood']:.2f}"],
        ["ELBO of the same digits upside down", f"{run['elbo_upside_down']:.2f}"],
    ]
    yield from aligned(table, "   ")
    yield f"   {run['share_lower']:.0%} of the digits score lower upside down."

    yield from ["", f"4. The defaults beside plain draws, on {_COMPARED} of those digits"]
    table = [["", "passes", "mean", "noise a row"]]
    for row in run["estimators"]:
        table.append(
            [row["name"], f"{row['passes']:,.0f}", *(f"{row[k]:.3f}" for k in ("mean", "noise"))]
        )
    yield from aligned(table, "   ")
    yield f"   Rows whose Pareto k marks the fitted log p(x) as unreliable: {run['n_unreliable']}"
    yield from ["", "Scores are nats per row, and higher is better. Next: vaeber fit --help"]


def _bound(x: Array, n_samples: int) -> dict[str, Any]:
    result = vaeber.Vaeber(x, latent_dim=_LATENTS, n_samples=n_samples)
    return {key: result[key] for key in ("n_samples", "elbo", "elbo_analytic", "mc_error")}


def _speed(x: Array) -> dict[str, float]:
    def best_of_three(backend: BackendName) -> tuple[float, Array]:
        seconds = []
        for _ in range(3):
            start = time.perf_counter()
            result = vaeber.Vaeber(x, latent_dim=_LATENTS, backend=backend, n_threads=1)
            seconds.append(time.perf_counter() - start)
        return min(seconds), result.elbo_per_point

    (native, ours), (python, theirs) = best_of_three("native"), best_of_three("python")
    seconds = {"native_seconds": native, "python_seconds": python}
    return seconds | {"ratio": python / native, "gap": float(abs(ours - theirs).max())}


def _training(x: Array) -> dict[str, Any]:
    held_out, train = np.split(np.random.default_rng(0).permutation(x), [_HELD_OUT])
    start = time.perf_counter()
    model = vaeber.fit(train, _LATENTS, 128, epochs=_EPOCHS, learning_rate=0.005).model
    seconds = time.perf_counter() - start
    upright = model.elbo(held_out)
    flipped = model.elbo(held_out.reshape(-1, 8, 8)[:, ::-1].reshape(-1, 64))
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # the text says it
        evidence = model.log_likelihood(held_out)
        estimators = _estimators(model, held_out[:_COMPARED])
    return {
        "n_train": len(train),
        "n_held_out": len(held_out),
        "seconds": seconds,
        "elbo": upright.elbo,
        "log_likelihood": evidence.log_likelihood,
        "n_unreliable": int(evidence.unreliable_per_point[:_COMPARED].sum()),
        "estimators": estimators,
        "elbo_upside_down": flipped.elbo,
        "share_lower": float(np.mean(flipped.elbo_per_point < upright.elbo_per_point)),
    }


def _estimators(model: vaeber.VAE, x: Array) -> list[dict[str, Any]]:
    """A row's noise is the RMS error that two seeds imply."""
    calls: dict[str, tuple[str, dict[str, Any]]] = {
        "ELBO by cubature (default)": ("elbo", {}),
        "ELBO by random draws": ("elbo", {"noise": "random"}),
        "log p(x), fitted (default)": ("log_likelihood", {}),
        "log p(x) from the encoder": ("log_likelihood", {"proposal": "encoder"}),
    }
    rows = []
    for name, (metric, options) in calls.items():
        first, second = (getattr(model, metric)(x, seed=seed, **options) for seed in (0, 1))
        gaps = first[f"{metric}_per_point"] - second[f"{metric}_per_point"]
        noise = float(np.sqrt(np.mean(gaps**2) / 2))
        rows.append({"name": name, "passes": first.passes, "mean": float(first), "noise": noise})
    return rows
