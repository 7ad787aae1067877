"""The ELBO of dense networks in float32, from rows to per-row values."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import numpy as np

from benchmarks.peers import low_precision, neural
from benchmarks.peers.libraries import LIBRARIES, Formula, Libraries, NumpyOps, Weights, chunk_sizes
from benchmarks.suite.inputs import (
    FREY,
    MNIST,
    Array,
    Inputs,
    binary_rows,
    normal_rows,
    random_model,
)
from benchmarks.suite.judges import require_another_run
from benchmarks.suite.workload import Cost, Entry, Facts, Workload, fact, just, speedup
from vaeber import VAE
from vaeber.model.ops import Node
from vaeber.model.ops.windows import taps

_CHUNK_CELLS = (2**18, 2**20, 2**22, 2**24)
_FEWEST_DRAWS = 128  # Smaller chunks would spend their time reading weights.
_ERROR, _LOW = "RMS error from rounding", "low precision"
FULL, _DEFAULT = "vaeber, full precision", "vaeber, defaults"
FIGURES = (speedup(), speedup(of=FULL), fact("share of FMA peak", "{:.1%}", FULL))


def workloads(inputs: Inputs) -> Iterator[Workload]:
    mnist, digits = inputs.model(MNIST), inputs.rows(MNIST)
    frey, faces = inputs.model(FREY), np.resize(inputs.rows(FREY), (inputs.size(480), 560))
    for name, model, x in (
        ("MNIST 784-500-20", mnist, digits[: inputs.size(240)]),
        ("Frey Face 560-200-10", frey, faces),
        ("tabular 32-64-8", random_model(32, 64, 8), binary_rows(inputs.size(10_240), 32)),
    ):
        entries = [*contest(model, x, 64, LIBRARIES), *beside(model, x, 64)]
        entries += _low_precision(model, x, 64) if model in (mnist, frey) else []
        errors = [fact(_ERROR, "{:.1e}", e.name) for e in entries if e.role in ("ours", _LOW)]
        low = [speedup(e.name) for e in entries if e.role == _LOW]
        yield Workload(f"ELBO, {name}", entries, [*FIGURES, *low, *errors[:1], *errors[3:]], True)
    entries = contest(mnist, digits[: inputs.size(5000)], 1, LIBRARIES)
    yield Workload("ELBO, MNIST 784-500-20, one draw", entries, [speedup()], True)
    noise = np.random.default_rng(0).random((inputs.size(240), 784), np.float32)
    entries = [ours(mnist, noise, 64), beside(mnist, noise, 64)[0]]
    yield Workload("ELBO, MNIST 784-500-20, rows of noise", entries, [speedup(FULL)])


def cost(model: VAE, n_samples: int, threads: int | None = None) -> Cost:
    """Two flops for each use of a weight on a real cell, so none for padding: the encoder once and
    the decoder once a draw. Nothing else is counted."""

    def products(node: Node) -> int:
        weight = node.tensors.get("weight", np.empty(0))
        return int((taps(node) >= 0).sum() * weight[0, 0].size if weight.ndim == 4 else weight.size)

    encoder, decoder = (sum(map(products, n)) for n in (model.encoder_nodes, model.decoder_nodes))
    flops = 2 * (encoder + n_samples * decoder)
    return Cost(flops, model.n_features * model.dtype.itemsize, model.dtype.name, threads)


def ours(
    model: VAE, x: Array, n_samples: int, name: str = "vaeber", threads: int | None = None
) -> Entry:
    """As many passes as the peers make, which give no error bar."""
    call = partial(model.elbo, x, n_samples, n_threads=threads, noise="sobol", replicates=1)

    def judge(answer: Any) -> Facts:
        model.elbo(x[:2], min(n_samples, 64), noise="sobol", check=True)
        return rounding_error(answer.elbo_per_point, call(precision="full").elbo_per_point)

    return Entry(name, len(x), just(call), judge)


def beside(model: VAE, x: Array, n_samples: int) -> list[Entry]:
    """vaeber in floats throughout, and at its defaults."""
    full = partial(model.elbo, x, n_samples, noise="sobol", replicates=1, precision="full")
    return [
        Entry(FULL, len(x), just(full), cost=cost(model, n_samples)),
        Entry(_DEFAULT, len(x), just(partial(model.elbo, x)), lambda r: {"passes": r.passes}),
    ]


def rounding_error(values: Any, exact: Any) -> Facts:
    errors = np.asarray(values, np.float64) - exact
    return {_ERROR: float(np.sqrt(np.mean(errors**2))), "largest": float(abs(errors).max())}


def _low_precision(model: VAE, x: Array, n_samples: int) -> Iterator[Entry]:
    """On points that are fixed in advance, so that their errors are from rounding alone."""
    weights, formula = neural.weights_of(model), neural.elbo(n_samples)
    weights["eps"] = normal_rows(n_samples, model.latent_dim).astype(np.float32)
    exact = cache(lambda: formula(NumpyOps(0), weights, x.astype(np.float64))[0])
    for name, prepare, needs in peers(low_precision.LIBRARIES, formula, weights, x, n_samples):
        yield Entry(name, len(x), prepare, lambda a: rounding_error(a[0], exact()), _LOW, needs)


def peers(
    libraries: Libraries, formula: Formula, weights: Weights, x: Array, n_samples: int
) -> Iterator[tuple[str, Callable[[], Any], tuple[str, ...]]]:
    """Each library's name, `Entry.prepare` and `Entry.needs`."""
    width = n_samples * max(len(array) for array in weights.values() if array.ndim == 1)
    sizes = chunk_sizes(
        len(x), [max(_FEWEST_DRAWS / n_samples, cells / width) for cells in _CHUNK_CELLS]
    )
    for name, library in libraries.items():
        yield name, partial(library.run, formula, weights, x, sizes), library.needs


def contest(model: VAE, x: Array, n_samples: int, libraries: Libraries) -> list[Entry]:
    """vaeber and these libraries on the ELBO."""
    judge = noise_judge(lambda **noise: model.elbo(x[:64], n_samples, **noise).elbo_per_point)
    rivals = peers(libraries, neural.elbo(n_samples), neural.weights_of(model), x, n_samples)
    return [
        ours(model, x, n_samples),
        *(Entry(name, len(x), prepare, judge, "peer", needs) for name, prepare, needs in rivals),
    ]


def noise_judge(estimate: Callable[..., Array]) -> Callable[[Any], None]:
    runs = cache(lambda: [estimate(seed=seed, noise="random") for seed in range(12)])
    return lambda answer: require_another_run(answer[0], runs())
