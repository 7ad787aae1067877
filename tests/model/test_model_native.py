"""The native backend against the Python one, and against itself to the last bit."""

from dataclasses import replace

import numpy as np
import pytest
from builders import LIKELIHOODS, random_model, random_rows

from vaeber import Prior, Scaler
from vaeber.model.layers import ACTIVATIONS, SCALE_KINDS

pytestmark = [pytest.mark.native, pytest.mark.parametrize("dtype", [np.float32, np.float64])]
PRIORS = [Prior(), Prior([1, 0, -1], [0.5, 1, 2]), Prior(np.eye(3), [[0.5], [1], [2]], [1, 2, 3])]


def assert_backends_agree(model, n=3, n_samples=9, **options):
    x = random_rows(model, n)
    tolerance = 1e-4 if model.dtype == np.float32 else 1e-10
    for run, extra in (
        (model.elbo, {}),
        (model.elbo, {"estimator": "A"}),
        (model.log_likelihood, {"proposal": "encoder"}),
    ):
        native, python = (
            run(x, n_samples, backend=b, **extra, **options) for b in ("native", "python")
        )
        for key, expected in python.items():
            if np.asarray(expected).dtype.kind == "f":
                loose = tolerance * (
                    100 if key in ("mc_error", "ess", "ess_per_point", "pareto_k_per_point") else 1
                )
                np.testing.assert_allclose(native[key], expected, loose, loose, err_msg=key)
            else:
                np.testing.assert_equal(native[key], expected, err_msg=key)
    model.log_likelihood(x[:1], n_samples, check=True, **options | {"replicates": 1})
    for run in (model.encode, model.reconstruct):
        np.testing.assert_allclose(
            run(x, backend="native"), run(x, backend="python"), tolerance, tolerance
        )


@pytest.mark.parametrize("likelihood", LIKELIHOODS)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_and_likelihoods(dtype, activation, likelihood):
    output = "identity" if likelihood == "bernoulli" else activation
    assert_backends_agree(
        random_model(likelihood=likelihood, activation=activation, output=output, dtype=dtype)
    )


@pytest.mark.parametrize("noise", ["sobol", "random"])
@pytest.mark.parametrize("kind", SCALE_KINDS)
@pytest.mark.parametrize("prior", PRIORS)
def test_priors_heads_and_noise(dtype, prior, kind, noise):
    fields = {"prior": prior, "scaler": Scaler(np.arange(7), 3), "dtype": dtype}
    model = random_model(likelihood="head", kind=kind, clip=(-0.5, 0.4), **fields)
    assert_backends_agree(model, noise=noise, seed=2**64 - 1)


def test_activations_on_heads(dtype):
    def bent(head):
        return replace(head, layer=replace(head.layer, activation="tanh"))

    model = random_model(likelihood="head", dtype=dtype)
    mean = replace(model.encoder.mean, activation="silu")
    encoder = replace(model.encoder, mean=mean, scale=bent(model.encoder.scale))
    likelihood = replace(model.likelihood, scale=bent(model.likelihood.scale))
    assert_backends_agree(replace(model, encoder=encoder, likelihood=likelihood))


@pytest.mark.parametrize(
    "size", [1, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 255, 256, 257, 513]
)
def test_widths_around_tiles_and_strips(dtype, size):
    assert_backends_agree(random_model(size, (), 2, "bernoulli", dtype=dtype))
    assert_backends_agree(random_model(size, (size, 3), 2, "head", dtype=dtype))
    assert_backends_agree(random_model(5, (4,), size, "fixed_per_feature", dtype=dtype))


@pytest.mark.parametrize(
    "size", [1, 2, 5, 6, 7, 12, 13, 63, 64, 65, 191, 192, 193, 200, 256, 257, 1025]
)
def test_rows_and_draws_around_tiles_and_blocks(dtype, size):
    assert_backends_agree(random_model(dtype=dtype), n=size, n_samples=2)
    assert_backends_agree(random_model(dtype=dtype), n=2, n_samples=size)


@pytest.mark.parametrize("replicates", [1, 3, 7, 32])
def test_replicates_that_do_not_divide_the_draws(dtype, replicates):
    assert_backends_agree(random_model(dtype=dtype), n_samples=500, replicates=replicates)


@pytest.mark.parametrize("n_samples", [1, 7, 64, 450, None])
@pytest.mark.parametrize("likelihood", ["bernoulli", "head"])
@pytest.mark.parametrize("method", ["elbo", "log_likelihood"])
def test_a_row_has_the_same_bits_however_it_arrives(dtype, method, likelihood, n_samples):
    model = random_model(37, (19,), 5, likelihood, dtype=dtype)
    x = random_rows(model, 230 if method == "elbo" else 110).round()  # -0.0 among them

    def values(rows, **options):
        return getattr(model, method)(rows, n_samples, **options)[f"{method}_per_point"].tolist()

    expected = values(x, n_threads=1)
    order = np.random.default_rng(0).permutation(len(x))
    mu, logvar = model.encode(x)
    assert values(x, n_threads=3) == values(x, mu=mu, logvar=logvar) == expected
    assert values(x[order]) == np.take(expected, order).tolist()
    assert values(iter(np.split(x, [1, 8, 100]))) == expected
    assert values(x[77]) == expected[77:78]
    for other in x.astype(np.int8), x.astype(np.float16), np.asfortranarray(x, np.float32):
        assert values(other[:20]) == expected[:20]


@pytest.mark.parametrize(("n", "n_samples"), [(1, 50_001), (3000, 16)])
def test_whole_results_do_not_depend_on_threads(dtype, n, n_samples):
    model = random_model(20, (30,), dtype=dtype)
    x = random_rows(model, n)
    for run in (model.elbo, model.log_likelihood):
        assert (
            run(x, n_samples, n_threads=1)
            == run(x, n_samples, n_threads=2)
            == run(x, n_samples, n_threads=5)
        )
