"""Neural evaluation with vaeber held to AVX2, against the AVX2 peak."""

from collections.abc import Iterator

from benchmarks.groups import neural
from benchmarks.suite.inputs import MNIST, Inputs
from benchmarks.suite.workload import Workload


def workloads(inputs: Inputs) -> Iterator[Workload]:
    model, x = inputs.model(MNIST), inputs.rows(MNIST)[: inputs.size(480)]
    entries = [neural.ours(model, x, 64), *neural.beside(model, x, 64)]
    yield Workload("ELBO on AVX2, MNIST 784-500-20, L = 64", entries, neural.FIGURES[-1:])
