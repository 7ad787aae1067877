"""`Vaeber` in float64 at L = 64, against the same algebra in other libraries, and morie."""

from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import numpy as np
import scipy.special

import vaeber
from benchmarks.peers import linear
from benchmarks.peers.libraries import Library, chunk_sizes, without
from benchmarks.peers.numba_linear import run_numba
from benchmarks.suite.inputs import Array, Inputs, normal_rows
from benchmarks.suite.judges import require_close
from benchmarks.suite.workload import PEAK_SHARE, Cost, Entry, Variants, Workload, just, speedup

_DRAWS = 64
_WIDE = 16  # columns a latent, from which the explicit residuals are always the slower
_PEERS = without("ONNX Runtime") | {"Numba": Library(run_numba, ("numba",))}


def workloads(inputs: Inputs) -> Iterator[Workload]:
    x = inputs.mnist()[: inputs.size(10_000)] / 255
    entries = [ours(x, 20), *peers(x, 20), _morie(x[: inputs.size(50)], 20, once=True)]
    yield Workload("Vaeber, MNIST, m = 20", entries, [speedup(), speedup("morie")], headline=True)
    x = normal_rows(*x.shape)
    entries = [ours(x, 20, counted=True), *peers(x, 20)]
    yield Workload("Vaeber, 784 dense columns, m = 20", entries, [speedup(), PEAK_SHARE], True)
    x = normal_rows(inputs.size(1_000_000), 16)
    yield Workload(
        "Vaeber, 16 columns, m = 2",
        [
            ours(x, 2),
            Entry("vae_elbo", len(x), just(partial(vaeber.vae_elbo, x))),
            *peers(x, 2),
            _morie(x[: inputs.size(2000)], 2, once=True),
        ],
        [speedup(), speedup("morie", of="vae_elbo")],
        headline=True,
    )
    example = [[0.5, 0.3], [-0.2, 1.1]]
    yield Workload(
        "Vaeber, the 2 x 2 example",
        [
            *(
                Entry(name, 2, just(partial(function, example, latent_dim=1)))
                for name, function in {"vaeber": vaeber.Vaeber, "vae_elbo": vaeber.vae_elbo}.items()
            ),
            _morie(np.array(example), 1),
        ],
        [speedup("morie"), speedup("morie", of="vae_elbo")],
    )
    p = np.random.default_rng(0).random(inputs.size(4_000_000))
    quantiles = partial(vaeber.ndtri, p, n_threads=1)
    agrees = partial(require_close, quantiles())
    yield Workload(
        f"ndtri, {len(p):,} uniforms, one thread",
        [
            Entry("vaeber", len(p), just(quantiles)),
            Entry("SciPy", len(p), just(partial(scipy.special.ndtri, p)), agrees, "peer"),
        ],
        [speedup()],
    )


def ours(
    x: Array,
    m: int,
    name: str = "vaeber",
    threads: int | None = None,
    counted: bool = False,
    **options: Any,
) -> Entry:
    """Flops are `counted` where a row takes the one product of 6 d m, and no column is skipped."""
    n, d = x.shape
    call = partial(vaeber.Vaeber, x, latent_dim=m, n_threads=threads, **options)
    cost = Cost(6 * d * m, d * x.itemsize + 8 * (2 * m + 3), "float64", threads)
    return Entry(name, n, just(call), cost=cost if counted else None)


def given_model(n: int, d: int, m: int) -> dict[str, Any]:
    """A posterior and a decoder, as arguments of `Vaeber`."""
    mu, logvar = normal_rows(2 * n, m).reshape(2, n, m)
    decoder = {"W": normal_rows(m, d) / m**0.5, "b": np.ones(d)}
    return {"encoder": {"mu": mu, "logvar": logvar}, "decoder": decoder}


def peers(x: Array, m: int, **given: Any) -> list[Entry]:
    """Each gets the explicit residuals, and the one product where rows are wide enough for it."""
    n, d = x.shape
    expected = cache(partial(vaeber.Vaeber, x, latent_dim=m, **given))
    formulas = [linear.collapsed] * (d < _WIDE * m) + [linear.expanded] * (d > 2 * m)

    def prepare(name: str) -> Variants:
        if given:
            own = linear.decoder_and_draws(d, m, _DRAWS) | given["encoder"] | given["decoder"]
            weights, sizes = linear.with_moments(own), [n]
        else:
            cells = (12, 13, 14, 15) if name == "Numba" else (14, 17, 20, 23)
            # Fewer rows than m / 4 would spend their time reading weights.
            sizes = chunk_sizes(n, [max(m / 4, 2**power / max(d, m)) for power in cells])
            weights = linear.default_model(d, m, _DRAWS)
        return {
            f"{formula.__name__}, {setting}": call
            for formula in formulas
            for setting, call in _PEERS[name].run(formula, weights, x, sizes).items()
        }

    def judge(answer: Any) -> None:
        mu, logvar, kl, recon, analytic, elbo = map(np.asarray, answer)
        found = {"mu": mu, "logvar": logvar, "recon_analytic": analytic.mean()}
        found |= {"kl_per_point": kl, "recon_per_point": recon, "elbo_per_point": elbo}
        for key, values in found.items():
            require_close(values, expected()[key])

    return [
        Entry(name, n, partial(prepare, name), judge, "peer", library.needs)
        for name, library in _PEERS.items()
    ]


def _morie(x: Array, m: int, once: bool = False) -> Entry:
    def prepare() -> Variants:
        from morie.fn import vae_elbo

        return {"one thread": partial(vae_elbo, x.tolist(), latent_dim=m)}

    def judge(answer: Any) -> None:
        expected = vaeber.Vaeber(x, latent_dim=m, stream="interleaved")
        require_close(answer["elbo_per_point"], expected.elbo_per_point)

    return Entry("morie", len(x), prepare, judge, "incumbent", ("morie",), once=once)
