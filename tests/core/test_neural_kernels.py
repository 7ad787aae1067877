"""Every instruction set against the Python backend, at sizes below, at and above each tile."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from builders import LIKELIHOODS, random_model, random_rows

from vaeber import Dense, Prior, ScaleHead, Scaler, backends
from vaeber.backends.protocol import Objective, Optimizer, Proposal, Rule, Schedule
from vaeber.model.layers import ACTIVATIONS, SCALE_KINDS

PYTHON = backends.select("python")
# Vectors, panels, patches of 192 inputs, strips of 256 features, and runs of 416 or 832 inputs.
SHAPES = [
    (1, (), 1),
    (2, (1,), 2),
    (7, (9, 5), 3),
    (16, (17,), 8),
    (31, (32,), 15),
    (64, (65,), 16),
    (63, (), 33),
    (193, (191,), 17),
    (256, (3,), 65),
    (257, (417,), 4),
    (835, (12, 6, 8), 5),
    (20, (833,), 7),
]


def case(index):
    d, hidden, m = SHAPES[index % len(SHAPES)]
    random = np.random.default_rng(index)
    likelihood = LIKELIHOODS[index % 5]
    priors = [
        Prior(),
        Prior(random.normal(size=m), random.uniform(0.5, 2, m)),
        Prior(random.normal(size=(3, m)), random.uniform(0.5, 2, (3, m)), [1, 2, 3]),
    ]
    model = random_model(
        d,
        hidden,
        m,
        likelihood,
        activation=ACTIVATIONS[index * 7 // 2 % len(ACTIVATIONS)],
        output="identity" if likelihood == "bernoulli" or index % 2 else "sigmoid",
        kind=SCALE_KINDS[index // 2 % 3],
        clip=(-0.7, 0.9) if index % 4 == 1 else (-np.inf, np.inf),
        dtype=np.float32 if index // len(SHAPES) else np.float64,
        seed=index,
        prior=priors[index // 3 % 3],
        scaler=Scaler(np.arange(d), 4) if index % 4 == 2 else None,
    )
    return model, random_rows(model, [1, 5, 6, 7, 13][index % 5] + 6 * (index % 3))


CASES = range(2 * len(SHAPES))


def assert_close(got, expected, dtype):
    tolerance = 1e-4 if dtype == np.float32 else 1e-11
    for left, right in zip(got, expected, strict=True):
        if right is not None:
            size = np.abs(right).max(initial=1)
            np.testing.assert_allclose(left, right, rtol=0, atol=tolerance * size)


def estimators(model):
    return ["A", "importance"] + ["B"] * (model.prior.components == 1)


@pytest.mark.parametrize("index", CASES)
def test_evaluation(native, index):
    model, x = case(index)
    ours, twin = native.engine(model), PYTHON.engine(model)
    mu, logvar = twin.encode(x, 0)
    assert_close(ours.encode(x, 2), (mu, logvar), model.dtype)
    assert_close(ours.decode(mu, 2), twin.decode(mu, 0), model.dtype)
    settings = itertools.cycle([(1, 1), (2, 2), (7, 3), (37, 4)])
    for estimator, (count, replicates) in zip(
        estimators(model), itertools.islice(settings, index, None), strict=False
    ):
        draws = Rule(estimator, count, index, "sobol" if index % 3 else "random", replicates)
        got, expected = (each.score(x, Proposal(mu, logvar), draws, 2) for each in (ours, twin))
        # Buckets hold differences of values, so their error scales with the values.
        offset = np.abs(expected.columns[draws.metric]).max()
        for scores in (got, expected):
            scores.sums[f"{draws.metric} buckets"] += offset
        ours_named, twin_named = got.columns | got.sums, expected.columns | expected.sums
        assert ours_named.keys() == twin_named.keys()
        assert_close(map(ours_named.get, twin_named), twin_named.values(), model.dtype)
        np.testing.assert_array_equal(got.flags, expected.flags)


@pytest.mark.parametrize("index", CASES)
def test_gradients(native, index):
    model, x = case(index)
    ours, twin = native.learner(model), PYTHON.learner(model)
    random = np.random.default_rng(index)
    z = random.normal(size=(len(x), 3, model.latent_dim)).astype(model.dtype)
    assert_close(ours.latent_gradient(x, z, 2), twin.latent_gradient(x, z, 0), model.dtype)
    weights = random.normal(size=len(x))
    jobs = [Objective(kind, z=z[:, 0].copy()) for kind in ("decoder", "encoder")]
    jobs += [Objective("bound", Rule(name, 3, 5), 0.7) for name in estimators(model)]
    for objective in jobs:
        got, expected = (
            each.gradient(x, objective._replace(weights=weights), 2) for each in (ours, twin)
        )
        assert_close(got, expected, model.dtype)


@pytest.mark.parametrize("index", range(len(SHAPES)))
def test_training(native, index):
    model, x = case(index)
    optimizer = Optimizer("adam" if index % 2 else "adagrad", 1e-3, decay=0.01, idle_steps=1)
    objective = Objective("bound", Rule("A", 1, 9), binarize=model.terms.binary)
    results = []
    for learner in (native.learner(model), PYTHON.learner(model)):
        total = learner.train(x, objective, optimizer, Schedule(5, 0, 6, kl_warmup_steps=4), 2)
        slots = ("parameters", "first_moment", "second_moment")
        results.append([total, *map(learner.read, slots)])
    assert_close(*results, model.dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_bits_do_not_depend_on_threads_or_batch(native, dtype):
    model = random_model(70, (90,), 9, "head", dtype=dtype)
    x = random_rows(model, 401)
    one = model.log_likelihood(x, 13, n_threads=1)
    assert model.log_likelihood(x, 13, n_threads=3) == one
    part = model.log_likelihood(x[::-7], 13, n_threads=2).log_likelihood_per_point
    np.testing.assert_array_equal(part, one.log_likelihood_per_point[::-7])

    trained = []
    for threads in (1, 3):
        learner = native.learner(model)
        objective, optimizer = Objective("bound", Rule("B", 2)), Optimizer("adam", 1e-3)
        learner.train(x, objective, optimizer, Schedule(150, 0, 4), threads)
        trained.append(learner.read("parameters"))
    np.testing.assert_array_equal(*trained)


@pytest.mark.native
def test_a_row_with_more_draws_than_a_wave():
    model = random_model(2, (), 1)
    x, draws = random_rows(model, 2), 2**18 + 77
    result = model.log_likelihood(x, draws, replicates=3, n_threads=1)
    assert model.log_likelihood(x, draws, replicates=3, n_threads=40) == result  # one wave a row
    expected = model.log_likelihood(x[:1], draws, replicates=3, backend="python")
    assert result.log_likelihood_per_point[0] == pytest.approx(expected.log_likelihood, rel=1e-9)
    assert result.ess_per_point[0] == pytest.approx(expected.ess, rel=1e-7)


def test_one_row_through_wide_layers_shares_columns_with_the_same_bits(native):
    model = random_model(1100, (700,), 3, dtype=np.float32)
    x = random_rows(model, 20)
    batch = model.elbo(x, 2, n_threads=1).elbo_per_point
    assert model.elbo(x[5], 2, n_threads=3).elbo_per_point == batch[5]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_sparse_rows_skip_work_but_keep_their_bits(native, dtype):
    model = random_model(901, (70,), 3, dtype=dtype)
    random = np.random.default_rng(0)
    x, dense = random.random((103, 901)) < 0.02, random_rows(model, 12)
    mu = model.encode(x, n_threads=1)[0]
    # Dense rows at the head of a block turn the skipping off.
    np.testing.assert_array_equal(model.encode(np.vstack([dense, x]), n_threads=1)[0][12:], mu)
    got, expected = (model.gradient(x, backend=name).gradient for name in ("native", "python"))
    assert_close(got.values(), expected.values(), dtype)


def test_a_missing_row_encodes_to_nan_even_where_x_does_not_reach(backend):
    model = random_model()
    constant = ScaleHead(Dense(np.empty((0, 3))), "logvar")
    model = replace(model, encoder=replace(model.encoder, scale=constant))
    posterior = np.hstack(model.encode([[0] * 7, [np.inf] + [0] * 6], backend=backend))
    assert np.isnan(posterior).sum(axis=1).tolist() == [0, 6]
