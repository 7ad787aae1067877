"""Covariates and image-shaped rows, through each interface."""

import numpy as np
import pytest
from scipy import sparse, stats

import vaeber
from vaeber import VAE, InputSteps, Prior, fit
from vaeber.batch import ReadOptions, score_files
from vaeber.cli import main
from vaeber.model.graph import frozen_nodes
from vaeber.model.ops import Node

pd = pytest.importorskip("pandas")
RANDOM = np.random.default_rng(0)
C = RANDOM.normal(50, 10, size=(600, 2))
X = (
    (C - 50) @ RANDOM.normal(size=(2, 6))
    + RANDOM.normal(size=(600, 1))
    + RANDOM.normal(0, 0.5, (600, 6))
)
FRAME = pd.DataFrame(np.hstack([X, C]), columns=[*"abcdef", "age", "dose"])


@pytest.fixture(scope="module")
def model():
    return fit(
        FRAME, 1, 16, epochs=150, covariates=FRAME[["age", "dose"]], learning_rate=0.01
    ).model


def shifted(weight, labels=(0, 0), shape=()):
    """p(x | z, c) = N(z + c weight, 1) in each column, and q is the prior."""
    d = weight.shape[1]
    zeros = {"weight": np.zeros((d, 1)), "bias": np.zeros(1)}
    nodes = [
        Node("x", "input", (), {"width": d}, {"shape": shape} if shape else {}),
        Node("covariates", "covariates", (), {}, {"classes": labels}),
        Node("q", "dense", ("x",), {}, zeros),
        Node("z", "latent", ("q", "q"), {"width": 1}, Prior()._fields()),
        Node("both", "select", ("z", "covariates"), {}, {"columns": [0, 1, 2]}),
        Node(
            "mean",
            "dense",
            ("both",),
            {},
            {"weight": np.vstack([np.ones(d), weight]), "bias": np.zeros(d)},
        ),
        Node("likelihood", "gaussian", ("mean",), {}, {"scale": 1}),
    ]
    return VAE.of(frozen_nodes(nodes))


def test_every_estimator_against_the_closed_form(backend):
    weight, c = RANDOM.normal(size=(2, 3)), np.array([[0, 1], [2, -1], [0, 1], [-3, 0.5]])
    model, x = shifted(weight), c @ weight + RANDOM.normal(size=(4, 3))
    truth = stats.multivariate_normal(np.zeros(3), np.eye(3) + 1).logpdf(x - c @ weight)
    options = {"covariates": c, "backend": backend}
    bound = stats.norm.logpdf(x - c @ weight).sum(axis=1) - 1.5
    np.testing.assert_allclose(model.elbo(x, **options).elbo_per_point, bound)
    for result in (
        model.log_likelihood(x, **options),
        vaeber.annealed_log_likelihood(model, x, 30, **options),
        vaeber.marginal_log_likelihood(model, x, **options),
    ):
        np.testing.assert_allclose(result.log_likelihood_per_point, truth, atol=0.15)
    np.testing.assert_allclose(model.decode(np.zeros((4, 1)), **options), c @ weight, atol=1e-12)
    assert model.gradient(x, 512, **options).value == pytest.approx(bound.mean(), abs=0.02)


def test_fit_learns_from_them(model):
    assert (model.feature_names, model.covariate_names) == (tuple("abcdef"), ("age", "dose"))
    plain = fit(X, 1, 16, epochs=150, learning_rate=0.01).model
    assert vaeber.compare(model, plain, X, covariates=C).interval[0] > 4
    assert vaeber.compare(plain, model, X, covariates=C).interval[1] < -4


@pytest.mark.parametrize("method", ["aevb", "wake-sleep", "mcem", "full-vb"])
def test_each_method_trains_alike_on_both_backends(method):
    options = {
        "covariates": C[:40],
        "epochs": 2,
        "batch_size": 20,
        "dtype": "float64",
        "method": method,
    }
    ours, twin = (
        fit(X[:40] > 0, 2, 4, binarize=True, backend=name, **options).model
        for name in ("auto", "python")
    )
    np.testing.assert_allclose(ours.flatten(), twin.flatten(), atol=1e-7)


