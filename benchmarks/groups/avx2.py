"""Neural evaluation with vaeber held to AVX2, against the AVX2 peak."""

from collections.abc import Iterator

from benchmarks.groups import neural
from benchmarks.suite.inputs import MNIST, Inputs
from benchmarks.suite.workload import PEAK_SHARE, Workload


def workloads(inputs: Inputs) -> Iterator[Workload]:
    entry = neural.ours(inputs.model(MNIST), inputs.rows(MNIST)[: inputs.size(480)], 64)
    yield Workload("ELBO on AVX2, MNIST 784-500-20, L = 64", [entry], [PEAK_SHARE])
