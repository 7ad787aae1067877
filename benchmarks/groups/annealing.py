"""Annealed importance sampling in float32, against the same algorithm in JAX."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any

import vaeber
from benchmarks.groups import neural
from benchmarks.peers.annealing import annealed
from benchmarks.peers.libraries import chunk_sizes, run_jax
from benchmarks.peers.neural import weights_of
from benchmarks.suite.inputs import MNIST, Inputs
from benchmarks.suite.judges import require_another_run
from benchmarks.suite.workload import Entry, Variants, Workload, just, speedup

_STEPS, _CHAINS, _LEAPFROG = 100, 16, 5


def workloads(inputs: Inputs) -> Iterator[Workload]:
    """vaeber's time includes its check by a fitted proposal, which the peer does not make."""
    warnings.filterwarnings("ignore", "the chains of")
    model, x = inputs.model(MNIST), inputs.rows(MNIST)[: inputs.size(30)]
    ours = partial(
        vaeber.annealed_log_likelihood, model, x, _STEPS, _CHAINS, _LEAPFROG, start="prior"
    )
    runs = cache(lambda: [ours(seed) for seed in range(3)])

    def prepare() -> Variants:
        sizes = chunk_sizes(len(x), (15, 30))
        return run_jax(annealed(_STEPS, _CHAINS, _LEAPFROG), weights_of(model), x, sizes)

    def judge(answer: Any) -> None:
        for values, key in zip(answer, ("log_likelihood", "acceptance"), strict=True):
            require_another_run(values, [run[f"{key}_per_point"] for run in runs()])

    # A gradient in z is one pass of the decoder forward and one back.
    cost = neural.cost(replace(model, encoder=None), 2 * (_CHAINS + 1) * (_STEPS * _LEAPFROG + 1))
    yield Workload(
        f"Annealing, MNIST 784-500-20, {_STEPS} steps",
        [
            Entry("vaeber", len(x), just(ours), cost=cost),
            Entry("JAX", len(x), prepare, judge, "peer", ("jax",)),
        ],
        [speedup()],
        headline=True,
    )
