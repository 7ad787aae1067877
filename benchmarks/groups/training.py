"""Rows a second in training: float32, minibatches of 100, L = 1, Adagrad, from the same weights."""

from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import vaeber
from benchmarks.peers.training import BATCH, train_jax, train_torch
from benchmarks.suite.inputs import MNIST, Array, Inputs, binary_rows, random_model
from benchmarks.suite.workload import Entry, Facts, Workload, just, speedup


def workloads(inputs: Inputs) -> Iterator[Workload]:
    epochs = 2 if inputs.quick else 4
    yield _contest(inputs.rows(MNIST), 500, 20, epochs)
    yield _contest(binary_rows(20_000, 32), 64, 8, epochs)


def _contest(x: Array, hidden: int, m: int, epochs: int) -> Workload:
    start, rows = random_model(x.shape[1], hidden, m), epochs * len(x)

    def ours() -> Any:
        options = {"preset": "paper", "binarize": False, "batch_size": BATCH}
        return vaeber.fit(x, model=start, epochs=epochs, **options).model.parameters

    def bound(weights: Any) -> float:
        return start.with_parameters(weights).elbo(x[:1000], 4).elbo

    expected = cache(lambda: bound(ours()))

    def judge(weights: Any) -> Facts:
        reached, gain = bound(weights), expected() - bound({})
        if not abs(reached - expected()) <= 0.1 * gain:
            raise AssertionError(f"reached {reached:.2f}, where vaeber reached {expected():.2f}")
        return {"bound": reached}

    entries = [
        Entry("vaeber", rows, just(ours), judge),
        Entry(
            "eager PyTorch", rows, partial(train_torch, start, x, epochs), judge, "peer", ("torch",)
        ),
        Entry(
            "torch.compile",
            rows,
            partial(train_torch, start, x, epochs, True),
            judge,
            "peer",
            ("torch",),
        ),
        Entry("JAX", rows, partial(train_jax, start, x, epochs), judge, "peer", ("jax",)),
    ]
    return Workload(
        f"Training, {x.shape[1]}-{hidden}-{m}",
        entries,
        [speedup("JAX"), speedup("torch.compile")],
        headline=True,
    )
