"""What `fit` makes of a table's columns, gaps and wild values."""

import pickle

import numpy as np
import pandas as pd
import pytest
from made_up import QUICK, holed, orders, orders_model, sensors
from scipy import stats
from sklearn.metrics import roc_auc_score

import vaeber
from vaeber.training import choices

pytestmark = pytest.mark.filterwarnings("ignore:fit (set aside|left out)")
FAULTY = np.arange(1000) < 100
RANDOM = np.random.default_rng(0)


def area(model, rows):
    return roc_auc_score(FAULTY, -model.elbo(rows).elbo_per_point)


@pytest.mark.parametrize("wild", [1, 80])
def test_wild_values_are_left_out_and_reported(wild):
    x, new = sensors(1000), sensors(1000, seed=1)
    x[:wild, 2], new[:100, 2] = -9999, new[:100, 2] + 3
    with pytest.warns(UserWarning, match=rf"wild values in the columns 2 \({wild}, such as -9999"):
        run = vaeber.fit(x, **QUICK)
    assert run.left_out == {2: wild}
    assert run.model.scaler.scale[2] == pytest.approx(x[wild:, 2].std())
    assert area(run.model, new) > 0.995
    assert not run.model.takes_gaps
    assert len(run.model.decoder) == 2
    assert area(vaeber.fit(x, model=run.model, epochs=5, learning_rate=0.01).model, new) > 0.995


def test_wild_values_set_no_p_value_and_can_be_kept():
    x, new = sensors(400), sensors(50, seed=1)
    x[:12, 0], new[:, 1] = -500, new[:, 1] + 100
    assert vaeber.fit(x, epochs=5, validation=0.1).model.p_value(new).max() < 0.003
    assert vaeber.fit(x, epochs=1, keep_wild=True).model.scaler.scale[0] > 88


def test_named_families_keep_their_tails():
    counts = RANDOM.poisson(np.exp(RANDOM.normal(-2, 1.5, (2000, 5))))
    assert vaeber.fit(counts, likelihood="poisson", epochs=1).left_out == {}
    counts[7, 2] = 10**6
    assert vaeber.fit(counts, likelihood="poisson", epochs=1).left_out == {2: 1}
    assert (
        vaeber.fit(RANDOM.standard_t(3, (2000, 3)), likelihood="student_t", epochs=1).left_out == {}
    )


def test_none_is_a_category_and_so_is_na_among_codes():
    words = {
        "plan": ["None", "Pro", "?"],
        "region": ["NA", "EU", "APAC"],
        "sex": ["NA", "male", "female"],
    }
    frame = pd.DataFrame({name: np.tile(cells, 10) for name, cells in words.items()})
    model = vaeber.fit(frame, epochs=1).model
    assert [c.levels for c in model.schema.columns] == [
        ("None", "Pro"),
        ("APAC", "EU", "NA"),
        ("female", "male"),
    ]
    assert (model.impute(frame) != frame)[:3].to_numpy().tolist() == [
        [0, 0, 1],
        [0, 0, 0],
        [1, 0, 0],
    ]
    assert vaeber.fit(frame.set_axis(range(3), axis=1), epochs=1).model.feature_names == (
        "0",
        "1",
        "2",
    )


def test_spellings_of_one_category_match():
    model = vaeber.fit(pd.DataFrame({"a": ["é", "-x"] * 9, "b": ["yes", "no"] * 9}), epochs=1).model
    new = pd.DataFrame({"a": ["e\u0301", "'-X."], "b": [True, False]})
    assert model.elbo(new) == model.elbo([[1, 1], [0, 0]])


def test_impute_keeps_the_types_of_a_frame():
    pl, pa = pytest.importorskip("polars"), pytest.importorskip("pyarrow")
    rows = holed(orders(100)[["height", "floor", "express", "items", "box"]], 0.1)
    rows = rows.astype({"height": "f4", "floor": "Int64", "express": "boolean", "items": "Int64"})
    sizes = pd.CategoricalDtype(["small", "medium", "large", "huge"], ordered=True)
    rows = rows.astype({"floor": "category", "box": sizes})
    model = vaeber.fit(rows, epochs=1).model
    filled = model.impute(rows)
    assert filled.dtypes.equals(rows.dtypes)
    assert filled.notna().all(axis=None)
    assert filled.mask(rows.isna()).equals(rows)
    for other in (
        pl.from_pandas(rows.astype({"floor": "Int64"})),
        pa.table(rows.astype({"box": str})),
    ):
        assert model.impute(other)["items"].to_numpy().dtype == np.int64
        assert model.elbo(model.impute(other)) == model.elbo(filled)


