"""The log-likelihood in float32 at equal draws, with the encoder as the proposal."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from benchmarks.groups import convolutional, neural
from benchmarks.peers import evaluators
from benchmarks.peers.libraries import LIBRARIES
from benchmarks.peers.neural import log_likelihood, weights_of
from benchmarks.suite.inputs import FREY, MNIST, Array, Inputs
from benchmarks.suite.workload import Entry, Facts, Workload, just, speedup
from vaeber import VAE

_K, _K_PIECE, _IMAGE_PIECES = 5000, 1000, 6
_EVALUATORS = {"Pyro": evaluators.run_pyro, "pythae": evaluators.run_pythae}


def workloads(inputs: Inputs) -> Iterator[Workload]:
    warnings.filterwarnings("ignore", "the log-likelihood of")
    digits, faces = inputs.rows(MNIST)[: inputs.size(4)], inputs.rows(FREY)[: inputs.size(8)]
    yield _dense("MNIST 784-500-20", inputs.model(MNIST), digits, _EVALUATORS)
    yield _dense("Frey Face 560-200-10", inputs.model(FREY), faces, {})
    for name, model, x in convolutional.models(inputs):
        rows, piece = x[: max(1, len(x) // _IMAGE_PIECES)], convolutional.DRAWS
        rivals = partial(convolutional.peers, model, True)
        entries = _in_pieces(model, rows, _IMAGE_PIECES * piece, piece, rivals)
        yield Workload(f"Log-likelihood, {name}", entries, neural.FIGURES, headline=True)


def _in_pieces(
    model: VAE, x: Array, draws: int, piece: int, rivals: Callable[[Array], Any]
) -> list[Entry]:
    """The log-likelihood. Peers are faster on pieces of a row's draws, which stay in cache, so
    `rivals` gets each row once for each piece."""
    n, pieces = len(x), draws // piece
    run = partial(model.log_likelihood, x, draws, proposal="encoder", replicates=1)
    judge = neural.noise_judge(lambda **noise: run(**noise).log_likelihood_per_point)

    def judge_pieces(answer: Any) -> None:
        estimates = np.asarray(answer[0], np.float64).reshape(n, -1)
        judge([np.logaddexp.reduce(estimates, axis=1) - np.log(estimates.shape[1])])

    def judge_ours(answer: Any) -> Facts:
        full = run(precision="full").log_likelihood_per_point
        return neural.rounding_error(answer.log_likelihood_per_point, full)

    return [
        Entry("vaeber", n, just(run), judge_ours),
        Entry(neural.FULL, n, just(partial(run, precision="full")), cost=neural.cost(model, draws)),
        *(
            Entry(name, n, prepare, judge_pieces, "peer", needs)
            for name, prepare, needs in rivals(x.repeat(pieces, axis=0))
        ),
    ]


def _dense(name: str, model: VAE, x: Array, others: dict[str, Any]) -> Workload:
    formula, weights = log_likelihood(_K_PIECE), weights_of(model)
    rivals = partial(neural.peers, LIBRARIES, formula, weights, n_samples=_K_PIECE)
    entries = _in_pieces(model, x, _K, _K_PIECE, rivals)
    entries += [
        replace(entries[-1], name=other, prepare=partial(run, model, x, _K), role="evaluator",
                needs=(other.lower(),))
        for other, run in others.items()
    ]  # fmt: skip
    return Workload(
        f"Log-likelihood, {name}", entries, [*neural.FIGURES, *map(speedup, others)], True
    )
