from dataclasses import replace

import numpy as np
import pytest
from builders import LIKELIHOODS, random_model, random_rows

import vaeber
from vaeber import Gaussian, Prior, Scaler

A, B = (
    random_model(likelihood="fixed"),
    random_model(m=5, likelihood="head", dtype=np.float32, seed=1),
)
X = random_rows(A, 50)


@pytest.mark.parametrize("metric", ["elbo", "log_likelihood"])
def test_it_subtracts_what_each_model_gives(backend, metric):
    r = vaeber.compare(A, B, iter([X[:7], X[7:]]), 20, 5, metric=metric, backend=backend)
    a, b = (getattr(model, metric)(X, 20, 5, backend=backend) for model in (A, B))
    difference = a[f"{metric}_per_point"] - b[f"{metric}_per_point"]
    np.testing.assert_allclose(r.difference_per_point, difference, atol=1e-4)
    assert (r.a, r.b, r.difference) == pytest.approx(
        (a[metric], b[metric], difference.mean()), abs=1e-4
    )
    assert r.standard_error == pytest.approx(difference.std(ddof=1) / np.sqrt(50), rel=1e-4)
    assert r.interval[0] < r.difference - 2 * r.standard_error


def test_pairing_cancels_shared_noise(backend):
    assert vaeber.compare(A, A, X, backend=backend).interval == (0, 0)
    near = replace(A, likelihood=Gaussian(0.801))
    assert vaeber.compare(A, near, X, backend=backend).mc_error < A.elbo(X).mc_error / 50


@pytest.mark.parametrize("hidden", [(), (4,)])
@pytest.mark.parametrize("likelihood", LIKELIHOODS)
def test_another_feature_order_is_the_same_model(likelihood, hidden):
    shift, order = np.arange(3), [2, 0, 1]
    a = random_model(3, hidden, 2, likelihood, scaler=Scaler(shift, 2), feature_names=list("xyz"))
    moved = {
        name: np.take(array, order, axis=array.shape.index(3))
        for name, array in a.parameters.items()
        if 3 in array.shape
    }
    b = replace(a.with_parameters(moved), scaler=Scaler(shift[order], 2), feature_names=list("zxy"))
    if likelihood == "fixed_per_feature":
        b = replace(b, likelihood=Gaussian(a.likelihood.scale[order]))
    frame = pytest.importorskip("pandas").DataFrame(random_rows(a, 5), columns=list("xyz"))
    np.testing.assert_allclose(vaeber.compare(a, b, frame, 2).difference_per_point, 0, atol=1e-11)
    with pytest.raises(ValueError, match="needs named columns"):
        vaeber.compare(a, b, frame.to_numpy())


def test_a_model_without_names_is_never_given_the_others_order():
    frame = pytest.importorskip("pandas").DataFrame(X, columns=list("abcdefg"))
    named = replace(B, feature_names=list("abcdefg"))
    for rows in (frame, X):
        r = vaeber.compare(A, named, rows)
        assert (r.a, r.b) == pytest.approx((A.elbo(rows).elbo, named.elbo(rows).elbo))
    for pair, unnamed in ((A, named), "a"), ((named, A), "b"):
        with pytest.raises(ValueError, match=f"{unnamed} has no feature names"):
            vaeber.compare(*pair, frame.iloc[:, ::-1])
        with pytest.raises(ValueError, match="must have 7 columns"):
            vaeber.compare(*pair, frame.assign(extra=1.0))


def test_it_records_whether_the_data_were_binary():
    model, x = random_model(), np.eye(7)
    assert vaeber.compare(model, model, x).binary is True
    assert vaeber.compare(model, model, iter([x / 2, x])).binary is False
    assert vaeber.compare(A, B, x).binary is None


def test_a_mixture_prior_on_either_side_means_estimator_a():
    r = vaeber.compare(A, replace(A, prior=Prior(0, 1, [1, 1])), X)
    assert (r.estimator, r.difference) == ("A", pytest.approx(0, abs=1e-12))


def test_missing_rows_overflow_and_too_little_for_an_interval(backend):
    x = np.vstack([X, np.full(7, np.nan)])
    with pytest.raises(ValueError, match="row 50"):
        vaeber.compare(A, B, x, backend=backend)
    r = vaeber.compare(A, B, x, nan_policy="omit", backend=backend)
    assert (*r.interval, r.n_missing) == pytest.approx(
        (*vaeber.compare(A, B, X).interval, 1), abs=1e-3
    )
    assert np.isnan(vaeber.compare(A, B, x, nan_policy="propagate", backend=backend).difference)
    assert np.isnan(
        [vaeber.compare(A, B, X[:1]).interval, vaeber.compare(A, B, X, 1).interval]
    ).all()
    x[50] = 1e30
    with pytest.warns(RuntimeWarning, match="row 50"):
        assert vaeber.compare(A, B, x, backend=backend).difference == np.inf


@pytest.mark.parametrize(
    ("b", "message"),
    [
        (random_model(), "do not compare"),
        (random_model(4, likelihood="fixed"), "7 features, but b has 4"),
        (replace(B, encoder=None), "b has no encoder"),
        (replace(B, feature_names=list("abcdefz")), "feature 'g'"),
    ],
)
def test_refusals(b, message):
    with pytest.raises(ValueError, match=message):
        vaeber.compare(replace(A, feature_names=list("abcdefg")), b, X)
