"""`Vaeber` in float64 at L = 64, against the collapsed sum, the literal sum and morie."""

from collections.abc import Iterable, Iterator
from functools import cache, partial
from typing import Any

import numpy as np
import scipy.special

import vaeber
from benchmarks.peers import linear
from benchmarks.peers.libraries import LIBRARIES, Formula, Library, chunk_sizes
from benchmarks.peers.numba_linear import run_numba
from benchmarks.suite.inputs import Array, Inputs, normal_rows
from benchmarks.suite.judges import require_close
from benchmarks.suite.workload import PEAK_SHARE, Cost, Entry, Variants, Workload, just, speedup

_DRAWS = 64
PEERS = LIBRARIES | {"Numba": Library(run_numba, ("numba",))}
_UNCOMPILED = ("NumPy", "PyTorch", "JAX", "Numba")
"""The peers that need no C++ compiler run for each shape."""


def workloads(inputs: Inputs) -> Iterator[Workload]:
    x = inputs.mnist()[: inputs.size(10_000)] / 255
    yield Workload(
        f"Vaeber, MNIST {len(x):,} x 784, m = 20",
        [
            ours(x, 20),
            *(ours(x, 20, f"vaeber, {n} thread{'s' * (n > 1)}", n) for n in (1, 2)),
            *_all_peers(x, 20, literal_rows=inputs.size(1000), morie_rows=inputs.size(100)),
        ],
        [
            speedup(),
            speedup("literal sum"),
            speedup("morie"),
            speedup("vaeber, 1 thread", of="vaeber, 2 threads"),
            PEAK_SHARE,
        ],
        headline=True,
    )
    x = normal_rows(inputs.size(1_000_000), 16)
    yield Workload(
        f"Vaeber, {len(x):,} x 16, m = 2",
        [
            ours(x, 2),
            Entry("vae_elbo", len(x), just(partial(vaeber.vae_elbo, x))),
            *_all_peers(x, 2, literal_rows=inputs.size(20_000), morie_rows=inputs.size(2000)),
        ],
        [speedup(), speedup("literal sum"), speedup("morie", of="vae_elbo")],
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
        headline=True,
    )


def ours(
    x: Array, m: int, name: str = "vaeber", threads: int | None = None, **options: Any
) -> Entry:
    """A row is 8 d m flops: 2 d m for each of mu, logvar, and the two residuals."""
    n, d = x.shape
    call = partial(vaeber.Vaeber, x, latent_dim=m, n_threads=threads, **options)
    products = 2 if "encoder" in options else 4
    cost = Cost(2 * products * d * m, d * x.itemsize + 8 * (2 * m + 3), "float64", threads)
    return Entry(name, n, just(call), cost=cost)


def given_model(n: int, d: int, m: int) -> dict[str, Any]:
    """A posterior and a decoder, as arguments of `Vaeber`."""
    mu, logvar = normal_rows(2 * n, m).reshape(2, n, m)
    decoder = {"W": normal_rows(m, d) / m**0.5, "b": np.ones(d)}
    return {"encoder": {"mu": mu, "logvar": logvar}, "decoder": decoder}


def peers(
    x: Array, m: int, names: Iterable[str], formula: Formula = linear.collapsed, **given: Any
) -> list[Entry]:
    (n, d), literal = x.shape, formula is linear.literal
    expected = cache(partial(vaeber.Vaeber, x, latent_dim=m, **given))

    def prepare(name: str) -> Variants:
        if given:
            weights = linear.decoder_and_draws(d, m, _DRAWS) | given["encoder"] | given["decoder"]
            return PEERS[name].run(formula, weights, x, [n])
        width = max(d, m) * (_DRAWS if literal else 1)
        cells = (2**12, 2**13, 2**14, 2**15) if name == "Numba" else (2**14, 2**17, 2**20, 2**23)
        fewest = 1 if literal else m / 4  # Fewer rows would spend their time reading weights.
        sizes = chunk_sizes(n, [max(fewest, count / width) for count in cells])
        return PEERS[name].run(formula, linear.default_model(d, m, _DRAWS), x, sizes)

    def judge(answer: Any) -> None:
        mu, logvar, kl, recon, analytic, elbo = map(np.asarray, answer)
        found = {"mu": mu, "logvar": logvar, "recon_analytic": analytic.mean()}
        found |= {"kl_per_point": kl, "recon_per_point": recon, "elbo_per_point": elbo}
        for key, values in found.items():
            require_close(values, expected()[key])

    suffix, role = (", literal", "literal sum") if literal else ("", "peer")
    return [
        Entry(name + suffix, n, partial(prepare, name), judge, role, PEERS[name].needs)
        for name in names
    ]


def _all_peers(x: Array, m: int, literal_rows: int, morie_rows: int) -> list[Entry]:
    return [
        *peers(x, m, PEERS),
        *peers(x[:literal_rows], m, _UNCOMPILED, linear.literal),
        _morie(x[:morie_rows], m, once=True),
    ]


def _morie(x: Array, m: int, once: bool = False) -> Entry:
    def prepare() -> Variants:
        from morie.fn import vae_elbo

        return {"one thread": partial(vae_elbo, x.tolist(), latent_dim=m)}

    def judge(answer: Any) -> None:
        expected = vaeber.Vaeber(x, latent_dim=m, stream="interleaved")
        require_close(answer["elbo_per_point"], expected.elbo_per_point)

    return Entry("morie", len(x), prepare, judge, "incumbent", ("morie",), once=once)
