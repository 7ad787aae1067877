"""The error bound that each vector function states in csrc/simd, against mpmath."""

from functools import cache

import mpmath as mp
import numpy as np
import pytest

from vaeber import VAE, Dense, Gaussian

DTYPES = [np.float32, np.float64]


def quantile(p):
    if p > 0.5:
        return -quantile(1 - p)
    z = -mp.sqrt(-2 * mp.log(2 * p))
    for _ in range(9):  # Newton's method on log Phi, which is concave
        cdf = mp.ncdf(z)
        z -= mp.log(cdf / p) * cdf / mp.npdf(z)
    return z


def sigmoid(u):
    return 1 / (1 + mp.exp(-u))


def cubic(u):
    return mp.sqrt(2 / mp.pi) * (u + mp.mpf("0.044715") * u**3)


EXACT = {
    "exp": mp.exp,
    "expm1": mp.expm1,
    "exp_excess": lambda x: x * x / 2 * mp.hyp1f1(1, 3, x),
    "log": mp.log,
    "log1p": mp.log1p,
    "stirling_error": lambda a: mp.loggamma(a) - (a - 0.5) * mp.log(a) + a - mp.log(2 * mp.pi) / 2,
    "ndtri": quantile,
    "tanh": mp.tanh,
    "sigmoid": sigmoid,
    "softplus": lambda u: mp.log1p(mp.exp(u)),
    "elu": lambda u: u if u > 0 else mp.expm1(u),
    "silu": lambda u: u * sigmoid(u),
    "gelu": lambda u: u * mp.ncdf(u),
    "gelu_tanh": lambda u: u * sigmoid(2 * cubic(u)),
}


def arguments(name, dtype):
    random, info = np.random.default_rng(0), np.finfo(dtype)
    top = float(np.log(info.max)) - 1e-3

    def log_uniform(low, high, count=300):
        return np.exp(random.uniform(np.log(float(low)), np.log(float(high)), count))

    if name == "ndtri":
        edges = np.outer([0.075, 0.925, np.exp(-25), 0.5], [1 - info.eps, 1, 1 + info.eps]).ravel()
        tails = [log_uniform(info.smallest_subnormal, 0.1, 80), log_uniform(1e-12, 0.1, 80)]
        ends = [info.smallest_subnormal, info.tiny, 1 - info.epsneg]
        return np.hstack(
            [random.random(200), *tails, 1 - log_uniform(info.eps, 0.1, 40), edges, ends]
        )
    if name == "log":
        return np.hstack([log_uniform(info.tiny, info.max), random.uniform(0.5, 2, 600)])
    if name == "log1p":
        return np.hstack([log_uniform(1e-30, 2.0**100), random.uniform(-0.5, 4, 600)])
    if name == "stirling_error":
        return np.hstack([log_uniform(1e-35, 1e9), random.uniform(0, 12, 600)])
    small = log_uniform(1e-15, 1) * random.choice([-1, 1], 300)
    return np.hstack([small, *(random.uniform(-size, size, 300) for size in (1, 4, 14, top))])


@cache
def reference(name, dtype):
    x = arguments(name, dtype).astype(dtype)
    with mp.workdps(40):
        exact = [EXACT[name](mp.mpf(float(value))) for value in x]
        high = np.array(exact, float)
        low = np.array([value - float(value) for value in exact], float)
    # Well clear of the denormals, which the networks flush to zero.
    normal = np.abs(high) > float(np.finfo(dtype).tiny) * 1e4
    return x[normal], high[normal], low[normal]


def errors(got, high, low):
    """Relative errors in units of the dtype's epsilon."""
    return np.abs((got - high - low) / high) / np.finfo(got.dtype).eps


def activate(native, name, u):
    layer = Dense(np.ones((1, 1), u.dtype), None, name, alpha=1)
    return native.engine(VAE(None, [layer], Gaussian(1))).decode(u[:, None], 1)[0][:, 0]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("name", "bound"),
    [("exp", 1.5), ("expm1", 2.5), ("exp_excess", 12), ("log", 1.5), ("log1p", 1.5), ("ndtri", 4)],
)
def test_elementary_functions(native, name, bound, dtype):
    x, *exact = reference(name, dtype)
    assert errors(native.apply(name, x, 1), *exact).max() <= bound


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("name", "bound"),
    [
        ("tanh", lambda u: 3.5),
        ("sigmoid", lambda u: 3),
        ("softplus", lambda u: 3),
        ("elu", lambda u: 2.5),
        ("silu", lambda u: 3.5),
        ("gelu", lambda u: 5 + (u < 0) * u * u / 2),
        ("gelu_tanh", lambda u: 4 + (u < 0) * 4 * np.abs(0.8 * (u + 0.045 * u**3))),
    ],
)
def test_activations(native, name, bound, dtype):
    u, *exact = reference(name, dtype)
    assert (errors(activate(native, name, u), *exact) / bound(u.astype(float))).max() <= 1


@pytest.mark.parametrize("dtype", DTYPES)
def test_stirling_error(native, dtype):
    a, high, low = reference("stirling_error", dtype)
    error = np.abs(native.apply("stirling_error", a, 1) - high - low)
    assert (error / (1 + high)).max() <= 16 * np.finfo(dtype).eps


def test_python_ndtri():
    from vaeber.backends.python.normal import ndtri

    p, *exact = reference("ndtri", np.float64)
    assert errors(ndtri(p), *exact).max() <= 4


@pytest.mark.parametrize("dtype", DTYPES)
def test_limits(native, dtype):
    x = np.array([-np.inf, -1e30, -800, 0, 800, 1e30, np.inf, np.nan], dtype)
    inf, nan = np.inf, np.nan
    np.testing.assert_equal(native.apply("exp", x, 1), [0, 0, 0, 1, inf, inf, inf, nan])
    np.testing.assert_equal(native.apply("expm1", x, 1), [-1, -1, -1, 0, inf, inf, inf, nan])
    np.testing.assert_equal(
        native.apply("exp_excess", x, 1)[:6], np.array([inf, 1e30, 799, 0, inf, inf], dtype)
    )
    np.testing.assert_equal(activate(native, "tanh", x), [-1, -1, -1, 0, 1, 1, 1, nan])
    for name in ("relu", "softplus", "silu", "gelu", "gelu_tanh"):
        np.testing.assert_equal(
            activate(native, name, x)[[1, 2, 4, 5, 7]] + 0, [0, 0, *x[4:6], nan]
        )
