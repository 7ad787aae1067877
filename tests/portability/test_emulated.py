"""The C core on another CPU, against the golden values and the Python backend.

VAEBER_HARNESS is the command that runs harness.c there, and VAEBER_HARNESS_ISA the instruction set
that it must choose. .ci/run builds it, and runs it under qemu.
"""

import io
import json
import os
import shlex
import subprocess
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from builders import random_model, random_rows
from graphs import random_graph

from vaeber import Prior, backends
from vaeber.backends import radii, sobol
from vaeber.backends.planner import plan
from vaeber.backends.protocol import Objective, Optimizer, Rule, Schedule
from vaeber.linear.arguments import linear_model, posterior_tables
from vaeber.model.layers import ACTIVATIONS

pytestmark = pytest.mark.skipif("VAEBER_HARNESS" not in os.environ, reason="needs VAEBER_HARNESS")
CASES = json.loads((Path(__file__).parents[1] / "data" / "vaeber.json").read_text())


def run(job, dtype, x, *values):
    """The harness's output arrays, as bytes. Numbers and lists travel as doubles."""
    blobs = [
        b"" if value is None else np.asarray(value, getattr(value, "dtype", float)).tobytes()
        for value in (*x.shape, x, *values)
    ]
    done = subprocess.run(
        [*shlex.split(os.environ["VAEBER_HARNESS"]), job, dtype],
        input=b"".join(len(blob).to_bytes(8, "little") + blob for blob in blobs),
        capture_output=True,
        check=True,
    )
    assert done.stderr.decode().splitlines()[-1] == os.environ["VAEBER_HARNESS_ISA"]
    output = io.BytesIO(done.stdout)
    return list(iter(lambda: output.read(int.from_bytes(output.read(8), "little")), b""))


@pytest.mark.parametrize("stream", ["interleaved", "sobol"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_golden_values(case, stream):
    expected = case["interleaved"]
    options = {"latent_dim": 2, "n_samples": 64, "decoder_scale": 1, "skip": 0, "decoder": None}
    options |= case["args"]
    n, d = expected["n"], expected["d"]
    x, encoder = np.reshape(options.pop("x"), (n, d)).astype(float), options.pop("encoder", None)
    given = posterior_tables(encoder) if encoder else []
    model = linear_model(d, given, stream=stream, **options)
    posterior = [table.whole().astype(float) for table in given] or np.zeros((2, n, model.m))
    directions = sobol.directions(model.m) if stream == "sobol" else None
    got = run("linear", "float64", x, *model[1:5], *model[6:], directions, *posterior)
    recon = case["sobol_recon_per_point"] if stream == "sobol" else expected["recon_per_point"]
    wanted = (
        np.ravel(expected["mu"]),
        expected["kl_per_point"],
        recon,
        n * expected["recon_analytic"],
    )
    for blob, values in zip(got, wanted, strict=True):
        np.testing.assert_allclose(np.frombuffer(blob), values, rtol=1e-12, atol=1e-13)


@cache
def layout(dtype):
    return np.frombuffer(run("layout", dtype, np.ones((1, 1)))[0], np.int64).tolist()


def run_model(model, x, gradients):
    dtype, m = model.dtype.name, model.latent_dim
    *arrays, weights = plan(model, gradients, *layout(dtype), backends.select("native").find_kernel)
    theta = model.flatten() if weights is None else weights
    constants = bool(gradients), model.log_constant, sobol.directions(m), theta.nbytes
    factors = np.tile(np.eye(m, dtype=dtype) / 4, (len(x), 1, 1, 1))
    arrays = [np.frombuffer(each, np.uint8) for each in arrays]
    return run(
        "neural", dtype, x, *arrays, *constants, theta, radii.log_radius(m + 2), factors
    ), factors


@pytest.mark.parametrize("seed", range(60))
def test_every_op_and_family(seed):
    model, x = random_graph(seed, prior=Prior())
    (scores, *_), _ = run_model(model, x.astype(float), None)
    expected = model.log_likelihood(x, 20, 7, backend="python", proposal="encoder")
    np.testing.assert_allclose(np.frombuffer(scores), expected.log_likelihood_per_point, 1e-10)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_neural_kernels(activation, dtype):
    bernoulli = ACTIVATIONS.index(activation) % 2
    likelihood = "bernoulli" if bernoulli else "head"
    model = random_model(261, (35,), 5, likelihood, activation=activation, dtype=dtype)
    x = random_rows(model, 23)
    (scores, bounds, centres, trained), factors = run_model(model, x, "parameters")

    tolerance = 1e-4 if dtype == "float32" else 1e-11
    expected = model.log_likelihood(x, 20, 7, backend="python", proposal="encoder")
    np.testing.assert_allclose(np.frombuffer(scores), expected.log_likelihood_per_point, tolerance)
    expected = model.elbo(x, 21, 7, backend="python")
    np.testing.assert_allclose(np.frombuffer(bounds), expected.elbo_per_point, tolerance)
    mu = model.encode(x, backend="python")[0][:, None]
    fits = backends.engine(model, "python").fit(x, mu, factors, 7, 0)
    assert np.median(np.abs(np.frombuffer(centres, dtype) - fits.centres.ravel())) < 10 * tolerance
    twin, optimizer = (
        backends.select("python").learner(model),
        Optimizer("adam", 1e-3, epsilon=1),
    )
    twin.train(x, Objective("bound", Rule("B", 1, 7)), optimizer, Schedule(10, 0, 3), 0)
    np.testing.assert_allclose(
        np.frombuffer(trained, dtype), twin.read("parameters"), rtol=0, atol=tolerance / 10
    )
