"""A grid of shapes, odd sizes and single rows among them."""

from collections.abc import Iterator
from functools import partial

import vaeber
from benchmarks.groups import linear, neural
from benchmarks.peers.libraries import LIBRARIES, without
from benchmarks.suite.inputs import Inputs, binary_rows, normal_rows, random_model
from benchmarks.suite.workload import Entry, Workload, just, speedup

_LINEAR = (  # n, d, m
    (1, 2, 1), (1, 784, 20), (37, 101, 7), (100, 3072, 128), (200_000, 2, 1), (50_000, 33, 3),
    (10_000, 101, 7), (2000, 65, 400), (600, 3072, 128), (500, 12_288, 3), (200, 12_288, 400),
)  # fmt: skip
_NEURAL = (  # n, d, hidden, m, L
    (1, 2, 3, 1, 1), (1, 784, 500, 20, 1), (1, 784, 500, 20, 64), (7, 33, 65, 3, 5),
    (100, 784, 500, 20, 1), (10_000, 2, 16, 1, 16), (1000, 101, 127, 7, 17),
    (32, 64, 2048, 400, 16), (1, 3072, 2048, 128, 1), (64, 3072, 2048, 128, 1),
    (8, 12_288, 512, 64, 16),
)  # fmt: skip
_MOST_GIVEN_ROWS = 100


def workloads(inputs: Inputs) -> Iterator[Workload]:
    every = 4 if inputs.quick else 1
    for n, d, m in _LINEAR[::every]:
        given = linear.given_model(n, d, m) if n <= _MOST_GIVEN_ROWS else {}
        x = normal_rows(n, d)
        entries = [linear.ours(x, m, **given), *linear.peers(x, m, **given)]
        yield _cell(f"Vaeber, {n:,} x {d}, m = {m}{', model given' * bool(given)}", entries)
    for n, d, hidden, m, n_samples in _NEURAL[::every]:
        for dtype, able in {"float32": LIBRARIES, "float64": without("ONNX Runtime")}.items():
            model, x = random_model(d, hidden, m, dtype), binary_rows(n, d, dtype)
            entries = neural.contest(model, x, n_samples, able)
            yield _cell(f"ELBO, {d}-{hidden}-{m}, n = {n:,}, L = {n_samples}, {dtype}", entries)
    for d, hidden, m in (32, 64, 8), (784, 500, 20):
        yield _one_row(d, hidden, m)


def _one_row(d: int, hidden: int, m: int) -> Workload:
    model, x = random_model(d, hidden, m), binary_rows(1, d)
    calls = {
        "Vaeber": partial(vaeber.Vaeber, x, latent_dim=m),
        "elbo": partial(model.elbo, x),
        "elbo, replicates=1": partial(model.elbo, x, replicates=1),
        "decode": partial(model.decode, normal_rows(1, m).astype(x.dtype)),
    }
    entries = [Entry(name, 1, just(call)) for name, call in calls.items()]
    return Workload(f"One row at the defaults, {d}-{hidden}-{m}", entries, round_seconds=0.005)


def _cell(name: str, entries: list[Entry]) -> Workload:
    return Workload(name, entries, [speedup()], round_seconds=0.005)