def test_heavy_tails_ties_and_images_are_not_wild():
    amounts = RANDOM.exponential(size=2000) * (RANDOM.random(2000) < 0.03)
    x = np.c_[RANDOM.exponential(size=2000), amounts, np.arange(2000) == 7, np.full(2000, 1e-6)]
    assert vaeber.fit(x, epochs=1).left_out == {}
    x[5, 1:] = -9999
    assert vaeber.fit(x, epochs=1).left_out == {1: 1, 2: 1, 3: 1}
    pixels = RANDOM.integers(0, 3, (200, 36))
    pixels[3, 3] = 255
    run = vaeber.fit(pixels / 255, epochs=1)
    assert (run.left_out, run.options["scale"], run.options["min_scale"]) == ({}, "head", 0.1)


@pytest.mark.native
def test_the_default_floor_hides_no_precise_sensor():
    new = sensors(1000, 0.01, 1)
    new[:100, 2] += 0.1
    model = vaeber.fit(sensors(2000, 0.01), validation=None, n_threads=1).model
    assert area(model, new) > 0.98


def test_a_floor_follows_its_columns_resolution(tmp_path):
    x = sensors(3000)
    x[:, 0], x[:, 1] = x[:, 0].round(1), x[:, 1].round()
    model = vaeber.fit(x, epochs=1).model
    floors = np.exp(model.likelihood.scale.clip[0] / 2)
    np.testing.assert_allclose(floors, [0.1 / 12**0.5 / x[:, 0].std(), 0.1, 0.002, 0.002, 0.002])
    model.save(tmp_path / "m")
    assert vaeber.load(tmp_path / "m").likelihood == model.likelihood


def test_a_tiny_constant_that_jumps_is_flagged():
    x, new = (np.c_[sensors(n, seed=n), np.full(n, 1e-6)] for n in (300, 1000))
    new[:100, 5] = 1e-2
    assert area(vaeber.fit(x, epochs=5).model, new) == 1


def test_each_column_gets_a_family_or_is_set_aside():
    with pytest.warns(UserWarning, match=r"set aside the columns 'id' \(ids\), 'placed' \(times\)"):
        model = vaeber.fit(orders(), epochs=1).model
    assert {column.name: column.family for column in model.schema.columns} == {
        "height": "gaussian",
        "box": "categorical",
        "price": "lognormal",
        "express": "bernoulli",
        "items": "negative_binomial",
        "floor": "categorical",
        "weight": "gaussian",
    }
    assert list(model.schema.set_aside) == ["id", "placed", "note", "spare"]
    assert model.schema.columns[1].levels == ("large", "medium", "small")
    assert (
        vaeber.fit(orders()[["express", "items"]].to_numpy(float), epochs=1).likelihood
        == "gaussian"
    )


@pytest.mark.parametrize(
    ("name", "values", "outcome"),
    [
        ("x", np.arange(1, 101), "ids or times"),
        ("x", RANDOM.permutation(100), "ids or times"),
        ("t", np.arange(100) / 4, "times"),
        ("x", np.arange(100) / 4, "gaussian"),
        ("salary", np.sort(RANDOM.integers(4e4, 9e4, 100)), "gaussian"),
        ("runtime", 3e9 + RANDOM.normal(size=100), "gaussian"),
        ("key", RANDOM.integers(2**55, 2**56, 100), "ids"),
        ("x", np.append(RANDOM.poisson(1, size=300), [-1] * 5), "negative_binomial"),
        ("x", np.append(RANDOM.integers(2, size=300), [99] * 99), "bernoulli"),
        ("customerId", RANDOM.integers(50, size=100), "ids"),
        ("created_at", 1.7e9 + RANDOM.normal(size=100), "times"),
        ("date", 20240101 + RANDOM.integers(28, size=100), "times"),
        ("humid", RANDOM.integers(40, 90, size=100), "gaussian"),
        ("time", np.sort(RANDOM.normal(size=100)), "gaussian"),
        ("x", RANDOM.integers(24, size=1000), "gaussian"),
        ("x", RANDOM.poisson(4, size=1000), "negative_binomial"),
        ("x", np.append(RANDOM.poisson(1, size=300), -9999), "negative_binomial"),
        ("x", np.append(RANDOM.lognormal(size=1000), -1), "lognormal"),
        ("x", RANDOM.lognormal(size=300) * RANDOM.integers(2, size=300), "lognormal"),
        ("x", RANDOM.lognormal(size=300) - 1, "gaussian"),
    ],
)
def test_the_choice_for_numbers(name, values, outcome):
    choice = choices.for_numbers(name, values.astype(float), len(values), None)
    assert (choice if isinstance(choice, str) else choice.column.family) == outcome


