"""Every instruction set against the Python backend, at sizes below, at and above each tile."""

import itertools
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from builders import LIKELIHOODS, random_model, random_rows

from vaeber import Dense, Prior, ScaleHead, Scaler, backends
from vaeber.backends.protocol import Objective, Optimizer, Proposal, Rule, Schedule
from vaeber.estimate import proposals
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
        assert_same_scores(ours, twin, x, Proposal(mu, logvar), draws)
    frames, replicates = [(1, 1), (3, 1), (41, 8)][index % 3]
    rule = Rule(
        estimators(model)[0], 1 + 2 * model.latent_dim * frames, index, "cubature", replicates
    )
    assert_same_scores(ours, twin, x[:3], Proposal(mu[:3], logvar[:3]), rule)


def assert_same_scores(ours, twin, x, q, rule, mixture=None):
    got, expected = (each.score(x, q, rule, 2, mixture) for each in (ours, twin))
    np.testing.assert_array_equal(got.columns.pop("key"), expected.columns.pop("key"))
    np.testing.assert_array_equal(got.flags, expected.flags)
    ours_named, twin_named = got.columns | got.sums, expected.columns | expected.sums
    assert ours_named.keys() == twin_named.keys()
    for key in {"pareto_k", "ess", "spread"} & twin_named.keys():  # of differences of large values
        loose = 5e-3 if q.mu.dtype == np.float32 else 1e-8
        np.testing.assert_allclose(ours_named[key], twin_named.pop(key), loose, loose, err_msg=key)
    assert_close(map(ours_named.get, twin_named), twin_named.values(), q.mu.dtype)


@pytest.mark.parametrize("index", CASES)
def test_fits_and_draws_from_them(native, index):
    model, x = case(index)
    ours, twin, x = native.engine(model), PYTHON.engine(model), x[:3]
    q, offsets = twin.encode(x, 0), np.outer([0, 1, 0], np.ones(model.latent_dim))
    starts = [proposals.encoder_starts(model, q, offsets)]
    got, expected = (proposals.fit(each, model, x, starts, index, 2) for each in (ours, twin))
    if model.dtype == np.float64:
        np.testing.assert_array_equal(got.passes, expected.passes)
        for left, right in zip(got[:3], expected[:3], strict=True):
            np.testing.assert_allclose(left, right, rtol=1e-6, atol=1e-6)
    else:  # rounding can end a fit one round apart
        assert np.median(np.abs(got.centres - expected.centres)) < 1e-3
    assert np.isfinite(got.bounds[:, 0]).all()
    rule = Rule("importance", 53, index, "sobol" if index % 3 else "random", 1 + index % 4)
    assert_same_scores(ours, twin, x, q, rule, proposals.mixture(model, got, q))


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
    for proposal, rows in ("encoder", x), ("fitted", x[:22]):
        run = partial(model.log_likelihood, n_samples=13, proposal=proposal)
        one, part = run(rows, n_threads=1), run(rows[::-7], n_threads=2)
        assert run(rows, n_threads=3) == one
        for key in "log_likelihood_per_point", "elbo_per_point":
            np.testing.assert_array_equal(part[key], one[key][::-7])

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
    bound = model.elbo(x, draws, n_threads=1)
    assert model.elbo(x, draws, n_threads=40) == bound
    assert bound.elbo == pytest.approx(model.elbo(x, draws, backend="python").elbo, rel=1e-9)
    result = model.log_likelihood(x, draws, replicates=3, n_threads=1)
    assert model.log_likelihood(x, draws, replicates=3, n_threads=40) == result  # one wave a row
    expected = model.log_likelihood(x[:1], draws, replicates=3, backend="python")
    assert result.log_likelihood_per_point[0] == pytest.approx(expected.log_likelihood, rel=1e-9)
    assert result.ess_per_point[0] == pytest.approx(expected.ess, rel=1e-7)
    assert result.pareto_k_per_point[0] == pytest.approx(expected.pareto_k_per_point[0], abs=1e-5)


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
