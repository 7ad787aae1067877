"""Convolutional VAEs in float32 at equal draws, natively and through `from_functions`."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from benchmarks.groups import neural
from benchmarks.peers import convolutional
from benchmarks.peers.libraries import LIBRARIES, chunk_sizes
from benchmarks.suite import networks
from benchmarks.suite.inputs import Array, Inputs
from benchmarks.suite.workload import PEAK_SHARE, Entry, Workload, just, speedup
from vaeber import VAE

_DRAWS, _SIGMA = 64, 0.5
_CHUNK_ROWS = (1, 2, 4, 12, 40)


def workloads(inputs: Inputs) -> Iterator[Workload]:
    torch.manual_seed(0)
    faces = networks.celeba().eval()
    gaussian = {"likelihood": "gaussian", "scale": _SIGMA}
    for name, model, n in (
        ("disentangling-vae, 32 x 32", inputs.convolutional(), 120),
        (
            "PyTorch-VAE, 3 x 64 x 64",
            VAE.from_torch(faces, torch.rand(2, 3, 64, 64), **gaussian),
            12,
        ),
        (
            "Keras's example, 28 x 28",
            VAE.from_torch(
                networks.keras_example(), torch.rand(2, 1, 28, 28), likelihood="bernoulli"
            ),
            48,
        ),
    ):
        x = np.random.default_rng(0).random((inputs.size(n), model.n_features), np.float32)
        entries = [neural.ours(model, x, _DRAWS), *_peers(model, x)]
        yield Workload(f"ELBO, {name}, L = {_DRAWS}", entries, [speedup(), PEAK_SHARE], True)
    yield _through_functions(faces, inputs.size(12))


def _peers(model: VAE, x: Array) -> Iterator[Entry]:
    judge = neural.noise_judge(lambda **noise: model.elbo(x[:8], _DRAWS, **noise).elbo_per_point)
    arguments = convolutional.elbo(model, _DRAWS), convolutional.weights_of(model)
    rows, sizes = convolutional.channels_last(model, x), chunk_sizes(len(x), _CHUNK_ROWS)
    for name, library in LIBRARIES.items():
        if name != "NumPy":
            prepare = partial(library.run, *arguments, rows, sizes)
            yield Entry(name, len(x), prepare, judge, "peer", library.needs)


def _through_functions(module: Any, n: int) -> Workload:
    """Beside the same decoder passes with nothing around them."""
    module = module.to(memory_format=torch.channels_last)
    encode = torch.no_grad()(lambda x: module.encode(torch.from_numpy(x)))
    decode = torch.no_grad()(lambda z: module.decoder(torch.from_numpy(z)))
    options = {"likelihood": "gaussian", "scale": _SIGMA}
    model = VAE.from_functions(encode, decode, latent_dim=128, **options)
    random = np.random.default_rng(0)
    x, z = random.random((n, 3, 64, 64), np.float32), random.normal(size=(n * _DRAWS, 128))
    call = partial(model.elbo, x, _DRAWS, noise="sobol", replicates=1)

    def judge(answer: Any) -> None:
        native = VAE.from_torch(module, x[:2], **options).elbo(
            x, _DRAWS, noise="sobol", replicates=1
        )
        np.testing.assert_allclose(answer.elbo_per_point, native.elbo_per_point, 1e-5)

    def bare(size: int) -> None:
        for batch in np.split(z.astype(np.float32), math.ceil(len(z) / size)):
            decode(batch)

    sizes = {f"batches of {size}": partial(bare, size) for size in (8, 16, 32, 64)}
    entries = [
        Entry("vaeber", n, just(call), judge),
        Entry("bare decoder", n, lambda: sizes, role="bare"),
    ]
    name = f"from_functions, PyTorch-VAE in PyTorch, L = {_DRAWS}"
    return Workload(name, entries, [speedup("bare decoder")])
