"""The collapsed sum in C against the literal sum in Python, and the promises about bits."""

import os

import mpmath as mp
import numpy as np
import pytest

import vaeber
from vaeber import Vaeber
from vaeber.backends.python import linear

PER_ROW = ("mu", "logvar", "elbo_per_point", "kl_per_point", "recon_per_point")


def problem(n, d, m, seed):
    random = np.random.default_rng(seed)
    arguments = {
        "x": random.normal(size=(n, d)),
        "latent_dim": m,
        "n_samples": int(random.choice([1, 2, 7, 64])),
        "decoder_scale": random.uniform(0.1, 3),
        "skip": int(random.choice([0, 17, 10**9, 2**50])),
        "stream": str(random.choice(["sobol", "interleaved"])),
    }
    if seed & 1:
        arguments["encoder"] = dict(
            zip(("mu", "logvar"), random.normal(size=(2, n, m)), strict=True)
        )
    if seed & 2:
        arguments["decoder"] = {"W": random.normal(size=(m, d)), "b": random.normal(size=d)}
    return arguments


def assert_backends_agree(arguments):
    got, expected = (Vaeber(**arguments, backend=name) for name in ("native", "python"))
    for key in (*PER_ROW, "kl", "recon", "recon_analytic"):
        np.testing.assert_allclose(got[key], expected[key], rtol=1e-11, atol=1e-11, err_msg=key)


@pytest.mark.parametrize("seed", range(40))
def test_sizes_around_each_tile(native, seed):
    random = np.random.default_rng([1, seed])
    n = random.choice([1, 3, 4, 5, 8, 15, 16, 17, 31, 32, 33, 70])
    d = random.choice([1, 2, 5, 6, 7, 8, 9, 12, 16, 29])
    m = random.choice([1, 2, 3, 4, 5, 6, 7, 8, 9, 31, 32, 33, 47, 48, 49])
    assert_backends_agree(problem(n, d, int(m), seed))


@pytest.mark.parametrize("d", [1023, 1024, 1025, 4097, 8193])
def test_rows_wider_than_a_strip(native, d):
    assert_backends_agree(problem(5, d, 3, d // 3) | {"n_samples": 3})


@pytest.mark.parametrize(
    ("m", "draws"), [(2, 257), (3, 140_001), (40, 14_000), (1025, 5), (21_201, 3)]
)
def test_many_draws_or_latents(native, m, draws):
    assert_backends_agree(problem(2, 2, m, 2) | {"n_samples": draws, "skip": 3})


@pytest.mark.parametrize("seed", range(4))
def test_bits_do_not_depend_on_threads_or_splits(native, seed):
    arguments = problem(3001, 40, 9, seed) | {"n_samples": 5000}
    whole = Vaeber(**arguments, n_threads=1)
    assert all(Vaeber(**arguments, n_threads=threads) == whole for threads in (2, 5))
    for rows in (slice(7, 8), slice(100, 133), slice(None, None, -3)):
        part = arguments | {"x": arguments["x"][rows]}
        if "encoder" in part:
            part["encoder"] = {key: values[rows] for key, values in part["encoder"].items()}
        result = Vaeber(**part)
        for key in PER_ROW:
            np.testing.assert_array_equal(result[key], whole[key][rows])


def test_a_shared_offset_costs_no_digits(backend):
    arguments = problem(9, 6, 2, 3)
    x, decoder = np.round(arguments["x"] * 64) / 64, arguments["decoder"]
    near, far = (
        Vaeber(**arguments | {"x": x + b, "decoder": decoder | {"b": [b] * 6}}, backend=backend)
        for b in (0, 1e8)
    )
    np.testing.assert_allclose(far.recon_per_point, near.recon_per_point, rtol=1e-14)


def test_kl_is_accurate_for_any_logvar(backend):
    sizes = np.append(np.geomspace(1e-140, 700, 150), np.geomspace(1e-3, 2, 150))
    logvar = np.concatenate([sizes, -sizes, [1e-9]])
    zeros = np.zeros(len(logvar))
    kl = Vaeber(zeros, {"mu": zeros, "logvar": logvar}, backend=backend).kl_per_point
    with mp.workdps(320):
        exact = [float((mp.expm1(v) - v) / 2) for v in logvar.tolist()]
    np.testing.assert_allclose(kl, exact, rtol=1e-13)


@pytest.mark.parametrize("scale", [1e160, 1e-160, 1e300, 1e-300])
def test_extreme_scales_give_the_finite_value(backend, scale):
    model = {"mu": [1], "logvar": [0], "W": [[scale]], "b": [0]}
    result = Vaeber([3 * scale], model, model, decoder_scale=scale, backend=backend)
    expected = -np.log(2 * np.pi) / 2 - np.log(scale) - (4 + 1) / 2
    assert result.recon_analytic == pytest.approx(expected, rel=1e-14)
    assert result.recon == pytest.approx(expected, abs=0.2)


@pytest.mark.native
def test_check_passes_and_can_fail(monkeypatch):
    arguments = problem(100, 5, 3, 1)
    assert Vaeber(**arguments, check=True) == Vaeber(**arguments)
    monkeypatch.setattr(linear, "LOG_2PI", linear.LOG_2PI + 1e-6)
    with pytest.raises(vaeber.BackendMismatchError, match="of row 0"):
        Vaeber(**arguments, check=True)


@pytest.mark.native
@pytest.mark.skipif("asan" in os.environ.get("LD_PRELOAD", ""), reason="too slow when sanitized")
def test_more_tasks_than_one_wave_holds():
    """The core sums 65,536 tasks at a time, and at this size a task has 32 rows."""
    n, d = 2**21 + 100, 3000
    x = np.lib.stride_tricks.sliding_window_view(np.resize(np.uint8([0, 1, 1]), n + d - 1), d)
    whole, last = (Vaeber(rows, latent_dim=1) for rows in (x, x[-100:]))
    np.testing.assert_array_equal(whole.elbo_per_point[-100:], last.elbo_per_point)
    assert whole.elbo == pytest.approx(whole.elbo_per_point.mean(), rel=1e-12)
