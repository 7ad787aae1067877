"""Neural evaluation in float32, from rows to per-row values."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from typing import Any

import numpy as np

from benchmarks.peers import evaluators, neural
from benchmarks.peers.libraries import LIBRARIES, Formula, Weights, chunk_sizes
from benchmarks.suite.inputs import FREY, MNIST, Array, Inputs, binary_rows, random_model
from benchmarks.suite.judges import require_another_run
from benchmarks.suite.workload import PEAK_SHARE, Cost, Entry, Workload, just, speedup
from vaeber import VAE
from vaeber.model.ops import Node
from vaeber.model.ops.windows import taps

_CHUNK_CELLS = (2**18, 2**20, 2**22, 2**24)
_FEWEST_DRAWS = 128  # Smaller chunks would spend their time reading weights.
_DRAWS_FOR_A_SHARE = 64
_K, _K_PIECE = 5000, 1000


def workloads(inputs: Inputs) -> Iterator[Workload]:
    mnist, digits = inputs.model(MNIST), inputs.rows(MNIST)
    faces = np.resize(inputs.rows(FREY), (inputs.size(480), 560))
    table = binary_rows(inputs.size(10_240), 32)
    tuned = [speedup(), PEAK_SHARE]
    for name, model, x, n_samples, figures in (
        ("MNIST 784-500-20", mnist, digits[: inputs.size(240)], 64, tuned),
        ("MNIST 784-500-20", mnist, digits[: inputs.size(5000)], 1, [speedup()]),
        ("Frey Face 560-200-10", inputs.model(FREY), faces, 64, [speedup()]),
        ("tabular 32-64-8", random_model(32, 64, 8), table, 64, [speedup()]),
    ):
        entries = contest(model, x, n_samples, LIBRARIES)
        yield Workload(f"ELBO, {name}, L = {n_samples}", entries, figures, headline=True)
    yield _log_likelihood(mnist, digits[: inputs.size(4)])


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
    def judge(_: Any) -> None:
        model.elbo(x[:2], min(n_samples, 64), noise="sobol", check=True)

    # As many passes as the peers make, which give no error bar.
    call = partial(model.elbo, x, n_samples, n_threads=threads, noise="sobol", replicates=1)
    # The encoder skips zeros, so where it matters, its flops would count work that is never done.
    work = cost(model, n_samples, threads) if n_samples >= _DRAWS_FOR_A_SHARE else None
    return Entry(name, len(x), just(call), judge, cost=work)


def peers(
    names: Iterable[str], formula: Formula, weights: Weights, x: Array, n_samples: int
) -> Iterator[tuple[str, Callable[[], Any], tuple[str, ...]]]:
    """Each library's name, `Entry.prepare` and `Entry.needs`."""
    width = n_samples * max(len(array) for array in weights.values() if array.ndim == 1)
    sizes = chunk_sizes(
        len(x), [max(_FEWEST_DRAWS / n_samples, cells / width) for cells in _CHUNK_CELLS]
    )
    for name in names:
        yield name, partial(LIBRARIES[name].run, formula, weights, x, sizes), LIBRARIES[name].needs


def contest(model: VAE, x: Array, n_samples: int, names: Iterable[str]) -> list[Entry]:
    """vaeber and the named libraries on the ELBO."""
    judge = noise_judge(lambda **noise: model.elbo(x[:64], n_samples, **noise).elbo_per_point)
    rivals = peers(names, neural.elbo(n_samples), neural.weights_of(model), x, n_samples)
    return [
        ours(model, x, n_samples),
        *(Entry(name, len(x), prepare, judge, "peer", needs) for name, prepare, needs in rivals),
    ]


def noise_judge(estimate: Callable[..., Array]) -> Callable[[Any], None]:
    runs = cache(lambda: [estimate(seed=seed, noise="random") for seed in range(12)])
    return lambda answer: require_another_run(answer[0], runs())


def _log_likelihood(model: VAE, x: Array) -> Workload:
    """Peers are faster on pieces of a row's draws, which stay in cache, so they get pieces."""
    n, pieces = len(x), _K // _K_PIECE
    warnings.filterwarnings("ignore", "the log-likelihood of")
    run = partial(model.log_likelihood, x, _K, proposal="encoder")
    judge = noise_judge(lambda **noise: run(**noise).log_likelihood_per_point)

    def judge_pieces(answer: Any) -> None:
        estimates = np.asarray(answer[0], np.float64).reshape(n, pieces)
        judge([np.logaddexp.reduce(estimates, axis=1) - np.log(pieces)])

    formula, weights = neural.log_likelihood(_K_PIECE), neural.weights_of(model)
    rivals = peers(LIBRARIES, formula, weights, x.repeat(pieces, axis=0), _K_PIECE)
    entries = [
        Entry("vaeber", n, just(run), cost=cost(model, _K)),
        *(Entry(name, n, prepare, judge_pieces, "peer", needs) for name, prepare, needs in rivals),
        *(
            Entry(name, n, partial(other, model, x, _K), judge, "evaluator", (name.lower(),))
            for name, other in {
                "Pyro": evaluators.run_pyro,
                "pythae": evaluators.run_pythae,
            }.items()
        ),
    ]
    figures = [speedup(), speedup("Pyro"), speedup("pythae")]
    return Workload(f"Log-likelihood, MNIST 784-500-20, K = {_K:,}", entries, figures, True)
