"""The backends' optimisers and minibatch loop."""

from typing import get_args

import numpy as np
import pytest
from builders import random_model, random_rows

from vaeber import Scaler, backends, fit
from vaeber.backends import keys
from vaeber.backends.protocol import Objective, Optimizer, Rule, Schedule, Slot

BOUND = Objective("bound", Rule("B", seed=5))


def update(learner, x, objective, optimizer, step):
    return learner.train(x, objective, optimizer, Schedule(len(x), step, 1, shuffle=False), 1)


def state(learner):
    return np.stack([learner.read(slot) for slot in get_args(Slot)])


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float64, 1e-9)])
@pytest.mark.parametrize("kind", ["adagrad", "adam"])
def test_optimizers_against_torch(kind, dtype, tolerance, backend):
    torch = pytest.importorskip("torch")
    model = random_model(likelihood="head", dtype=dtype)
    x, learner = random_rows(model, 11), backends.select(backend).learner(model)
    theta = torch.tensor(model.flatten())
    rule = {"adagrad": torch.optim.Adagrad, "adam": torch.optim.Adam}[kind]
    optimizer = rule([theta], lr=0.01, weight_decay=0.1, eps=1e-8)
    for step in range(8):
        now = model.with_parameters(model.unflatten(theta.numpy()))
        expected = now.gradient(x, 1, keys.step_seed(5, step), backend="python")
        theta.grad = -torch.tensor(now.with_parameters(expected.gradient).flatten())
        optimizer.step()
        total = update(learner, x, BOUND, Optimizer(kind, 0.01, 0.1), step)
        assert total / 11 == pytest.approx(expected.value, rel=tolerance)
    np.testing.assert_allclose(learner.read("parameters"), theta.numpy(), rtol=0, atol=tolerance)


@pytest.mark.parametrize("options", [{}, {"weight_decay": 0}])
def test_fit_decays_a_weight_that_the_data_never_move(options, backend):
    """Under a column of zeros the gradient is the decay alone."""
    x, start = np.c_[np.zeros(20), np.ones(20)], random_model(2, dtype=np.float32)
    run = fit(x, model=start, epochs=3, optimizer="adagrad", backend=backend, **options)
    decay = options.get("weight_decay", 1 / 20)
    weights, squares = start.encoder.hidden[0].weight[0].astype(float), 0
    for _ in range(3):
        squares += (decay * weights) ** 2
        weights -= 0.02 * decay * weights / (np.sqrt(squares) + 1e-8)
    np.testing.assert_allclose(run.model.encoder.hidden[0].weight[0], weights, atol=1e-6)
    assert run.options["weight_decay"] == decay


def test_idle_steps_only_gather_the_moment(backend):
    model = random_model()
    x, learner = random_rows(model, 9), backends.select(backend).learner(model)
    optimizer = Optimizer("adagrad", 0.1, idle_steps=3)
    learner.train(x, BOUND, optimizer, Schedule(4, 0, 3), 1)
    assert np.array_equal(learner.read("parameters"), model.flatten())
    assert learner.read("second_moment").min() > 0
    learner.train(x, BOUND, optimizer, Schedule(4, 3, 1), 1)
    assert not np.array_equal(learner.read("parameters"), model.flatten())


@pytest.mark.parametrize("kind", ["decoder", "encoder"])
def test_an_update_leaves_the_other_network_alone(kind, backend):
    model = random_model()
    learner, z = backends.select(backend).learner(model), np.ones((4, 3))
    update(learner, random_rows(model, 4), Objective(kind, z=z), Optimizer("adam", 0.1, 0.5), 0)
    in_encoder = np.arange(model.n_parameters) < model.n_encoder_parameters
    moved = learner.read("parameters") != model.flatten()
    assert np.array_equal(moved, in_encoder == (kind == "encoder"))


def test_a_step_that_overflows_changes_nothing(backend):
    model = random_model(likelihood="fixed", dtype=np.float32)
    x, learner = random_rows(model, 6), backends.select(backend).learner(model)
    before = state(learner)
    x[3] = 1e30
    assert not np.isfinite(update(learner, x, BOUND, Optimizer("adam", 0.1), 0))
    assert np.array_equal(state(learner), before)


@pytest.mark.parametrize("n", [1, 2, 63, 64, 65, 1000, 4097])
def test_each_epoch_is_a_new_permutation(n):
    first, second = (keys.shuffled(np.arange(n), n, 3, epoch) for epoch in range(2))
    assert np.array_equal(np.sort(first), np.arange(n))
    assert n < 3 or (first == second).mean() < 0.1


@pytest.mark.native
@pytest.mark.parametrize("seed", range(24))
def test_native_training_follows_the_python_learner(seed):
    random = np.random.default_rng(seed)

    def pick(*options):
        return options[random.integers(len(options))]

    likelihood = pick("bernoulli", "bernoulli", "fixed", "learned_per_feature", "head")
    binarize = likelihood == "bernoulli" and seed % 4 > 0
    d, hidden, m = pick(1, 6, 17, 65), pick((), (7,), (33,), (13, 5)), pick(1, 3, 17)
    model = random_model(d, hidden, m, likelihood, seed=seed, scaler=Scaler(0, 255))
    n = pick(1, 37, 131)
    x = random.integers(0, 256, (n, 2 * d), np.uint8)[::-1, ::2]
    draws = Rule(pick("A", "B", "importance"), pick(1, 1, 3), seed, pick("sobol", "random"))
    objective = Objective("bound", draws, pick(1.0, 0.4), binarize)
    optimizer = Optimizer(pick("adagrad", "adam"), 0.01, 0.02, idle_steps=pick(0, 4))
    schedule = Schedule(pick(1, 15, 64, 100), 2, 7, kl_warmup_steps=pick(0, 6))

    native, python = (backends.select(name).learner(model) for name in ("native", "python"))
    total = native.train(x, objective, optimizer, schedule, 2)
    assert total == pytest.approx(python.train(x, objective, optimizer, schedule, 1), rel=1e-9)
    np.testing.assert_allclose(state(native), state(python), rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("grey", "kl_weight"), [(0.1, 1), (0.9, 1), (1, 0.2)])
def test_training_reports_the_true_bound_of_rows_drawn_at_their_grey(
    dtype, grey, kl_weight, backend
):
    """Here a cell of 1 scores -log(1 + e^-3), a cell of 0 three nats less, and the KL is 2."""
    start = random_model(50, (), 1, dtype=dtype)
    zeros = {name: np.zeros(array.shape) for name, array in start.parameters.items()}
    start = start.with_parameters(zeros | {"decoder.0.bias": [3] * 50, "encoder.mean.bias": [2]})
    x = grey - 1e-4 * np.random.default_rng(0).random((2000, 50))
    options = {"binarize": True, "learning_rate": 1e-12, "kl_weight": kl_weight}
    run = fit(x, model=start, epochs=1, backend=backend, **options)
    expected = -50 * (np.logaddexp(0, -3) + 3 * (1 - grey)) - 2
    assert run.history[0].train_bound == pytest.approx(expected, abs=0.6)
