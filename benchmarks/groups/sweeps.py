"""vaeber alone as one of n, d, m and L varies about the MNIST shape."""

from collections.abc import Callable, Iterator, Sequence

from benchmarks.groups import linear, neural
from benchmarks.peers.libraries import THREADS
from benchmarks.suite.inputs import Inputs, binary_rows, random_model
from benchmarks.suite.workload import Entry, Workload

_SWEPT = {"d": (16, 128, 784, 4096), "m": (2, 20, 200), "L": (1, 8, 64, 512)}


def workloads(inputs: Inputs) -> Iterator[Workload]:
    def vaeber(name: str, n: int, d: int, m: int, draws: int) -> Entry:
        return linear.ours(binary_rows(n, d, "float64"), m, name, n_samples=draws)

    def elbo(name: str, n: int, d: int, m: int, draws: int) -> Entry:
        return neural.ours(random_model(d, 500, m), binary_rows(n, d), draws, name)

    yield from _sweeps("Vaeber", vaeber, inputs.size(4000 * THREADS), (1, 100, 10_000, 100_000))
    yield from _sweeps("ELBO", elbo, inputs.size(64 * THREADS), (1, 10, 100, 1000))


def _sweeps(
    title: str, entry: Callable[..., Entry], n: int, sizes: Sequence[int]
) -> Iterator[Workload]:
    centre = {"n": n, "d": 784, "m": 20, "L": 64}
    for key, values in (_SWEPT | {"n": sizes}).items():
        entries = [
            entry(f"{key} = {value:,}", *(centre | {key: value}).values()) for value in values
        ]
        yield Workload(f"{title} by {key}", entries, round_seconds=0.02)
