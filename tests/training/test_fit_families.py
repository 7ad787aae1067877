"""`fit` under each family, on rows from a model whose log-likelihood is known."""

import tracemalloc

import numpy as np
import pytest
from scipy import sparse

import vaeber
from vaeber import VAE, Dense, fit

TRUE = {
    "continuous_bernoulli": vaeber.ContinuousBernoulli(),
    "laplace": vaeber.Laplace(0.5),
    "student_t": vaeber.StudentT(0.5, 3),
    "categorical": vaeber.Categorical(3),
    "multinomial": vaeber.Multinomial(),
    "poisson": vaeber.Poisson(),
    "negative_binomial": vaeber.NegativeBinomial(1.5),
    "zinb": vaeber.ZeroInflatedNegativeBinomial(0.3, 5),
}
MIXED = [(3, "categorical"), (2, "student_t"), (3, "zinb"), (4, "multinomial")]


def source(groups):
    likelihood = [(count, TRUE[name]) for count, name in groups]
    width = sum(count * getattr(family, "classes", 1) for count, family in likelihood)
    gain = 4 if groups[0][1] == "continuous_bernoulli" else 1
    weight = gain * np.linspace(-1.2, 1.2, width)[None, np.random.default_rng(0).permutation(width)]
    return VAE(None, [Dense(weight, np.ones(width))], likelihood)


@pytest.mark.parametrize("groups", [*([(8, name)] for name in TRUE), MIXED], ids=str)
def test_it_learns_the_true_density(groups):
    truth = source(groups)
    x, new = truth.sample(3000, total=20), truth.sample(300, 1, total=20)
    wide = np.zeros((300, 1))
    best = truth.log_likelihood(new, mu=wide, logvar=wide, n_samples=64).log_likelihood
    likelihood = groups if len(groups) > 1 else groups[0][1]
    model = fit(x, 1, 16, likelihood, 60, learning_rate=0.005).model
    first = fit(x, 1, 16, likelihood, 1, learning_rate=1e-9).model
    assert first.elbo(new).elbo < best - 0.8
    assert best - 0.35 < model.log_likelihood(new, 64).log_likelihood < best + 0.1


@pytest.mark.parametrize("method", ["aevb", "wake-sleep"])
def test_the_backends_train_alike(method):
    x = source(MIXED).sample(40, total=9)
    options = {"batch_size": 20, "dtype": "float64", "method": method}
    ours, twin = (
        fit(x, 2, 5, MIXED, 2, backend=name, **options).model for name in ("auto", "python")
    )
    np.testing.assert_allclose(ours.flatten(), twin.flatten(), atol=1e-7)


def test_an_instance_fixes_its_values_and_a_run_resumes(tmp_path):
    x, likelihood = (
        source(MIXED).sample(40, total=9),
        [(3, vaeber.Categorical(5)), (2, vaeber.StudentT(2, 4)), (7, "poisson")],
    )
    options = {"checkpoint": tmp_path / "run", "resume": True}
    fit(x, 2, 5, likelihood, 1, **options)
    model = fit(x, 2, 5, likelihood, 3, **options).model
    np.testing.assert_array_equal(model.flatten(), fit(x, 2, 5, likelihood, 3).model.flatten())
    assert model.terms[0].classes == 5
    np.testing.assert_allclose(np.exp(model.terms[1].fixed[1:]), [[4, 4], [4, 4]], 1e-6)


def test_each_categorical_column_has_its_own_classes():
    x = np.random.default_rng(0).integers([2, 2, 7], size=(200, 3))
    model = fit(x, likelihood="categorical", epochs=1).model
    assert [(term.width, term.classes) for term in model.terms] == [(2, 2), (1, 7)]
    assert model.elbo(x).recon == pytest.approx(-np.log(28), abs=0.7)


@pytest.mark.parametrize(
    ("likelihood", "message"),
    [
        ("poisson", "-1.0 at row 1, column 2, but a Poisson"),
        ([(2, "categorical"), (1, "laplace")], "0.5 at row 2, column 0, but a Categorical"),
        ([(2, "poisson")], "covers 2 columns, but there are 3"),
        (["poisson"], "must list"),
        ("counts", "likelihood must be one of"),
    ],
)
def test_mistakes_are_named(likelihood, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fit([[1, 1, 1], [0, 2, -1], [0.5, 1, 1]], likelihood=likelihood)


def test_sparse_counts_are_never_dense_whole():
    x = sparse.random_array((8000, 2000), density=0.002, rng=0, format="csr").ceil()
    tracemalloc.start()
    model = fit(x, 2, 4, "poisson", 1, covariates=np.arange(8000) % 3).model
    model.elbo(x, 1, covariates=np.arange(8000) % 3)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.shape[0] * x.shape[1] * 8 / 4


def test_it_goes_on_from_its_own_model_with_the_same_options():
    x = source(MIXED).sample(40, total=9)
    model = fit(x, 2, (5, 6), MIXED, 1).model
    assert not hasattr(model, "decoder")
    fit(x, 2, (5, 6), MIXED, 1, model=model)
    for other in {"hidden": (6, 5)}, {"likelihood": "poisson"}:
        with pytest.raises(ValueError, match="describes a new model"):
            fit(x, model=model, **other)


def test_what_compares():
    x = np.random.default_rng(0).integers(3, size=(30, 4))
    poisson, classes, shares = (
        fit(x, likelihood=name, epochs=1).model
        for name in ("poisson", "categorical", "multinomial")
    )
    assert vaeber.compare(classes, poisson, x).difference > 0
    with pytest.raises(ValueError, match="takes a total as given"):
        vaeber.compare(poisson, shares, x)
    x[7, 1] = 3
    with pytest.raises(ValueError, match="row 7, column 1, but a Categorical"):
        vaeber.compare(poisson, classes, x)
    with pytest.raises(ValueError, match="row 0, column 0, but a Poisson"):
        poisson.encode(-1 - x)
