"""Error against time: peers at an equal error, and the defaults beside plain draws."""

import math
import warnings
from bisect import bisect_left
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from benchmarks.groups.neural import peers
from benchmarks.peers import neural
from benchmarks.peers.libraries import LIBRARIES, run_numpy, without
from benchmarks.suite.inputs import EXAMPLES, FREY, MNIST, Array, Inputs
from benchmarks.suite.workload import Entry, Facts, Workload, fact, just, speedup
from vaeber import VAE

_GOAL = 0.05
_LADDER = sorted({step << power >> 2 for power in range(11) for step in (4, 5, 6, 7)})
_PIECE = 512  # peers are faster on pieces of a row's draws, which stay in cache
_TIMED_PASSES = 2**14
_NAMES = {MNIST: "MNIST 784-500-20", EXAMPLES: "pytorch/examples", FREY: "Frey Face 560-200-10"}
_PLAIN = {
    "elbo": ("64 Sobol' draws", {"noise": "sobol", "replicates": 1}),
    "log_likelihood": ("5,000 draws from the encoder", {"proposal": "encoder"}),
}


def workloads(inputs: Inputs) -> Iterator[Workload]:
    warnings.filterwarnings("ignore", "the log-likelihood of")
    yield _at_equal_error(inputs.model(MNIST), inputs.rows(MNIST)[: inputs.size(400)])
    for name, label in _NAMES.items():
        for metric, n in ("elbo", 1000), ("log_likelihood", 64):
            yield _defaults(label, inputs.model(name), inputs.rows(name)[: inputs.size(n)], metric)


def _rms(values: Any, reference: Array) -> float:
    return float(np.sqrt(np.mean((np.asarray(values) - reference[: len(values)]) ** 2)))


def _defaults(label: str, model: VAE, x: Array, metric: str) -> Workload:
    """The reference is the default estimator with another seed and some thirty times the passes."""
    run, key = getattr(model, metric), f"{metric}_per_point"
    reference = run(x, 2048 if metric == "elbo" else 16384, seed=1, replicates=1)[key]

    def judge(result: Any) -> Facts:
        facts = {"RMS error": _rms(result[key], reference), "passes": result.passes}
        return facts | {"bias": float(np.mean(result[key] - reference))}

    plain, options = _PLAIN[metric]
    calls = {"vaeber": partial(run, x), plain: partial(run, x, **options)}
    entries = [Entry(name, len(x), just(call), judge) for name, call in calls.items()]
    forms = {"passes": "{:,.0f}", "bias": "{:.4f}", "RMS error": "{:.4f}"}
    figures = [fact(key, form, name) for name in calls for key, form in forms.items()]
    return Workload(f"Default {metric}, {label}", entries, [speedup(plain), *figures])


def _at_equal_error(model: VAE, x: Array) -> Workload:
    """Each side has the fewest passes that reach the goal, which depend on its points alone."""
    reference, weights = (
        model.elbo(x, 4096, seed=1, replicates=1).elbo_per_point,
        neural.weights_of(model),
    )

    def fewest(estimate: Callable[[int], Any]) -> int:
        return _LADDER[
            bisect_left(_LADDER, True, key=lambda n: _rms(estimate(n), reference) <= _GOAL)
        ]

    def theirs(count: int, points: Any) -> Any:
        [call] = run_numpy(neural.elbo(count), weights | points, x, [2]).values()
        return call()[0]

    def judge(passes: int, pieces: int, answer: Any) -> Facts:
        """The timed rows can be fewer than those of the search, so their error has more spread."""
        values = np.asarray(answer[0]).reshape(-1, pieces).mean(axis=1)
        if not (error := _rms(values, reference)) <= _GOAL * (1.2 + 3 / math.sqrt(len(values))):
            raise AssertionError(f"RMS error {error:.3g} at {passes} passes")
        return {"passes": passes, "RMS error": error}

    def ours(count: int, replicates: int | None) -> tuple[Any]:
        return (model.elbo(x, count, replicates=replicates).elbo_per_point,)

    passes = model.elbo(x[:1], fewest(lambda count: ours(count, 1)[0])).n_samples
    entries = [
        Entry(name, len(x), just(partial(ours, passes, replicates)), partial(judge, passes, 1))
        for name, replicates in {"vaeber": None, "vaeber, replicates=1": 1}.items()
    ]
    sobol = fewest(lambda count: theirs(count, neural.sobol_points(model, count)))
    pieces = math.ceil((_rms(theirs(_PIECE, {}), reference) / _GOAL) ** 2)  # of independent draws
    for kind, count, pieces_a_row, points in (
        ("pseudo-random", _PIECE, pieces, {}),
        ("Sobol'", sobol, 1, neural.sobol_points(model, sobol)),
        ("cubature", passes, 1, neural.frames(model, passes)),
    ):
        n = min(len(x), 1 << max(2, (_TIMED_PASSES // (count * pieces_a_row)).bit_length() - 1))
        able = without("ONNX Runtime") if kind == "Sobol'" else LIBRARIES  # it has no ndtri
        rows, judged = (
            x[:n].repeat(pieces_a_row, 0),
            partial(judge, count * pieces_a_row, pieces_a_row),
        )
        entries += [
            Entry(f"{name}, {kind}", n, prepare, judged, f"{kind} peer", needs)
            for name, prepare, needs in peers(
                able, neural.elbo(count), weights | points, rows, count
            )
        ]
    roles = ["pseudo-random peer", "Sobol' peer", "cubature peer"]
    figures = [*map(speedup, roles), speedup(roles[-1], "vaeber, replicates=1")]
    return Workload(f"ELBO to {_GOAL} nat RMS, {_NAMES[MNIST]}", entries, figures)
