"""The share of a large call that runs on one thread.

Waiting threads sleep in this group, so wall time less CPU time shows how long they had nothing to
do. That counts imbalance and waking as serial too, and so is an upper bound.
"""

import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from benchmarks.groups import linear, neural
from benchmarks.peers.libraries import THREADS
from benchmarks.suite.inputs import MNIST, Inputs
from benchmarks.suite.workload import Call, Entry, Facts, Workload, fact


def workloads(inputs: Inputs) -> Iterator[Workload]:
    if THREADS == 1:
        return
    rows = inputs.rows(MNIST)
    large = np.resize(rows, (inputs.size(500_000), 784))
    for name, entry in {
        "Vaeber, MNIST, m = 20": linear.ours(large, 20),
        "ELBO, MNIST 784-500-20": neural.ours(inputs.model(MNIST), rows[: inputs.size(5000)], 64),
    }.items():
        yield Workload(
            f"{name}, {entry.rows:,} rows",
            [replace(entry, judge=partial(_judge, entry))],
            [fact("serial share", "{:.2%}")],
        )


def _judge(entry: Entry, _: Any) -> Facts:
    [call] = entry.prepare().values()
    return {"serial share": min(_serial_share(call) for _ in range(5))}


def _serial_share(call: Call) -> float:
    wall, cpu = time.perf_counter(), time.process_time()
    call()
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    return (THREADS * wall - cpu) / (THREADS - 1) / cpu
