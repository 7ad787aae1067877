"""vaeber alone on one thread, two, four and so on, with work that grows with the machine."""

from collections.abc import Iterator

import numpy as np

from benchmarks.groups import linear, neural
from benchmarks.peers.libraries import THREADS
from benchmarks.suite.inputs import MNIST, Inputs, normal_rows
from benchmarks.suite.workload import Workload, speedup

_COUNTS = sorted({min(2**power, THREADS) for power in range(THREADS.bit_length() + 1)})


def workloads(inputs: Inputs) -> Iterator[Workload]:
    model, digits = inputs.model(MNIST), inputs.rows(MNIST)
    rows = normal_rows(inputs.size(5000 * THREADS), 784)
    for title, entry in {
        "Vaeber": lambda name, n: linear.ours(rows[: len(rows) * n // THREADS], 20, name, n),
        "ELBO": lambda name, n: neural.ours(
            model, np.resize(digits, (inputs.size(240 * n), 784)), 64, name, n
        ),
    }.items():
        entries = [entry(f"{n} thread{'s' * (n > 1)}", n) for n in _COUNTS]
        gains = [speedup(entries[0].name, of=each.name) for each in entries[1:]]
        yield Workload(f"{title} by threads, at the MNIST shape", entries, gains)
