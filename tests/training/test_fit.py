"""`fit` as users call it: defaults, containers, stopping, divergence and bad arguments."""

import pickle
import tracemalloc

import numpy as np
import pytest
from builders import random_model
from training_data import METHODS, bits, digits, factor_rows

import vaeber
from vaeber.training.architecture import MIN_SCALE
from vaeber.training.folds import held_out_rows
from vaeber.training.rows import as_rows


def raw_table(n, seed):
    """Columns of wildly different sizes, a large offset, a constant and an almost constant."""
    random = np.random.default_rng(seed)
    a, b = random.normal(size=(2, n))
    signal = np.stack([a, b, a + b, a - b, a * b], axis=1) + 0.2 * random.normal(size=(n, 5))
    rare = np.arange(n) % 199 == 50
    return np.c_[signal * [1e6, 1e-6, 1, 1e3, 1] + [0, 0, 1e9, 0, 0], np.full(n, 0.1), rare]


def independent_normals(train, test):
    sigma = np.where(np.ptp(train, axis=0) > 0, train.std(axis=0), MIN_SCALE)
    terms = ((test - train.mean(axis=0)) / sigma) ** 2 + np.log(2 * np.pi * sigma**2)
    return -terms.sum(axis=1).mean() / 2


@pytest.mark.native
def test_no_options_on_a_small_raw_table():
    train, test = raw_table(200, 0), raw_table(500, 1)
    run = vaeber.fit(train)
    assert (run.likelihood, run.stopped_by) == ("gaussian", "early stopping")
    assert run.model.elbo(test).elbo > independent_normals(train, test) + 2
    assert np.abs(run.model.reconstruct(test)[:, 5] - 0.1).mean() < 0.02


@pytest.mark.native
def test_defaults_on_binary_digits():
    x = np.random.default_rng(0).permutation(digits() > 7)
    run = vaeber.fit(x[:400], hidden=64)
    share = (x[:400].sum(axis=0) + 1) / 402
    independent = np.log(np.where(x[400:], share, 1 - share)).sum(axis=1).mean()
    assert run.likelihood == "bernoulli"
    assert run.model.elbo(x[400:], 4).elbo > independent + 3


def test_units_change_the_bound_by_their_jacobian_alone(backend):
    x, units = factor_rows(2000), 10.0 ** np.array([-150, -6, 0, 6, 9, 160])
    plain, scaled = (vaeber.fit(rows, epochs=2, backend=backend) for rows in (x, x * units))
    expected = plain.model.elbo(x, 4, backend=backend).elbo - np.log(units).sum()
    assert scaled.model.elbo(x * units, 4, backend=backend).elbo == pytest.approx(expected, abs=0.1)


@pytest.mark.parametrize("scale", ["head", "feature"])
def test_constant_columns_stop_at_the_floor(scale):
    x = np.tile([[0.3, 5e8, 0], [0.1 + 0.2, 5e8, 0]], (10, 1))
    model = vaeber.fit(x, epochs=300, scale=scale, learning_rate=0.02, report_every=300).model
    assert model.scaler.scale == pytest.approx([0.003, 0.5, 0.01])
    most = -np.log(model.scaler.scale * MIN_SCALE * np.sqrt(2 * np.pi)).sum()
    assert most - 2.8 < model.elbo(x).elbo <= most + 1e-5
    assert model.likelihood.scale.clip[0] == 2 * np.log(MIN_SCALE)


@pytest.mark.parametrize("shape", [(1, 3), (2, 1), (7, 1)])
def test_tiny_inputs(shape, backend):
    x = np.random.default_rng(0).normal(size=shape)
    model = vaeber.fit(x, epochs=3, validation=0.5, backend=backend).model
    assert np.isfinite(model.elbo(x, backend=backend).elbo)


def test_pixels_are_never_rescaled_unasked():
    x = digits()[:50]
    assert vaeber.fit(x / 16, epochs=1).likelihood == "gaussian"
    assert vaeber.fit(x / 16, epochs=1, likelihood="bernoulli").model.scaler is None
    with pytest.raises(ValueError, match=r"x holds 5 at row 0, column 2.*x / 255"):
        vaeber.fit(x, likelihood="bernoulli")
    with pytest.raises(ValueError, match="validation holds 5 at row 0, column 2"):
        vaeber.fit(x > 7, validation=x)


