"""Each family's mathematics, against SciPy and against itself."""

import numpy as np
import pytest
from scipy import special, stats

from vaeber.model.families import FAMILIES, Family, ScaleFamily

REFERENCES = {
    "bernoulli": lambda logit: stats.bernoulli(special.expit(logit)),
    "gaussian": lambda mean, logvar: stats.norm(mean, np.exp(logvar / 2)),
}


@pytest.fixture(params=FAMILIES)
def case(request):
    """A family, 20,000 equal rows of its outputs, draws from it, and SciPy's distribution."""
    family, random = FAMILIES[request.param], np.random.default_rng(0)
    row = random.normal(size=(1 + issubclass(family, ScaleFamily), 1, 5))
    outputs = list(row.repeat(20_000, axis=1))
    return family, outputs, family.sample(outputs, random), REFERENCES[request.param](*row)


def test_the_density_and_the_mean(case):
    family, outputs, x, reference = case
    expected = reference.logpmf(x) if family.discrete else reference.logpdf(x)
    np.testing.assert_allclose(family.log_density(x, outputs) + family.constant, expected)
    np.testing.assert_allclose(family.mean(outputs)[:1], reference.mean())
    np.testing.assert_allclose(family.link(reference.mean()), outputs[0][:1])
    assert [end.max() for end in np.array(reference.support())] == list(family.support)


def test_the_samples(case):
    _, _, x, reference = case
    assert (np.abs(x.mean(axis=0) - reference.mean()) < 4 * reference.std() / len(x) ** 0.5).all()
    np.testing.assert_allclose(x.std(axis=0), reference.std()[0], rtol=0.05)


def test_the_gradient_and_the_fisher_weight(case):
    family, outputs, x, _ = case
    gradient = family.gradient(x, outputs)
    for derivative, step in zip(
        gradient, 1e-6 * np.eye(len(outputs))[..., None, None], strict=True
    ):
        change = family.log_density(x, outputs + step) - family.log_density(x, outputs - step)
        np.testing.assert_allclose(derivative, change / 2e-6, atol=1e-7)
    for weights, derivative in zip(family.fisher(outputs), gradient, strict=True):
        np.testing.assert_allclose(weights[0], (derivative**2).mean(0), rtol=0.08)


def test_a_faster_pairwise_density_is_the_plain_one_up_to_a_constant(case):
    family, outputs, x, _ = case
    moved = [part[:4] + np.arange(4)[:, None] / 3 for part in outputs]
    plain = Family.pairwise.__func__(family, x[:3], moved, None)
    got = family.pairwise(x[:3], moved, lambda a, b, c: a @ b.T + c)
    np.testing.assert_allclose(got - got[:, :1], plain - plain[:, :1], atol=1e-12)
