"""More on convolutional VAEs: the log-likelihood at equal draws, and `from_functions`."""

import math
import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from benchmarks.groups import neural
from benchmarks.groups.convolutional import DRAWS, SIGMA, models, peers
from benchmarks.suite import networks
from benchmarks.suite.inputs import Inputs
from benchmarks.suite.workload import Entry, Workload, just, speedup
from vaeber import VAE

_PIECES = 6


def workloads(inputs: Inputs) -> Iterator[Workload]:
    warnings.filterwarnings("ignore", "the log-likelihood of")
    for name, model, x in models(inputs):
        rows, rivals = x[: max(1, len(x) // _PIECES)], partial(peers, model, True)
        entries = neural.in_pieces(model, rows, _PIECES * DRAWS, DRAWS, rivals)
        yield Workload(f"Log-likelihood, {name}", entries, neural.FIGURES, headline=True)
    yield _through_functions(networks.celeba().eval(), inputs.size(12))


def _through_functions(module: Any, n: int) -> Workload:
    """Beside the same decoder passes with nothing around them."""
    module = module.to(memory_format=torch.channels_last)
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
    return Workload(name, entries, [speedup("bare decoder")])