def test_the_paper_preset():
    x = digits()[:500] / 16
    run = vaeber.fit(x, 5, likelihood="bernoulli", epochs=1, preset="paper")
    expected = {"optimizer": "adagrad", "learning_rate": 0.02, "weight_decay": 1 / 500}
    expected |= {"binarize": True, "hidden": (500,), "activation": "tanh", "batch_size": 100}
    assert {name: run.options[name] for name in expected} == expected
    # Five minibatches are all idle, so these are still the first weights.
    assert run.model.flatten().std() == pytest.approx(0.01, rel=0.02)
    wide = vaeber.fit(x, 5, likelihood="bernoulli", epochs=1, preset="paper", init_std=0.1)
    assert wide.model.flatten().std() == pytest.approx(0.1, rel=0.02)
    faces = vaeber.fit(x, 5, epochs=1, preset="paper").model
    assert (faces.decoder[-1].activation, faces.scaler) == ("sigmoid", None)
    assert faces.likelihood.scale.layer.weight.shape == (200, 64)


def test_history_callback_and_progress(capsys):
    pytest.importorskip("tqdm")
    seen = []
    run = vaeber.fit(
        factor_rows(250), epochs=5, report_every=2, callback=seen.append, progress=True
    )
    assert [(r.epoch, r.rows_seen) for r in run.history] == [(2, 500), (4, 1000), (5, 1250)]
    assert [so_far.history for so_far in seen] == [run.history[:k] for k in (1, 2, 3)]
    assert bits(seen[0]) == bits(vaeber.fit(factor_rows(250), epochs=2, report_every=2))
    assert "1.25k/1.25k" in capsys.readouterr().err
    assert "Gaussian" in repr(run)
    assert bits(pickle.loads(pickle.dumps(run))) == bits(run)


def test_early_stopping_returns_the_best_model():
    x, held_out = digits()[:40], digits()[40:140]
    options = {"hidden": 64, "validation": held_out, "learning_rate": 0.01}
    run = vaeber.fit(x, epochs=500, patience=6, **options)
    bounds = [record.validation_bound for record in run.history]
    assert np.argmax(bounds) + 1 == run.epoch == len(bounds) - 6
    assert run.model.elbo(held_out, 4, replicates=1).elbo == pytest.approx(max(bounds))
    latest = vaeber.fit(x, epochs=len(bounds) + 3, early_stopping=False, **options)
    assert (latest.epoch, latest.stopped_by) == (len(bounds) + 3, "epochs")


def test_held_out_rows_are_never_trained_on():
    rows, numbers = as_rows(np.arange(103), "x"), held_out_rows(103, 0.29, False, 0)
    parts = rows.without(numbers), rows.only(numbers)
    kept, held = (part.take(np.arange(part.n))[:, 0] for part in parts)
    assert len(held) == 30
    assert np.array_equal(np.sort(np.r_[kept, held]), np.arange(103))


@pytest.mark.parametrize(
    "options",
    [{"kl_weight": 0}, {"kl_weight": 5, "kl_warmup": 2}, {"estimator": "importance"}],
    ids=str,
)
def test_the_true_bound_is_reported_under_any_objective(options, backend):
    x, model = factor_rows(3000), random_model(6, likelihood="fixed")
    common = {"epochs": 1, "model": model, "n_samples": 8, "batch_size": 1000, "backend": backend}
    record = vaeber.fit(x, learning_rate=1e-12, validation=x, **common, **options).history[0]
    expected = model.elbo(x, 16, backend=backend).elbo
    assert record.train_bound == pytest.approx(expected, abs=0.1)
    assert record.validation_bound == pytest.approx(expected, abs=0.15)
    assert bits(vaeber.fit(x, **common, **options))[0] != bits(vaeber.fit(x, **common))[0]


def test_going_on_from_a_model():
    x = factor_rows(300)
    first = vaeber.fit(x, 2, 16, epochs=20)
    before = first.model.flatten()
    second = vaeber.fit(x, 2, 16, epochs=20, model=first.model, seed=1)
    assert second.model.scaler == first.model.scaler
    assert second.model.elbo(x).elbo > first.model.elbo(x).elbo
    assert np.array_equal(first.model.flatten(), before)
    with pytest.raises(ValueError, match="latent_dim describes a new model"):
        vaeber.fit(x, 3, model=first.model)


def test_every_container_gives_the_same_bits(backend):
    pandas, sparse = pytest.importorskip("pandas"), pytest.importorskip("scipy.sparse")
    x = digits()[:130, 20:29]
    options = {"epochs": 2, "batch_size": 32, "kl_warmup": 1.5, "backend": backend}
    expected = bits(vaeber.fit(x, **options))
    others = [x.tolist(), x.astype(np.float16), x.astype(">f4"), np.asfortranarray(x)]
    others += [sparse.csc_array(x), pandas.DataFrame(x), iter([x[:50], x[50:]])]
    for other in others:
        assert bits(vaeber.fit(other, **options)) == expected, type(other)


def test_frames_are_matched_by_name():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame(factor_rows(60, 3), columns=["a", "b", "c"])
    run = vaeber.fit(frame, epochs=1, validation=frame)
    assert run.model.feature_names == ("a", "b", "c")
    assert bits(vaeber.fit(frame, epochs=1, validation=frame[["c", "a", "b"]])) == bits(run)
    labelled = frame.assign(label="text")
    options = {"epochs": 1, "validation": labelled, "feature_names": frame.columns}
    assert bits(vaeber.fit(labelled, **options)) == bits(run)


