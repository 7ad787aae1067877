"""Whatever has labels is matched to the model's features by them."""

from collections import namedtuple
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from builders import random_model

import vaeber
from vaeber.sklearn import VAEDensity

X = np.random.default_rng(0).normal(size=(40, 3)) * [1, 10, 100] + [0, 50, 2000]
NAMELESS = random_model(3, likelihood="fixed")
NAMED = replace(NAMELESS, feature_names=list("abc"))
FRAME = pd.DataFrame(X, columns=list("abc"))
LABELS = {
    "mixed": ["a", "b", 2020],
    "years": [2018, 2019, 2020],
    "cut from a wider frame": [1, 2, 3],
    "picked from a wider frame": [2, 0, 1],
    "wavelengths": [0.4, 0.5, 0.6],
    "days": pd.date_range("2024-01-01", periods=3),
    "two levels": pd.MultiIndex.from_tuples([("a", 1), ("a", 2), ("b", 1)]),
}


def scores(model, x):
    return pytest.approx(model.elbo(x).elbo_per_point, rel=1e-6)


@pytest.mark.parametrize("labels", LABELS)
def test_labels_of_any_type_survive_fit_and_a_file(labels, tmp_path):
    frame = pd.DataFrame(X, columns=LABELS[labels])
    vaeber.fit(frame, epochs=1).model.save(tmp_path / "m")
    model = vaeber.load(tmp_path / "m")
    for x in (frame.iloc[:, ::-1], iter([frame[:9], frame.iloc[9:, ::-1]])):
        assert model.elbo(x).elbo_per_point == scores(model, X)
    assert model.elbo(frame.iloc[0].iloc[::-1]).elbo_per_point == scores(model, X[:1])
    with pytest.raises(ValueError, match="no column named"):
        model.elbo(frame.iloc[:, [0, 2]])


def test_an_estimator_matches_numbers_as_labels():
    frame = pd.DataFrame(X, columns=LABELS["years"])
    density = VAEDensity(epochs=1).fit(frame)
    assert density.score(frame.iloc[:, ::-1]) == pytest.approx(density.score(X))


@pytest.mark.parametrize(
    "rows",
    [
        lambda frame: frame.iloc[0],
        lambda frame: [frame.iloc[0]],
        lambda frame: (row for _, row in frame.iterrows()),
        lambda frame: frame.itertuples(),
        lambda frame: list(frame.itertuples(index=False)),
        lambda frame: next(frame.itertuples(index=False)),
    ],
)
@pytest.mark.parametrize("more", [{}, {"note": "text", "d": 1}])
def test_rows_with_labels(rows, more):
    frame = FRAME[:1].assign(**more).iloc[:, ::-1]
    assert NAMED.elbo(rows(frame)).elbo_per_point == scores(NAMED, X[:1])


def test_a_series_is_a_row_or_a_column():
    with pytest.raises(ValueError, match="no column named 'c'"):
        NAMED.elbo(pd.Series(X[0], list("abd")))
    assert NAMED.elbo(pd.Series(X[0])).elbo_per_point == scores(NAMED, X[:1])
    single = random_model(1, likelihood="fixed", feature_names=["b"])
    assert single.elbo(FRAME["b"].rename(index=str)).elbo_per_point == scores(single, X[:, 1])
    assert single.elbo(FRAME.iloc[0]).elbo_per_point == scores(single, X[:1, 1])
    year, frame = replace(single, feature_names=["2019"]), pd.DataFrame(X, columns=LABELS["years"])
    assert year.elbo(frame.iloc[0]).elbo_per_point == scores(single, X[:1, 1])
    assert year.elbo(pd.Series(np.zeros(3000))).n == 3000


@pytest.mark.parametrize("labels", [[0, 1, 2], [1, 2, 3], [0, 0, 1]])
def test_numbers_that_name_nothing_leave_the_columns_as_they_stand(labels):
    for model in (NAMED, NAMELESS, replace(NAMED, feature_names=["2018", "2019", "2020"])):
        assert model.elbo(pd.DataFrame(X, columns=labels)).elbo_per_point == scores(model, X)


def test_default_labels_are_names_only_if_they_hold_them_all():
    model, wider = replace(NAMED, feature_names=["1", "2", "3"]), np.c_[np.zeros(len(X)), X]
    for x in (X, wider):
        assert model.elbo(pd.DataFrame(x)).elbo_per_point == scores(model, X)


def test_default_labels_out_of_order_are_refused_without_names():
    frame = pd.DataFrame(X)
    model, turned = vaeber.fit(frame, epochs=1).model, frame.iloc[:, ::-1]
    assert model.feature_names is None
    for x in (turned, turned.iloc[0], [turned.iloc[0]], (row for _, row in turned.iterrows())):
        with pytest.raises(ValueError, match="out of order"):
            model.elbo(x)
    with pytest.raises(ValueError, match="out of order"):
        vaeber.Vaeber(iter([frame, turned]))
    with pytest.raises(ValueError, match="out of order"):
        VAEDensity(epochs=1).fit(frame).score(turned)
    with pytest.raises(ValueError, match="out of order"):
        NAMED.elbo(turned)


@pytest.mark.parametrize("labels", [["a", 0, 0], [0, 0, 1]])
def test_labels_that_repeat_give_no_names(labels):
    assert vaeber.fit(pd.DataFrame(X, columns=labels), epochs=1).model.feature_names is None


def test_named_tuples_that_lost_a_name():
    frame = pd.DataFrame(X, columns=LABELS["mixed"])
    model = replace(NAMED, feature_names=["a", "b", "2020"])
    assert model.elbo(frame.itertuples(index=False)).elbo_per_point == scores(model, X)
    with pytest.raises(ValueError, match="no column named '2020'"):
        model.elbo(frame.iloc[:, ::-1].itertuples(index=False))


def test_a_checkpoint_without_names_resumes_with_them(tmp_path):
    options = {"epochs": 2, "checkpoint": tmp_path / "run", "resume": True}
    first = vaeber.fit(X, **options).model
    again = vaeber.fit(pd.DataFrame(X, columns=LABELS["mixed"]), **options).model
    assert again.feature_names == ("a", "b", "2020")
    assert np.array_equal(again.flatten(), first.flatten())


@pytest.mark.parametrize("library", ["pandas", "polars", "pyarrow", "a row", "a named tuple"])
def test_a_name_matches_in_any_letter_case_and_with_spaces(library):
    model = replace(NAMELESS, feature_names=["model_year", "B", "c"])
    frame = pd.DataFrame(X[:1, ::-1], columns=["C", "b", "Model Year"])
    forms = {
        "pandas": lambda: frame,
        "polars": lambda: pytest.importorskip("polars").DataFrame(frame.to_dict("list")),
        "pyarrow": lambda: pytest.importorskip("pyarrow").table(frame),
        "a row": lambda: frame.iloc[0],
        "a named tuple": lambda: namedtuple("Row", "C b Model_Year")(*X[0, ::-1]),
    }
    assert model.elbo(forms[library]()).elbo_per_point == scores(model, X[:1])
    with pytest.raises(ValueError, match="more than one column named 'model_year'"):
        model.elbo(frame.assign(MODEL_YEAR=1))


def test_the_placeholders_of_itertuples_are_no_names():
    model, frame = replace(NAMELESS, feature_names=list("210")), FRAME.set_axis(list("210"), axis=1)
    assert model.elbo(list(frame.itertuples(index=False))).elbo_per_point == scores(model, X)


def test_compare_matches_spellings():
    assert vaeber.compare(NAMED, replace(NAMED, feature_names=list("ABC")), FRAME).difference == 0
