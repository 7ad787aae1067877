"""A model's input steps: raw rows give one number by every route, and prepared rows are noticed."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from builders import random_model
from scipy import sparse

import vaeber
import vaeber.dask
from vaeber import InputSteps, Scaler
from vaeber.batch import ReadOptions, score_files

pa, pd, pl, da = map(pytest.importorskip, ["pyarrow", "pandas", "polars", "dask.array"])
pytestmark = pytest.mark.native  # only there do a row's bits not depend on its block

PIXELS = np.random.default_rng(0).integers(0, 256, (30, 3), np.uint8)
PREPARED = {
    "--scale 255": PIXELS / 255,
    "--scale 255 --binarize 0.5": (PIXELS > 127) * 1.0,
    "--binarize 127": (PIXELS > 127) * 1.0,
}
NAMES = ["a", "b", "c"]
CONTAINERS = [
    np.asarray,
    sparse.csr_array,
    pd.DataFrame,
    lambda x: pl.DataFrame(x, NAMES),
    lambda x: pa.table(list(x.T), NAMES),
    iter,
    lambda x: iter([x[:7], x[7:]]),
]


@pytest.fixture(params=PREPARED)
def flags(request, cli):
    """The command has fitted the model m with these, and left the checkpoint c."""
    np.save("raw.npy", PIXELS)
    np.save("prepared.npy", PREPARED[request.param])
    cli(f"fit raw.npy {request.param} --epochs 1 -o m --checkpoint c")
    return request.param


def scores(model, x):
    return model.elbo(x).elbo_per_point.tolist()


def test_raw_rows_give_one_number_by_every_route(cli, flags):
    bare = vaeber.fit(PREPARED[flags], epochs=1).model
    model, expected = vaeber.load("m"), bare.elbo(PREPARED[flags])
    model.save("again")
    copies = [vaeber.load("c"), vaeber.load("again"), pickle.loads(pickle.dumps(model))]
    copies += [replace(model), vaeber.fit(PIXELS, epochs=1, input_steps=model.input_steps).model]
    assert all(copy.elbo(PIXELS) == expected for copy in copies)
    assert all(
        scores(model, container(PIXELS)) == scores(bare, PREPARED[flags])
        for container in CONTAINERS
    )
    for line in ["score m raw.npy", "score c raw.npy", "report again raw.npy -o r.html"]:
        assert cli(f"{line} --json").json["elbo"] == expected.elbo
    assert cli("compare m c raw.npy --json").json["a"] == expected.elbo
    assert score_files(model, "raw.npy").elbo == expected.elbo
    rows, _ = vaeber.dask.score(model, da.from_array(PIXELS, (10, 3))).compute(scheduler="sync")
    assert rows["elbo"].tolist() == expected.elbo_per_point.tolist()
    assert flags in cli("score m raw.npy").out


def test_every_method_takes_raw_rows_and_gives_prepared_ones(flags):
    model = vaeber.load("m")
    bare = model.with_input_steps(None)
    for call in [
        lambda model, x: model.log_likelihood(x, 9),
        lambda model, x: model.gradient(x),
        lambda model, x: model.reconstruct(x).tolist(),
        lambda model, x: model.sample(5).tolist(),
        lambda model, x: vaeber.compare(model, model, x),
        lambda model, x: vaeber.inference_gap(model, x, 2, 2, 1),
        lambda model, x: vaeber.score_function_gradient(model, x),
        lambda model, x: vaeber.fit(x, model=model, epochs=1, validation=x[:9]).history[0][3:5],
        lambda model, x: vaeber.fit(x, model=model, epochs=1, method="mcem", validation=0.2).epoch,
    ]:
        assert call(model, PIXELS) == call(bare, PREPARED[flags])
    assert vaeber.fit(PIXELS, model=model, epochs=1).model.input_steps == model.input_steps


def test_prepared_rows_are_refused_with_the_way_to_pass_them(cli, flags):
    model, x = vaeber.load("m"), PREPARED[flags]
    for call in (model.elbo, model.encode, model.gradient, lambda x: vaeber.fit(x, model=model)):
        with pytest.raises(ValueError, match=r"already prepared.*with_input_steps\(None\)"):
            call(x)
    assert scores(model.with_input_steps(None), x) == scores(model, PIXELS)
    error = cli("score m raw.npy prepared.npy -o out.npy", 1).err
    assert "prepared.npy: it looks already prepared" in error
    advised = error.partition("read prepared ones with ")[2]
    assert cli(f"score m prepared.npy {advised} --json").json["elbo"] == model.elbo(PIXELS).elbo


@pytest.mark.parametrize("container", [*CONTAINERS, np.ndarray.tolist])
def test_booleans_count_as_binarised(container):
    model = random_model(3, input_steps=InputSteps(255, 0.5))
    assert scores(model, container(PIXELS > 127)) == scores(model, PIXELS)


@pytest.mark.parametrize("rows", [PIXELS > 127, np.float32(PIXELS / 255)])
def test_files_and_frames_keep_the_type_that_the_steps_depend_on(rows):
    """51 / 255 is above 0.2 only if it is widened first."""
    model, x = random_model(3, input_steps=InputSteps(binarize=0.2)), rows.copy()
    x[0] = 51 / 255
    model = model.with_input_steps(InputSteps(255, 0.5)) if x.dtype == bool else model
    expected = model.with_input_steps(None).elbo(x > 0.2)
    pd.DataFrame(x, columns=NAMES).to_parquet("x.parquet")
    assert score_files(model, "x.parquet").elbo == expected.elbo
    assert all(
        scores(model, container(x)) == expected.elbo_per_point.tolist() for container in CONTAINERS
    )


@pytest.mark.parametrize("scale", [2, 255])
def test_booleans_stay_prepared_beside_a_null(scale):
    model, frame = random_model(3, input_steps=InputSteps(scale)), pd.DataFrame(PIXELS > 127)
    expected, frame = model.elbo(frame[1:]).elbo, frame.astype("boolean").set_axis(NAMES, axis=1)
    frame.iloc[0, 0] = None
    frame.to_parquet("x.parquet")
    assert model.elbo(frame, nan_policy="omit").elbo == pytest.approx(expected, rel=1e-12)
    assert score_files(model, "x.parquet").elbo == pytest.approx(expected, rel=1e-12)


def test_only_a_whole_input_of_small_values_is_refused():
    model = random_model(3, input_steps=InputSteps(255))
    dim, bare = np.eye(3), model.with_input_steps(None)
    assert scores(model, 0 * dim) == scores(bare, 0 * dim)
    assert scores(model, 2 * dim) == scores(bare, 2 * dim / 255)
    assert scores(model, iter([dim, PIXELS]))[:3] == scores(bare, dim / 255)
    with pytest.raises(ValueError, match="already prepared"):
        model.elbo(np.vstack([dim, [np.inf, np.nan, 0]]), nan_policy="omit")
    np.save("dim.npy", dim)
    assert (
        score_files(model, "dim.npy", read=ReadOptions(scale=255)).elbo == bare.elbo(dim / 255).elbo
    )


def test_a_long_stream_of_prepared_rows_is_refused_early():
    chunks = iter([np.eye(3).repeat(10_000, axis=0)] * 50)
    with pytest.raises(ValueError, match="already prepared"):
        random_model(3, input_steps=InputSteps(255)).encode(chunks)
    assert len(list(chunks)) > 40


@pytest.mark.parametrize(
    ("scale", "typical", "noticed"), [(1000, 50, True), (10, 0.05, False), (2, 50, False)]
)
def test_the_scaler_says_how_large_prepared_rows_are(scale, typical, noticed):
    scaler, steps = Scaler(typical, typical / 5), InputSteps(scale)
    model = random_model(3, likelihood="fixed", scaler=scaler, input_steps=steps)
    prepared = scaler.invert(np.eye(3))
    expected = model.with_input_steps(None).elbo(prepared).elbo
    assert model.elbo(prepared * scale).elbo == pytest.approx(expected)
    if noticed:
        with pytest.raises(ValueError, match="nothing in it is above 240"):
            model.elbo(prepared)


def test_flags_replace_all_of_a_models_steps_and_models_must_share_them(cli):
    model = random_model(3, input_steps=InputSteps(255, 0.5))
    model.save("m")
    model.with_input_steps(None).save("bare")
    np.save("raw.npy", PIXELS)
    assert "fitted with --scale 255 --binarize 0.5" in cli("score m raw.npy --binarize 127", 1).err
    result = cli("score m raw.npy --scale 1 --binarize 50 --json").json
    assert result["elbo"] == model.elbo(PIXELS > 50).elbo
    assert result["preparation"] == {"scale": 1, "binarize": 50}
    for pair in ("bare m", "m bare"):
        assert "models differ" in cli(f"compare {pair} raw.npy", 1).err
        line = f"compare {pair} raw.npy --scale 255 --binarize 0.5 --json"
        assert cli(line).json["difference"] == 0


@pytest.mark.parametrize(
    ("scale", "raw"), [(255, PIXELS), (128, PIXELS), (255, PIXELS % 10), (10, PIXELS % 11)]
)
def test_prepared_rows_are_refused_whatever_their_range(scale, raw):
    model = vaeber.fit(raw, epochs=1, input_steps=InputSteps(scale)).model
    for dark in (raw, raw % 3):
        assert model.elbo(dark).elbo == model.with_input_steps(None).elbo(dark / scale).elbo
    for prepared in (raw / scale, *[model.sample(200)] * (scale > 100)):
        with pytest.raises(ValueError, match="already prepared"):
            model.elbo(prepared)


def test_a_picture_of_prepared_rows_is_refused():
    from vaeber import plots

    model = random_model(3, (4,), 2, input_steps=InputSteps(255, 0.5))
    with pytest.raises(ValueError, match="already prepared"):
        plots.reconstructions(model, (PIXELS > 127) * 1.0, shape=(1, 3))


@pytest.mark.parametrize(
    "container",
    [
        np.ma.array,
        lambda x: x.astype(x.dtype.newbyteorder(">")),
        lambda x: pd.DataFrame(x).astype(pd.ArrowDtype(pa.from_numpy_dtype(x.dtype))),
        lambda x: pd.DataFrame(x).astype(pd.SparseDtype(x.dtype)),
    ],
)
def test_a_cell_at_the_threshold_falls_on_one_side_in_every_container(container):
    model = random_model(3, (4,), 2, input_steps=InputSteps(binarize=0.2))
    x = np.float32([[0.2, 0.1, 0.9]])
    assert model.elbo(container(x)).elbo == model.elbo(x).elbo != model.elbo(x.astype(float)).elbo
    model = model.with_input_steps(InputSteps(255, 0.5))
    assert model.elbo(container(PIXELS > 127)).elbo == model.elbo(PIXELS).elbo
