"""Memory beyond the outputs, whatever n and K are, and time at ten times the rows."""

from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

import vaeber
from benchmarks.groups import linear
from benchmarks.suite.inputs import MNIST, Array, Inputs, binary_rows, normal_rows, random_model
from benchmarks.suite.memory import BEYOND, Job, watched
from benchmarks.suite.workload import Call, Entry, Workload, fact, just, speedup


def workloads(inputs: Inputs) -> Iterator[Workload]:
    size = inputs.size(2**32)
    for dtype in ("float32", "uint8"):
        n = size // (784 * np.dtype(dtype).itemsize)
        yield _memory(f"Vaeber, {size / 1e9:.1f} GB of mapped {dtype}", n, _mapped, inputs, dtype)
    for name, n, job in (
        ("Vaeber, 784 columns", 10_000, _in_memory),
        ("ELBO, MNIST, L = 1", 200_000, _many_rows),
        ("ELBO, 32-64-8, L = 1", 10_000_000, _many_small_rows),
    ):
        yield _memory(f"{name}, {inputs.size(n):,} rows", inputs.size(n), job, inputs)
    draws = inputs.size(1_000_000)
    yield _memory(f"Log-likelihood, MNIST, K = {draws:,}", 1, _many_draws, inputs, draws)
    for m, n in (8, inputs.size(50_000)), (200, inputs.size(200)):
        yield _memory(f"Log-likelihood, 32-64-{m}, {n:,} rows", n, _many_fits, m)

    if find_spec("torch"):
        for method, n in ("elbo", inputs.size(200)), ("log_likelihood", 2):
            yield _memory(f"{method}, PyTorch-VAE, {n:,} images", n, _images, inputs, method)

    for n, d, m in ((inputs.size(10_000), 784, 20), (inputs.size(1_000_000), 16, 2)):
        x = np.tile(normal_rows(n, d), (10, 1))
        entries = [linear.ours(x[:n], m, f"{n:,} rows"), linear.ours(x, m, f"{len(x):,} rows")]
        figure = speedup(entries[0].name, of=entries[1].name)
        yield Workload(f"Vaeber, d = {d}, speed a row at ten times the rows", entries, [figure])


def _memory(name: str, n: int, job: Job, *arguments: Any) -> Workload:
    call = just(partial(watched, n, job, n, *arguments))
    entry = Entry("vaeber", n, call, dict, once=True)
    return Workload(name, [entry], [fact(BEYOND, "{:,.0f}")])


def _mapped(n: int, inputs: Inputs, dtype: str) -> Iterator[Call]:
    path, block = Path(inputs.scratch, "mapped"), binary_rows(10_000, 784, dtype)
    with path.open("wb") as file:
        for start in range(0, n, len(block)):
            block[: n - start].tofile(file)
    x: Array = np.memmap(path, dtype, "r", shape=(n, 784))
    path.unlink()
    yield partial(vaeber.Vaeber, x, latent_dim=20)


def _in_memory(n: int, inputs: Inputs) -> Iterator[Call]:
    yield partial(vaeber.Vaeber, inputs.mnist()[:n] / 255, latent_dim=20)


def _many_rows(n: int, inputs: Inputs) -> Iterator[Call]:
    yield partial(inputs.model(MNIST).elbo, np.resize(inputs.rows(MNIST), (n, 784)), 1)


def _many_small_rows(n: int, inputs: Inputs) -> Iterator[Call]:
    yield partial(random_model(32, 64, 8).elbo, binary_rows(n, 32, "uint8"), 1)


def _many_fits(n: int, m: int) -> Iterator[Call]:
    yield partial(random_model(32, 64, m).log_likelihood, binary_rows(n, 32, "uint8"))


def _images(n: int, inputs: Inputs, method: str) -> Iterator[Call]:
    from benchmarks.suite import networks

    x = np.random.default_rng(0).random((n, 3, 64, 64), np.float32)
    model = vaeber.VAE.from_torch(networks.celeba(), x[:2], likelihood="gaussian", scale=0.5)
    model.encode(x[:1])  # packs the weights
    yield partial(getattr(model, method), x)


def _many_draws(n: int, inputs: Inputs, n_samples: int) -> Iterator[Call]:
    yield partial(inputs.model(MNIST).log_likelihood, inputs.rows(MNIST)[:n], n_samples)
