"""Time to an RMS error of 0.2 nat a row on MNIST, each side at the fewest draws that reach it."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from benchmarks.groups.neural import peers
from benchmarks.peers import neural
from benchmarks.peers.libraries import LIBRARIES, run_numpy
from benchmarks.suite.inputs import MNIST, Inputs
from benchmarks.suite.workload import Entry, Facts, Workload, just, speedup

_GOAL = 0.2
_LADDER = sorted({step << power >> 2 for power in range(11) for step in (4, 5, 6, 7)})
_TIMED_ROWS = 64


def workloads(inputs: Inputs) -> Iterator[Workload]:
    model, x = inputs.model(MNIST), inputs.rows(MNIST)[: max(_TIMED_ROWS, inputs.size(400))]
    timed = x[:_TIMED_ROWS]
    reference = model.elbo(x, 2048, seed=1, replicates=1).elbo_per_point

    def error(values: Any) -> float:
        return float(np.sqrt(np.mean((np.asarray(values) - reference[: len(values)]) ** 2)))

    def fewest(estimate: Callable[[int], Any]) -> int:
        return _LADDER[bisect_left(_LADDER, True, key=lambda n: error(estimate(n)) <= _GOAL)]

    def judge(n_samples: int, answer: Any) -> Facts:
        """The timed rows are fewer than those of the search, so their error has more spread."""
        if not error(answer[0]) <= 1.4 * _GOAL:
            raise AssertionError(f"RMS error {error(answer[0]):.3g} at L = {n_samples}")
        return {"L": n_samples, "RMS error": error(answer[0])}

    def ours(rows: Any, n_samples: int, replicates: int | None) -> tuple[Any]:
        return (model.elbo(rows, n_samples, replicates=replicates).elbo_per_point,)

    def weights(sobol: bool, n_samples: int) -> Any:
        return neural.weights_of(model) | (neural.sobol_points(model, n_samples) if sobol else {})

    def theirs(sobol: bool, n_samples: int) -> Any:
        """The draws needed depend on the kind of noise, and not on the library."""
        [call] = run_numpy(neural.elbo(n_samples), weights(sobol, n_samples), x, [2]).values()
        return call()[0]

    entries = []
    for name, replicates in {"vaeber": None, "vaeber, replicates=1": 1}.items():
        count = fewest(lambda n, replicates=replicates: ours(x, n, replicates)[0])
        call = partial(ours, timed, count, replicates)
        entries.append(Entry(name, len(timed), just(call), partial(judge, count)))
    for sobol, suffix, role in ((False, "", "pseudo-random peer"), (True, ", Sobol'", "peer")):
        count = fewest(partial(theirs, sobol))
        names = [name for name in LIBRARIES if not (sobol and name == "ONNX Runtime")]  # No ndtri.
        rivals = peers(names, neural.elbo(count), weights(sobol, count), timed, count)
        entries += [
            Entry(name + suffix, len(timed), prepare, partial(judge, count), role, needs)
            for name, prepare, needs in rivals
        ]
    figures = [
        speedup(role, of)
        for of in ("vaeber", "vaeber, replicates=1")
        for role in ("peer", "pseudo-random peer")
    ]
    yield Workload(f"ELBO to {_GOAL} nat RMS, MNIST 784-500-20", entries, figures, headline=True)
