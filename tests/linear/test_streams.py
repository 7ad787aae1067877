import numpy as np
import pytest
from scipy import special
from scipy.stats import qmc

import vaeber
from vaeber import Vaeber
from vaeber.backends.python.normal import sobol_words


def radical_inverse(index):
    return int(f"{index:052b}"[::-1], 2) / 2**52


def test_ndtri_matches_scipy_at_every_length(backend):
    p = np.random.default_rng(0).random(30_000)
    whole = vaeber.ndtri(p, backend=backend, n_threads=2)
    np.testing.assert_allclose(whole, special.ndtri(p), rtol=3e-15)
    for length in range(20):
        np.testing.assert_array_equal(
            vaeber.ndtri(p[1:][:length], backend=backend), whole[1:][:length]
        )


def test_ndtri_edges_and_shapes(backend):
    edges = [[0, 1, 0.5, -0.0], [-0.1, 1.1, np.nan, np.inf]]
    expected = [[-np.inf, np.inf, 0, -np.inf], [np.nan] * 4]
    np.testing.assert_array_equal(vaeber.ndtri(edges, backend=backend), expected)
    scalar = vaeber.ndtri(0.975, backend=backend)
    assert isinstance(scalar, float)
    assert scalar == pytest.approx(1.959963984540054, rel=1e-15)
    with pytest.raises(TypeError, match="p must"):
        vaeber.ndtri("0.5")


@pytest.mark.parametrize("skip", [0, 5, 10**9, 2**50])
def test_normal_stream(backend, skip):
    expected = special.ndtri([radical_inverse(skip + t + 1) for t in range(37)])
    np.testing.assert_allclose(
        vaeber.normal_stream(37, skip, backend=backend), expected, rtol=3e-15
    )


@pytest.mark.parametrize(("dimensions", "points"), [(1111, 512), (21_201, 32)])
def test_sobol_points_match_scipy(dimensions, points):
    index = np.arange(points)
    ours = sobol_words(index ^ index >> 1, dimensions) / 2**52  # SciPy emits Gray-code order
    np.testing.assert_array_equal(ours, qmc.Sobol(dimensions, scramble=False).random(points))


def test_far_sobol_points_match_scipy():
    index = np.array([3 * 2**20 + 12_345])
    theirs = qmc.Sobol(30, scramble=False).fast_forward(int(index[0])).random(1)
    np.testing.assert_array_equal(sobol_words(index ^ index >> 1, 30) / 2**52, theirs)


@pytest.mark.native
@pytest.mark.parametrize("m", [1, 2, 3, 4, 8, 20, 64])
def test_the_estimate_converges(m):
    x = np.random.default_rng(m).normal(size=(50, 12))
    coarse, fine = (Vaeber(x, latent_dim=m, n_samples=count) for count in (2**16, 2**20))
    assert coarse.mc_error < 0.003 * abs(coarse.recon_analytic)
    assert fine.mc_error < coarse.mc_error


def test_only_the_sobol_stream_finds_the_bound(backend):
    model = {"mu": [[0, 0]], "logvar": [[0, 0]], "W": np.eye(2), "b": [0, 0]}
    sobol, interleaved = (
        Vaeber([[1, -1]], model, model, n_samples=4096, stream=stream, backend=backend)
        for stream in ("sobol", "interleaved")
    )
    assert sobol.elbo_analytic == pytest.approx(-2 - np.log(2 * np.pi))
    assert sobol.elbo == pytest.approx(-3.8375, abs=1e-4)
    assert interleaved.elbo == pytest.approx(-2.242, abs=1e-3)


def test_the_streams_agree_at_one_latent(backend):
    x = np.random.default_rng(0).normal(size=(5, 3))
    sobol, interleaved = (
        Vaeber(x, latent_dim=1, stream=stream, backend=backend).elbo_per_point
        for stream in ("sobol", "interleaved")
    )
    np.testing.assert_array_equal(sobol, interleaved)