def test_every_form_gives_the_same_bits(model, tmp_path):
    expected = model.elbo(X, covariates=C).elbo_per_point
    model.save(tmp_path / "m")
    for x, covariates in (
        (FRAME[FRAME.columns[::-1]], None),
        (np.hstack([X, C]), None),
        (FRAME, FRAME[["dose", "age"]]),
        (iter(np.array_split(X, 7)), C.tolist()),
        (sparse.csr_array(X), C),
        (X.reshape(-1, 2, 3), C),
    ):
        got = vaeber.load(tmp_path / "m").elbo(x, covariates=covariates)
        np.testing.assert_array_equal(got.elbo_per_point, expected)


def test_files_and_dask(model, tmp_path):
    array, frame = pytest.importorskip("dask.array"), pytest.importorskip("dask.dataframe")
    from vaeber.dask import score

    expected = model.elbo(FRAME).elbo_per_point
    FRAME[FRAME.columns[::-1]].to_csv(tmp_path / "rows.csv", index=False)
    FRAME.rename(columns={"age": "years"}).to_parquet(tmp_path / "renamed.parquet")
    np.save(tmp_path / "last.npy", FRAME.to_numpy())
    np.save(tmp_path / "first.npy", np.hstack([C, X]))
    named = {"renamed.parquet": ["years", "dose"], "first.npy": ["column0", "column1"]}
    for name in "rows.csv", "last.npy", *named:
        read = ReadOptions(covariates=named.get(name, ()))
        summary = score_files(
            model, tmp_path / name, tmp_path / "out.npy", read=read, top=1, overwrite=True
        )
        np.testing.assert_array_equal(np.load(tmp_path / "out.npy")["elbo"], expected)
        assert summary.top[0]["features"][0]["name"] in "abcdef"
    lazy = frame.from_pandas(FRAME, 3)
    for x, covariates in (
        (lazy, None),
        (lazy[list("abcdef")], lazy[["age", "dose"]]),
        (array.from_array(X.reshape(-1, 2, 3), (250, 1, 3)), C),
        (array.from_array(X, 250), FRAME[["dose", "age"]]),
        (array.from_array(X, 250), array.from_array(C, 70)),
    ):
        rows, _ = score(model, x, covariates=covariates).compute(scheduler="sync")
        np.testing.assert_array_equal(rows["elbo"], expected)


def test_the_commands(tmp_path, monkeypatch):
    pytest.importorskip("pyarrow")
    monkeypatch.chdir(tmp_path)
    FRAME.to_csv("rows.csv", index=False)
    flags = ["--covariate", "dose", "--covariate", "age", "--scale", "5", "--binarize", "0.5"]
    assert main(["fit", "rows.csv", "-o", "m", "--epochs", "2", *flags]) == 0
    assert main(["score", "m", "rows.csv", "-o", "out.npy"]) == 0
    assert main(["compare", "m", "m", "rows.csv"]) == 0
    same = fit(
        FRAME, epochs=2, covariates=FRAME[["dose", "age"]], input_steps=InputSteps(5, 0.5)
    ).model
    np.testing.assert_array_equal(np.load("out.npy")["elbo"], same.elbo(FRAME).elbo_per_point)
    prepared = same.with_input_steps(None).elbo(X > 2.5, covariates=C[:, ::-1])
    assert prepared.elbo == same.elbo(FRAME).elbo


@pytest.mark.parametrize(
    ("x", "covariates", "message"),
    [
        (X, None, "takes 2 covariates: pass `covariates`"),
        (X, C[:5], "x has 600 rows, but covariates has 5"),
        (X[:5], C, "x has 5 rows, but covariates has 600"),
        (X, C[:, :1], "covariates must have 2 columns"),
        (X[:2], [[0, 1], [1, np.nan]], "covariates holds nan at row 1, column 1"),
        (X[:2], [[0, 1], [3, 0]], r"covariates holds 3.0 at row 1, column 0, .* in \[0, 2\]"),
        (X[:2], [[0.5, 1], [1, 0]], "covariates holds 0.5 at row 0, column 0, .* whole numbers"),
        (X[:2].reshape(2, 3, 2), [[0, 1]] * 2, r"shape \(3, 2\), but the model takes \(2, 1, 3\)"),
    ],
)
def test_mistakes_are_named(backend, x, covariates, message):
    model = shifted(np.ones((2, 6)), (3, 0), (2, 1, 3))
    with pytest.raises(ValueError, match=message):
        model.elbo(x, covariates=covariates, backend=backend)


