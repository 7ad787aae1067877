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


@pytest.mark.parametrize("d", [63, 64, 65, 255, 256, 257, 513, 4097, 20_000])
def test_rows_wider_than_a_strip(native, d):
    assert_backends_agree(problem(5, d, 3, d // 3) | {"n_samples": 3})


@pytest.mark.parametrize(
    ("m", "draws"), [(2, 257), (3, 140_001), (40, 14_000), (1025, 5), (21_201, 3)]
)
def test_many_draws_or_latents(native, m, draws):
    assert_backends_agree(problem(2, 2, m, 2) | {"n_samples": draws, "skip": 3})


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("shape", [(3001, 40, 9), (171, 2100, 70)])
def test_bits_do_not_depend_on_threads_or_splits(native, seed, shape):
    arguments = problem(*shape, seed) | {"n_samples": 5000}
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


@pytest.mark.parametrize("offset", [0, 30, 1e8])
def test_wide_rows_keep_their_digits_however_well_they_are_fitted(native, offset):
    """Rows whose expanded square would cancel lie among rows whose square would not."""
    random, n, d, m = np.random.default_rng(0), 60, 300, 4
    mu, weights = (np.round(random.normal(size=shape) * 64) / 64 for shape in [(n, m), (m, d)])
    x = mu @ weights + offset + np.logspace(-4, 1, n)[:, None] * random.normal(size=(n, d))
    model = {"mu": mu, "logvar": np.full((n, m), -200.0), "W": weights, "b": np.full(d, offset)}
    got, expected = (
        Vaeber(x, model, model, decoder_scale=1e-7, backend=name) for name in ("native", "python")
    )
    np.testing.assert_allclose(got.recon_per_point, expected.recon_per_point, rtol=1e-12)


@pytest.mark.parametrize("offset", [0, 30, 1e8])
def test_the_default_encoder_beside_an_offset(native, offset):
    """The offset lies where the encoder does not see it."""
    random, d, m = np.random.default_rng(0), 300, 4
    seen = np.hstack([linear.default_matrix(first, d, m) for first in (0, d * m)])
    bias = offset * np.linalg.svd(seen)[0][:, -1] * d**0.5
    x, decoder = bias + random.normal(size=(9, d)), {"W": random.normal(size=(m, d)), "b": bias}
    result = Vaeber(x, decoder=decoder, latent_dim=m)
    expected = Vaeber(x, result, decoder, backend="python")
    np.testing.assert_allclose(result.recon_per_point, expected.recon_per_point, rtol=1e-12)


def test_blocks_that_take_wide_weights_in_turns(native):
    assert_backends_agree(problem(77, 2100, 70, 0) | {"n_samples": 2})


def test_zero_columns_change_no_bits(native):
    x = np.random.default_rng(0).normal(size=(70, 600))
    x[:40, np.arange(600) % 3 > 0] = x[8:16] = 0
    assert_backends_agree({"x": x, "latent_dim": 5})
    order = np.random.default_rng(0).permutation(70)
    sparse, mixed = (Vaeber(rows, latent_dim=5).elbo_per_point for rows in (x, x[order]))
    assert sparse[order].tolist() == mixed.tolist()


def test_models_that_are_kept_are_told_apart_and_bounded(native, monkeypatch):
    made, prepare = [], native.prepare
    monkeypatch.setattr(native, "prepare", lambda *both: made.append(1) or prepare(*both))
    arguments = problem(3, 40, 2, 2)
    assert Vaeber(**arguments) == Vaeber(**arguments)
    assert len(made) == 1
    for key in "W", "b":
        arguments["decoder"][key].flat[-1] += 1
        assert_backends_agree(arguments)
    for skip in range(6):
        assert_backends_agree({"x": arguments["x"], "skip": skip})
    assert len(native._recent) == 4
    monkeypatch.setattr("vaeber.backends.native._KEPT_BYTES", 5000)
    Vaeber(arguments["x"], skip=9)
    assert len(native._recent) == 1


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
    """The core holds 65,536 partial sums at a time, and at this size each has 32 rows."""
    n, d = 2**21 + 100, 3000
    x = np.lib.stride_tricks.sliding_window_view(np.resize(np.uint8([0, 1, 1]), n + d - 1), d)
    whole, last = (Vaeber(rows, latent_dim=1) for rows in (x, x[-100:]))
    np.testing.assert_array_equal(whole.elbo_per_point[-100:], last.elbo_per_point)
    assert whole.elbo == pytest.approx(whole.elbo_per_point.mean(), rel=1e-12)
