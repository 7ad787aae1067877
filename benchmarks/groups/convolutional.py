"""Convolutional VAEs in float32 at equal draws."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from benchmarks.groups import neural
from benchmarks.peers import convolutional
from benchmarks.peers.libraries import chunk_sizes, without
from benchmarks.suite import networks
from benchmarks.suite.inputs import Array, Inputs
from benchmarks.suite.workload import Entry, Workload
from vaeber import VAE

DRAWS, SIGMA = 64, 0.5
_CHUNK_ROWS = (1, 2, 4, 12, 40)


def workloads(inputs: Inputs) -> Iterator[Workload]:
    for name, model, x in models(inputs):
        entries = [neural.ours(model, x, DRAWS), *_elbo_peers(model, x)]
        entries += neural.beside(model, x, DRAWS)
        yield Workload(f"ELBO, {name}", entries, neural.FIGURES, headline=True)


def models(inputs: Inputs) -> Iterator[tuple[str, VAE, Array]]:
    """Each with as many rows as take some tenths of a second."""
    torch.manual_seed(0)
    random, gaussian = np.random.default_rng(0), {"likelihood": "gaussian", "scale": SIGMA}
    digits = inputs.mnist()[: inputs.size(120)].reshape(-1, 28, 28) / np.float32(255)
    padded = np.pad(digits, ((0, 0), (2, 2), (2, 2))).reshape(len(digits), -1)
    yield "disentangling-vae, 32 x 32", inputs.convolutional(), padded
    faces = VAE.from_torch(networks.celeba().eval(), torch.rand(2, 3, 64, 64), **gaussian)
    yield "PyTorch-VAE, 3 x 64 x 64", faces, random.random((inputs.size(12), 12288), np.float32)
    trained = networks.trained(networks.keras_example(), inputs.mnist()[120:], inputs.size(1500))
    keras = VAE.from_torch(trained, digits[:2, None], likelihood="bernoulli")
    yield "Keras's example, 28 x 28", keras, digits[: inputs.size(48)].reshape(-1, 784)


def peers(model: VAE, weighted: bool, x: Array) -> Iterator[tuple[str, Any, tuple[str, ...]]]:
    arguments = convolutional.bound(model, DRAWS, weighted), convolutional.weights_of(model)
    rows, sizes = convolutional.channels_last(model, x), chunk_sizes(len(x), _CHUNK_ROWS)
    for name, library in without("NumPy").items():
        yield name, partial(library.run, *arguments, rows, sizes), library.needs


def _elbo_peers(model: VAE, x: Array) -> Iterator[Entry]:
    judge = neural.noise_judge(lambda **noise: model.elbo(x[:48], DRAWS, **noise).elbo_per_point)
    for name, prepare, needs in peers(model, False, x):
        yield Entry(name, len(x), prepare, judge, "peer", needs)
