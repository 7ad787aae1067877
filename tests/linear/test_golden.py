"""Stored outputs of morie 1.5.1, and morie itself where it is installed."""

import json
from pathlib import Path

import numpy as np
import pytest

from vaeber import Vaeber, vae_elbo

CASES = json.loads((Path(__file__).parents[1] / "data" / "vaeber.json").read_text())
golden = pytest.mark.parametrize("case", CASES, ids=[case["name"] for case in CASES])


def assert_matches(result, expected):
    assert list(result) == list(expected)
    for key in expected.keys() - {"method"}:
        np.testing.assert_allclose(result[key], expected[key], rtol=1e-12, atol=1e-13, err_msg=key)


def assert_golden(case, backend):
    expected = case["interleaved"]
    assert_matches(Vaeber(**case["args"], stream="interleaved", backend=backend), expected)
    sobol = Vaeber(**case["args"], backend=backend)
    wanted = {key: expected[key] for key in ("kl", "mu", "logvar", "elbo_analytic")}
    wanted["recon_per_point"] = case["sobol_recon_per_point"]
    assert_matches({key: sobol[key] for key in wanted}, wanted)


@golden
def test_every_instruction_set(native, case):
    assert_golden(case, "native")


@golden
def test_python_backend(case):
    assert_golden(case, "python")


def test_the_r_manuals_example(backend):
    result = Vaeber([[0.5, 0.3], [-0.2, 1.1]], latent_dim=1, backend=backend)
    assert result.kl == pytest.approx(0.07511324, abs=5e-9)


@pytest.mark.parametrize("seed", range(8))
def test_live_parity_with_morie(seed):
    incumbent = pytest.importorskip("morie.fn").vae_elbo
    random = np.random.default_rng(seed)
    n, d, m, draws, skip = random.integers(1, [9, 12, 7, 40, 500]).tolist()
    encoder = {key: random.normal(size=(n, m)).tolist() for key in ("mu", "logvar")}
    decoder = {"W": random.normal(size=(m, d)).tolist(), "b": random.normal(size=d).tolist()}
    x = random.normal(size=(n, d)).tolist()
    args = x, encoder if seed & 1 else None, decoder if seed & 2 else None, m, draws, 0.7, skip
    assert_matches(vae_elbo(*args, stream="interleaved"), dict(incumbent(*args)))