def test_a_label_is_checked_wherever_it_is_read():
    model = shifted(np.ones((2, 6)), (3, 0))
    for call, first in (model.encode, X[:1]), (model.decode, [[0]]), (model.sample, 1):
        with pytest.raises(ValueError, match="covariates holds 3"):
            call(first, covariates=[[3, 0]])
    with pytest.raises(ValueError, match="takes no covariates"):
        vaeber.linear_vae(6).elbo(X, covariates=C)


def test_images_in_any_container():
    model, images, c = shifted(np.ones((2, 6)), shape=(2, 3)), X[:9].reshape(9, 2, 3), C[:9]
    expected = model.elbo(X[:9], covariates=c).elbo_per_point
    for x in (
        np.asfortranarray(images),
        images[:, None],
        list(images),
        iter(images),
        iter([images[:4], images[4:]]),
    ):
        np.testing.assert_array_equal(model.elbo(x, covariates=c).elbo_per_point, expected)
    assert model.elbo(images[0], covariates=c[0]).elbo == expected[0]
    flat, shaped = (fit(x, epochs=1).model.flatten() for x in (X[:9], np.asfortranarray(images)))
    np.testing.assert_array_equal(flat, shaped)


def test_a_covariate_far_from_zero_loses_nothing_in_float32():
    times = 1.7e9 + C[:, :1]
    near, far = (fit(X, 1, 8, epochs=3, covariates=c).model for c in (C[:, :1], times))
    np.testing.assert_allclose(
        far.encode(X, covariates=times), near.encode(X, covariates=C[:, :1]), atol=0.05
    )
    mu = far.encode(X, covariates=times)[0]
    np.testing.assert_allclose(
        far.decode(mu, covariates=times), far.reconstruct(X, covariates=times)
    )
    single, double = (m.elbo(X, covariates=times, check=True) for m in (far, far.astype(float)))
    np.testing.assert_allclose(single.elbo_per_point, double.elbo_per_point, 1e-5)


def test_names_on_one_side_alone_are_kept_or_asked_for():
    named = FRAME[["age", "dose"]]
    model = fit(X, epochs=1, covariates=named).model
    expected = model.elbo(X, covariates=C).elbo
    assert model.elbo(X, covariates=named[["dose", "age"]]).elbo == expected
    assert model.elbo(FRAME[["dose", *"abc", "age", *"def"]]).elbo == expected
    assert fit(
        X, model=model, covariates=C, feature_names=[*"uvwxyz"], epochs=1
    ).model.covariate_names == ("age", "dose")
    with pytest.raises(ValueError, match="pass `covariates`"):
        fit(FRAME[[*"abcdef"]], epochs=1, covariates=C).model.elbo(FRAME)
    single = fit(iter([FRAME[:99], FRAME[99:]]), epochs=1, covariates=FRAME.dose).model
    assert single.feature_names == (*"abcdef", "age")
    with pytest.raises(ValueError, match="named 'age', but the model takes 'dose'"):
        single.elbo(FRAME, covariates=FRAME.age)


def test_a_file_without_names_has_its_covariates_last(tmp_path, capsys):
    np.save(rows := tmp_path / "rows.npy", FRAME.to_numpy())
    command = ["fit", str(rows), "-o", str(tmp_path / "m"), "--epochs", "1", "--covariate"]
    assert main([*command, "column0"]) != 0
    assert "must be its last columns" in capsys.readouterr().err
    assert main([*command, "column7"]) == 0
    expected = vaeber.load(tmp_path / "m").elbo(FRAME.to_numpy()[:, :7], covariates=C[:, 1]).elbo
    assert score_files(tmp_path / "m", rows).elbo == pytest.approx(expected)


def test_fit_keeps_the_shape_and_takes_no_chunks_for_images():
    model = fit(X.reshape(-1, 2, 3), epochs=1).model
    with pytest.raises(ValueError, match=r"the model takes \(2, 3\)"):
        model.elbo(X.reshape(-1, 3, 2))
    for chunks in [X[:300], X[300:]], [FRAME[:300], FRAME[300:]]:
        with pytest.raises((ValueError, TypeError)):
            fit(chunks, epochs=1)
