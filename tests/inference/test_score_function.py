import numpy as np
import pytest
from builders import random_model, random_rows
from solved_models import MIXTURE

from vaeber import (
    VAE,
    Dense,
    Encoder,
    Gaussian,
    Prior,
    ScaleHead,
    gradient_variance,
    score_function_gradient,
)


def flat(result):
    return np.concatenate([part.ravel() for part in result.gradient.values()])


@pytest.mark.parametrize("baseline", [False, True])
@pytest.mark.parametrize(("likelihood", "prior"), [("bernoulli", Prior()), ("head", MIXTURE)])
def test_both_gradients_agree_in_the_mean(likelihood, prior, baseline):
    model = random_model(d=4, likelihood=likelihood, prior=prior)
    x = random_rows(model, 2)
    expected = model.gradient(x, n_samples=2**13)
    copies = np.tile(x, (1500, 1))
    runs = [score_function_gradient(model, copies, 2, s, baseline=baseline) for s in range(20)]
    gradients = np.array([flat(run) for run in runs])
    error = gradients.std(axis=0, ddof=1) / np.sqrt(len(runs))
    assert np.all(np.abs(gradients.mean(axis=0) - flat(expected)) < 5 * error + 2e-3)
    encoder = slice(model.n_encoder_parameters)
    assert np.linalg.norm(error[encoder]) < 0.1 * np.linalg.norm(flat(expected)[encoder])
    assert np.mean([run.value for run in runs]) == pytest.approx(expected.value, abs=0.05)


def test_variances_match_their_closed_forms():
    # With q = p(z) = N(0, 1), x = 0 and p(x | z) = N(z, 1), f = -(z^2 + c) / 2 for c = log 2 pi.
    # In mu, the two estimators are f z and -z.
    zero = Dense([[0.0]])
    model = VAE(Encoder([], zero, ScaleHead(zero, "logvar")), [Dense([[1.0]])], Gaussian(1.0))
    c, n = np.log(2 * np.pi), 50
    chunks = iter([np.zeros((1, 1))] * 2)
    result = gradient_variance(model, chunks, n_samples=n, n_pairs=500)
    score, reparameterised = (
        2 * n * variances["encoder.mean.bias"][0]
        for variances in (result.score_function_per_parameter, result.reparameterised_per_parameter)
    )
    assert score == pytest.approx((15 + 6 * c + c * c) / 4, rel=0.15)
    assert reparameterised == pytest.approx(1, rel=0.15)
    # In logvar they are f (z^2 - 1) / 2 and -z^2 / 2, each with mean -1 / 2.
    ratio = ((15 + 6 * c + c * c) / 4 + (78 + 20 * c + 2 * c * c) / 16 - 1 / 4) / (1 + 1 / 2)
    assert abs(result.ratio - ratio) < result.mc_error < 0.25 * ratio


def test_the_bar_of_the_ratio_has_the_width_of_its_noise():
    model = random_model(d=4)
    x = random_rows(model, 2)
    results = [gradient_variance(model, x, 4, n_pairs=30, seed=seed) for seed in range(40)]
    noise = np.std([result.ratio for result in results])
    assert 1.8 < np.median([result.mc_error for result in results]) / noise < 4


def test_reparameterisation_has_the_least_variance_and_a_baseline_helps():
    model = random_model(d=30)
    x = random_rows(model, 10)
    plain, helped = (gradient_variance(model, x, 4, baseline=b) for b in (False, True))
    assert plain.ratio > 10 * helped.ratio > 10
    total = sum(part.sum() for part in plain.score_function_per_parameter.values())
    assert total == pytest.approx(plain.score_function)


@pytest.mark.parametrize("call", [score_function_gradient, gradient_variance])
def test_bad_input_is_named(call):
    model = random_model()
    x = random_rows(model, 4)
    with pytest.raises(ValueError, match="n_samples >= 2"):
        call(model, x, baseline=True)
    for cell, words in ((np.nan, "nan at row 3, column 1"), (255, "row 3, column 1.*x / 255")):
        x[3, 1] = cell
        with pytest.raises(ValueError, match=words):
            call(model, iter([x[:2], x[2:]]))
    x[3, 1] = 1e30
    with pytest.raises(OverflowError, match="row 3"):
        call(random_model(likelihood="fixed", dtype=np.float32), x)
