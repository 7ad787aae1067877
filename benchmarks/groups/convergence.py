"""The paper's recipe for 1e7 rows: the test bound, and the speed late in the run against early."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import vaeber
from benchmarks.suite.inputs import Array, Inputs
from benchmarks.suite.workload import Entry, Facts, Workload, fact, just

_LATE = "speed in the last fifth over the first"


def workloads(inputs: Inputs) -> Iterator[Workload]:
    grey = inputs.mnist()
    digits = inputs.mnist("train") / np.float32(255)
    binarised = np.random.default_rng(0).random(grey.shape) < grey / 255
    yield _run(inputs, "MNIST", digits, binarised, 500, 20, "bernoulli")
    faces = inputs.frey() / np.float32(256)
    train = np.delete(faces, np.s_[::10], axis=0)
    yield _run(inputs, "Frey Face", train, faces[::10], 200, 10, "gaussian")


def _run(inputs: Inputs, name: str, train: Array, test: Array, *network: Any) -> Workload:
    hidden, m, likelihood = network
    epochs = inputs.size(10_000_000) // len(train)
    options = {"preset": "paper", "report_every": max(1, epochs // 50)}
    call = partial(vaeber.fit, train, m, hidden, likelihood, epochs, **options)

    def judge(run: Any) -> Facts:
        rows, seconds = np.array([(0, 0), *((at.rows_seen, at.seconds) for at in run.history)]).T
        fifths = np.diff(np.interp(np.linspace(0, rows[-1], 6), rows, seconds))
        return {"test bound": run.model.elbo(test).elbo, _LATE: float(fifths[0] / fifths[-1])}

    return Workload(
        f"Training, {name} {train.shape[1]}-{hidden}-{m}, {epochs * len(train):,} rows",
        [Entry("vaeber", epochs * len(train), just(call), judge, once=True)],
        [
            fact("test bound", "{:,.1f}"),
            fact(_LATE, "{:.2f}x"),
        ],
    )
