"""Try the package on the 1,797 handwritten digits that ship with it.

It shows the estimate converging to the exact bound, the native backend's speed
beside the Python one, and a trained model scoring digits that it has not seen.
"""

import time
from argparse import Namespace
from collections.abc import Iterator
from importlib.resources import files
from typing import Any

import numpy as np

import vaeber
from vaeber.cli.display import aligned
from vaeber.data import Array, BackendName

_LATENTS, _EPOCHS, _HELD_OUT = 8, 60, 297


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
        ["their log-likelihood (biased low)", f"{run['log_likelihood']:.2f}"],
        ["ELBO of the same digits upside down", f"{run['elbo_upside_down']:.2f}"],
    ]
    yield from aligned(table, "   ")
    yield f"   {run['share_lower']:.0%} of the digits score lower upside down."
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
    return {
        "n_train": len(train),
        "n_held_out": len(held_out),
        "seconds": seconds,
        "elbo": upright.elbo,
        "log_likelihood": model.log_likelihood(held_out, 500).log_likelihood,
        "elbo_upside_down": flipped.elbo,
        "share_lower": float(np.mean(flipped.elbo_per_point < upright.elbo_per_point)),
    }