@pytest.mark.parametrize(("dtype", "validation"), [("u1", None), ("u1", 0.1), ("f2", None)])
def test_a_memory_map_is_never_copied_whole(dtype, validation, tmp_path):
    x = np.memmap(tmp_path / "x", dtype, "w+", shape=(12_000, 1024))
    x[::7, ::3] = 1
    vaeber.fit(x[:10], 1, 1, epochs=1, checkpoint=tmp_path / "imports")
    tracemalloc.start()
    try:
        vaeber.fit(x, 1, 1, epochs=1, validation=validation, checkpoint=tmp_path / "run")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < x.size * 0.9


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("likelihood", ["bernoulli", "gaussian"])
def test_divergence_keeps_the_last_good_model(likelihood, method, backend):
    x = digits()[:200] > 7
    good = vaeber.fit(x, 4, 16, likelihood, 2, backend=backend).model
    with pytest.raises(vaeber.DivergenceError, match=r"epoch 1: .*learning_rate") as caught:
        vaeber.fit(x, epochs=5, model=good, method=method, learning_rate=1e4, backend=backend)
    error = pickle.loads(pickle.dumps(caught.value))
    assert np.array_equal(error.model.decoder[0].weight, good.decoder[0].weight)
    assert error.run.stopped_by == "divergence"


def test_a_finite_but_absurd_bound_is_divergence(tmp_path):
    """The paper's preset idles for 100 steps, so two epochs are sound and the third is not."""
    x, path = digits()[:500] / 16, tmp_path / "run"
    options = {"preset": "paper", "batch_size": 10, "checkpoint": path, "learning_rate": 100}
    with pytest.raises(vaeber.DivergenceError, match=r"epoch 3: .*fell to.*from epoch 2") as caught:
        vaeber.fit(x, 2, 4, epochs=9, output="identity", scale=1, dtype="f8", **options)
    assert np.array_equal(vaeber.load(path).flatten(), caught.value.model.flatten())


@pytest.mark.parametrize("rate", [0.03, 0.1, 1])
def test_a_model_far_worse_than_the_first_is_never_returned(rate):
    x = digits()
    try:
        model = vaeber.fit(x, epochs=5, learning_rate=rate).model
    except vaeber.DivergenceError as error:
        model = error.model
    assert np.median(model.elbo(x, 1).elbo_per_point) > 3 * independent_normals(x, x)


def test_far_out_rows_are_not_divergence():
    x = factor_rows(3000)
    x[0, 0], x[1500, 3] = 1e9, -1e5
    run = vaeber.fit(x, epochs=30)
    assert run.history[-1].train_bound > run.history[0].train_bound


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"latent_dim": 0}, "latent_dim"),
        ({"hidden": (4, -1)}, "hidden"),
        ({"hidden": (10**6, 10**6)}, "parameters"),
        ({"likelihood": "poisson"}, "likelihood"),
        ({"epochs": 0}, "epochs"),
        ({"batch_size": 0.5}, "batch_size"),
        ({"learning_rate": np.nan}, "learning_rate"),
        ({"init_std": 0}, "init_std"),
        ({"optimizer": "sgd"}, "optimizer"),
        ({"method": "gan"}, "method"),
        ({"preset": "fast"}, "preset"),
        ({"preset": "paper"}, r"x in \[0, 1\]"),
        ({"activation": "swish"}, "activation"),
        ({"scale": "learned"}, "scale"),
        ({"scale": -1}, "scale"),
        ({"scaler": "minmax"}, "scaler"),
        ({"scaler": vaeber.Scaler([0, 0])}, "scaler"),
        ({"dtype": "float16"}, "dtype"),
        ({"likelihood": "bernoulli", "scale": 1}, "scale applies only"),
        ({"likelihood": "gaussian", "binarize": True}, "binarize applies only"),
        ({"method": "mcem", "kl_weight": 2}, "kl_weight applies only"),
        ({"validation": 1}, "fraction below 1"),
        ({"validation": np.ones((3, 2))}, "validation must have 6 columns"),
        ({"epochs": 3, "patience": 2}, "patience needs validation"),
        ({"resume": True}, "needs `checkpoint`"),
        ({"feature_names": ["a"]}, "feature_names"),
        ({"x": [[1, 2], [3, np.inf]]}, "inf at row 1, column 1"),
        ({"x": np.empty((0, 3))}, "x is empty"),
        ({"x": [[1e30], [-1e30]], "scaler": None, "scale": 1}, "overflows before any training"),
    ],
    ids=str,
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        vaeber.fit(**{"x": factor_rows(20)} | options)
