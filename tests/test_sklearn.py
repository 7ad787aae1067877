import pickle

import numpy as np
import pytest

pytest.importorskip("sklearn")

from scipy import sparse, stats
from sklearn.base import clone
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_checks

from vaeber.sklearn import VAEDensity, VAEOutlierDetector

TINY = {"epochs": 2, "hidden": 4, "n_samples": 4, "random_state": 0}
LINEAR = {"hidden": (), "epochs": 60, "learning_rate": 0.02, "random_state": 0}
WEIGHT = np.random.default_rng(0).normal(size=(2, 6))
TRUTH = stats.multivariate_normal(np.arange(6), WEIGHT.T @ WEIGHT + 0.25 * np.eye(6))
TRAIN, TEST = TRUTH.rvs(1000, random_state=1), TRUTH.rvs(500, random_state=2)


@estimator_checks.parametrize_with_checks([VAEDensity(**TINY), VAEOutlierDetector(**TINY)])
def test_estimator_checks(estimator, check, monkeypatch):
    monkeypatch.setenv("SCIPY_ARRAY_API", "1")  # or scikit-learn skips its array API check
    check(estimator)


@pytest.mark.filterwarnings("ignore:X (has|does not have valid) feature names")
@pytest.mark.parametrize(
    "name",
    [
        "check_dataframe_column_names_consistency",
        "check_get_feature_names_out_error",
        "check_transformer_get_feature_names_out",
        "check_transformer_get_feature_names_out_pandas",
        "check_set_output_transform",
        "check_set_output_transform_pandas",
        "check_global_output_transform_pandas",
        "check_set_output_transform_polars",
    ],
)
def test_checks_of_names_and_containers(name):
    getattr(estimator_checks, name)("VAEDensity", VAEDensity(**TINY))


@pytest.mark.parametrize("scoring", ["elbo", "log_likelihood"])
@pytest.mark.parametrize("tolerance", [None, 0.02])
def test_scores_are_those_of_the_models_own_method(scoring, tolerance):
    density = VAEDensity(scoring=scoring, tolerance=tolerance, **TINY | {"n_samples": None}).fit(
        TRAIN
    )
    run = getattr(density.model_, scoring)
    expected = run(TEST[:5], seed=density.seed_, tolerance=tolerance, replicates=1)
    np.testing.assert_array_equal(density.score_samples(TEST[:5]), expected[f"{scoring}_per_point"])


def test_scores_approach_the_true_log_density():
    density = VAEDensity(latent_dim=2, **LINEAR).fit(TRAIN)
    bound = density.score(TEST)
    density.set_params(scoring="log_likelihood")
    assert bound < density.score(TEST) == pytest.approx(TRUTH.logpdf(TEST).mean(), abs=0.1)
    assert np.corrcoef(density.score_samples(TEST), TRUTH.logpdf(TEST))[0, 1] > 0.97
    assert (density.inverse_transform(density.transform(TEST)) - TEST).std() < 0.5
    np.testing.assert_allclose(np.cov(density.sample(5000, 0).T), TRUTH.cov, atol=0.4)


def test_a_grid_search_over_a_pipeline_finds_the_latent_size():
    pipeline = make_pipeline(StandardScaler(), VAEDensity(**LINEAR))
    search = GridSearchCV(pipeline, {"vaedensity__latent_dim": [1, 2]}, cv=2).fit(TRAIN)
    assert search.best_params_ == {"vaedensity__latent_dim": 2}
    assert list(search.best_estimator_.get_feature_names_out()) == ["vaedensity0", "vaedensity1"]


def test_the_detector_finds_rows_that_break_the_correlations():
    detector = VAEOutlierDetector(contamination=0.05, **LINEAR)
    assert 35 < np.sum(detector.fit_predict(TRAIN) == -1) < 65
    shuffled = np.random.default_rng(0).permuted(TEST, axis=0)
    decisions = detector.decision_function(np.vstack([TEST, shuffled]))
    assert roc_auc_score(np.repeat([1, -1], 500), decisions) > 0.85


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_matrix, sparse.csr_array])
def test_a_value_that_binary_columns_cannot_hold_is_an_outlier(container):
    x = (TRAIN[:100] > 3).astype(float)
    detector, new = VAEOutlierDetector(**TINY).fit(x), x[:4].copy()
    new[0, 0], new[1, 3] = 2, -1
    assert list(detector.predict(container(new[:2]))) == [-1, -1]
    scores = detector.score_samples(container(new))
    np.testing.assert_allclose(scores[2:], detector.score_samples(x[2:4]))
    assert roc_auc_score([0, 0, 1, 1], scores) == 1


def test_sparse_rows_clones_and_pickles_give_the_same_scores():
    x = (TRAIN[:100] > 3).astype(np.float32)
    density = VAEDensity(**TINY).fit(x)
    expected = density.score_samples(x)
    assert density.model_.terms.binary
    for twin in (pickle.loads(pickle.dumps(density)), clone(density).fit(sparse.csc_array(x))):
        np.testing.assert_allclose(twin.score_samples(sparse.csr_matrix(x)), expected, rtol=1e-6)
    assert clone(density).set_params(random_state=1).fit(x).score(x) != density.score(x)


def test_a_frames_names_reach_the_model():
    frame = pytest.importorskip("pandas").DataFrame(TRAIN[:50], columns=list("abcdef"))
    assert VAEOutlierDetector(**TINY).fit(frame).model_.feature_names == tuple("abcdef")


@pytest.mark.parametrize(
    ("name", "value"),
    [("contamination", 0.7), ("scoring", "kl"), ("n_samples", 0), ("latent_dim", 0)],
)
def test_a_bad_parameter_is_named_at_fit(name, value):
    detector = VAEOutlierDetector(**TINY | {name: value})
    with pytest.raises(ValueError, match=name):
        detector.fit(TRAIN)


@pytest.mark.parametrize(("dtype", "wild"), [(np.float32, 1e20), (np.float64, 1e300)])
def test_a_row_that_overflows_is_finite_and_lowest(dtype, wild):
    x = np.random.default_rng(0).normal(size=(60, 4)).astype(dtype)
    detector = VAEOutlierDetector(**TINY).fit(x)
    x[0, 1], x[1, 1] = wild, 1e9
    scores = detector.decision_function(x)
    assert -np.inf < scores[0] < scores[1] < scores[2:].min()