@pytest.mark.parametrize(
    "spelling", ["2024-03-0{}", "0{}/03/24", "{}.3.2024", "{} Mar 2024", "March {}, 2024", "1{}:30"]
)
def test_dates_are_set_aside_however_they_are_spelled(spelling):
    counts = np.array([50, 50])
    assert choices.for_text("x", [spelling.format(k) for k in (1, 2)], counts, False) == "times"
    assert choices.for_text("x", ["10-19", "Mar", "1.10.2"], counts, False).high == 2


def test_one_option_overrides_any_choice():
    asked = {"Items": "poisson", "id": "gaussian", "price": "ignore", "placed": "categorical"}
    model = vaeber.fit(orders(), likelihood=asked | {"height": "lognormal"}, epochs=1).model
    families = {column.name: column.family for column in model.schema.columns}
    assert [families.get(key.lower()) for key in asked] == [
        "poisson",
        "gaussian",
        None,
        "categorical",
    ]
    assert families["height"] == "lognormal"
    again = vaeber.fit(
        orders(), likelihood=vaeber.fit(orders(), epochs=1).options["likelihood"], epochs=1
    )
    assert again.model.feature_names == orders_model().feature_names
    with pytest.raises(ValueError, match=r"2.5 at row 0, column 5 \('items'\), but a Poisson"):
        model.elbo(orders().assign(items=2.5))


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (orders(), {"likelihood": {"cost": "gaussian"}}, "names 'cost', which is no column"),
        (orders(), {"likelihood": {"price": "gamma"}}, "likelihood of 'price' must be one of"),
        (orders(), {"likelihood": {"box": "gaussian"}}, "must hold real numbers"),
        (orders(), {"likelihood": {"box": "ignore"}, "scaler": None}, "cannot be set beside"),
        (orders()[["id", "note"]], {}, r"no column to model: 'id' \(ids\)"),
        (sensors(20), {"likelihood": {"0": "poisson"}}, "columns have names"),
        (sensors(20) * [1, np.nan, 1, 1, 1], {}, "column 1 of x has no value"),
        (pd.DataFrame({"a": [1.5, 2, 3, "n.d."]}), {}, "'n.d.' at row 3, column 0"),
    ],
)
def test_bad_tables_are_named(rows, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        vaeber.fit(rows, epochs=1, **options)


def test_a_logarithm_has_its_jacobian(backend):
    frame = pd.DataFrame(np.exp(sensors(200) - 20), columns=list("abcde"))
    model = vaeber.fit(frame, 2, (), epochs=3).model
    assert {column.family for column in model.schema.columns} == {"lognormal"}
    p, (shift, scale) = model.parameters, (model.scaler.shift, model.scaler.scale)
    weight, variances = p["decoder.0.weight"], np.exp(p["decoder.scale.bias"])
    covariance = (weight.T @ weight + np.diag(variances)) * np.outer(scale, scale)
    logs = np.log(frame[:8].to_numpy())
    truth = stats.multivariate_normal(shift + scale * p["decoder.0.bias"], covariance).logpdf(logs)
    got = model.log_likelihood(frame[:8], backend=backend).log_likelihood_per_point
    np.testing.assert_allclose(got, truth - logs.sum(axis=1), atol=0.03)


def test_a_value_outside_a_chosen_family_costs_the_penalty_and_is_blamed(backend):
    model, rows = orders_model(), orders(6, 1).astype({"items": float, "express": float})
    odd = {"box": "crate", "price": -3.0, "items": 2.5, "floor": 4, "express": 0.5}
    for row, (name, value) in enumerate(odd.items()):
        rows.loc[row, name] = value
    result = model.elbo(rows, backend=backend, check=True)
    assert result.n_impossible == 5
    assert (abs(result.elbo_per_point[:5] + 1050) < 50).all()
    assert result.elbo_per_point[5] > -30
    blamed = model.explain(rows[:5], backend=backend).argmax(axis=1)
    assert [model.feature_names[at] for at in blamed] == list(odd)
    assert np.isfinite(model.encode(rows, backend=backend)).all()


def test_planted_cells_are_named_first():
    model, rows = orders_model(), orders(200, 1)
    planted = RANDOM.choice(["height", "price", "weight"], len(rows))
    for name in set(planted):
        rows.loc[planted == name, name] += 5 * rows[name].std()
    named = np.array(model.feature_names)[model.explain(rows).argmax(axis=1)]
    assert (named == planted).mean() >= 0.95


def test_samples_hold_only_possible_values():
    model = orders_model()
    rows = pd.DataFrame(model.schema.spelled(model.sample(2000)))
    assert set(rows.box) == {"small", "medium", "large"}
    assert set(rows.floor) == {1, 2, 3}
    assert rows.equals(rows.round({"price": 2, "items": 0, "height": 1}))
    assert rows.price.median() == pytest.approx(orders().price.median(), rel=0.2)
    assert rows.height.corr(rows.weight) > 0.9
    assert model.elbo(rows) == model.elbo(model.sample(2000))
    assert model.elbo(rows).n_impossible == 0


def test_every_kind_of_table_gives_the_same_model_and_scores():
    pl, pa = pytest.importorskip("polars"), pytest.importorskip("pyarrow")
    frame = orders(80)
    frame.loc[3, "box"], frame.loc[5, "height"] = None, np.nan
    expected = vaeber.fit(frame, epochs=1).model
    typed = frame.astype({"box": "category", "placed": "datetime64[s]", "items": "Int64"})
    sloppy = frame.assign(
        box=frame.box.where(frame.id % 2 == 0, " " + frame.box.str.upper()).fillna("?")
    )
    for other in typed, sloppy, pl.from_pandas(typed), pa.table(typed), frame.astype(object):
        np.testing.assert_array_equal(
            vaeber.fit(other, epochs=1).model.flatten(), expected.flatten()
        )
        assert expected.elbo(other) == expected.elbo(frame)
        filled = expected.impute(other)
        assert (type(filled), filled.shape) == (type(other), other.shape)
        assert expected.elbo(filled) == expected.elbo(expected.impute(frame))
        assert expected.elbo(filled).n_marginalized == 0
    cells = frame[list(expected.feature_names)].to_numpy()
    for other in cells, cells.tolist(), iter([frame[:9], frame[9:]]):
        assert expected.elbo(other).elbo == pytest.approx(expected.elbo(frame).elbo, rel=1e-12)
    assert expected.elbo(frame.iloc[3]).elbo == expected.elbo(frame).elbo_per_point[3]


def test_rows_with_gaps_all_train_and_are_scored_by_default():
    model, whole = orders_model(0.3), orders(300, 1)
    new = holed(whole, 0.2, 1)
    assert model.elbo(new).n_missing == 0
    assert model.elbo(new, nan_policy="omit").n_missing == model.elbo(new).n_marginalized > 200
    with pytest.raises(ValueError, match="holds nan"):
        orders_model().elbo(new)
    assert model.elbo(whole).elbo > orders_model().elbo(whole).elbo - 1.5
    filled = model.impute(new)
    assert (filled.height - whole.height)[new.height.isna()].std() < 4
    assert (filled.box == whole.box)[new.box.isna()].mean() > 0.75
    assert filled.note.equals(new.note)
    assert np.isfinite(model.reconstruct(new)).all()


def test_a_column_that_is_nearly_empty_costs_no_row():
    x = sensors(1000)
    x[30:, 1] = np.nan
    run = vaeber.fit(x, **QUICK)
    assert run.history[0].rows_seen == 1000
    assert (run.model.impute(x) - sensors(1000))[:, 1].std() < 0.6


@pytest.mark.parametrize("method", ["aevb", "wake-sleep", "mcem", "full-vb"])
def test_both_backends_train_alike_on_a_table_with_gaps(method):
    frame, dose = holed(orders(60), 0.05), pd.Series(np.arange(60) % 7, name="dose")
    options = {"epochs": 2, "hidden": 5, "method": method, "dtype": "float64", "covariates": dose}
    options |= {"validation": frame[:2].assign(dose=1)}
    ours, twin = (vaeber.fit(frame, backend=name, **options) for name in ("auto", "python"))
    np.testing.assert_allclose(ours.model.flatten(), twin.model.flatten(), atol=1e-7)
    np.testing.assert_allclose(np.array(ours.history)[:, 3], np.array(twin.history)[:, 3])


def test_a_tables_model_is_stored_whole_and_resumes(tmp_path):
    model, new = orders_model(0.3), holed(orders(20, 1), 0.1)
    model.save(tmp_path / "m")
    for copy in vaeber.load(tmp_path / "m"), pickle.loads(pickle.dumps(model)):
        assert copy.schema == model.schema
        np.testing.assert_array_equal(copy.p_value(new), model.p_value(new))
    frame = holed(orders(60), 0.1)
    vaeber.fit(frame, epochs=1, checkpoint=tmp_path / "run")
    resumed = vaeber.fit(frame, epochs=3, checkpoint=tmp_path / "run", resume=True).model
    np.testing.assert_array_equal(resumed.flatten(), vaeber.fit(frame, epochs=3).model.flatten())
    assert vaeber.fit(new, model=orders_model(), epochs=1).model.takes_gaps


def test_models_compare_only_on_the_same_categories():
    rows, model = orders(50, 1), orders_model()
    assert vaeber.compare(model, vaeber.fit(orders(), epochs=1).model, rows).interval[0] > 0
    other = vaeber.fit(orders().replace({"box": {"small": "tiny"}}), epochs=1).model
    with pytest.raises(ValueError, match="different categories of 'box'"):
        vaeber.compare(model, other, rows)
