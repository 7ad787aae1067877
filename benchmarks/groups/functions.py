"""`from_functions` on a convolutional decoder."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from benchmarks.groups.convolutional import DRAWS, SIGMA
from benchmarks.suite import networks
from benchmarks.suite.inputs import Inputs
from benchmarks.suite.workload import Entry, Workload, just, speedup
from vaeber import VAE


def workloads(inputs: Inputs) -> Iterator[Workload]:
    """Beside the same decoder passes with nothing around them."""
    n, module = inputs.size(12), networks.celeba().eval().to(memory_format=torch.channels_last)
    encode = torch.no_grad()(lambda x: module.encode(torch.from_numpy(x)))
    decode = torch.no_grad()(lambda z: module.decoder(torch.from_numpy(z)))
    options = {"likelihood": "gaussian", "scale": SIGMA}
    model = VAE.from_functions(encode, decode, latent_dim=128, **options)
    random = np.random.default_rng(0)
    x, z = random.random((n, 3, 64, 64), np.float32), random.normal(size=(n * DRAWS, 128))
    call = partial(model.elbo, x, DRAWS, noise="sobol", replicates=1)

    def judge(answer: Any) -> None:
        native = VAE.from_torch(module, x[:2], **options).elbo(
            x, DRAWS, noise="sobol", replicates=1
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
    name = f"from_functions, PyTorch-VAE in PyTorch, L = {DRAWS}"
    yield Workload(name, entries, [speedup("bare decoder")])
