"""Each family's mathematics: its twin against SciPy, and its C against mpmath at the extremes."""

import itertools

import mpmath
import numpy as np
import pytest
from scipy import integrate, special, stats

from vaeber import VAE, Prior, backends
from vaeber.model import plain
from vaeber.model.families import FAMILIES, Family
from vaeber.model.graph import frozen_nodes
from vaeber.model.ops import Node

DRAWS, TOTAL = 20_000, 7


def zinb(log_mean, logit, log_theta):
    k, counts = np.arange(3000), REFERENCES["negative_binomial"](log_mean, log_theta)
    chances = special.expit(-logit) * counts.pmf(k) + special.expit(logit) * (k == 0)
    return stats.rv_discrete(values=(k, chances))


class Tilted:
    """The continuous Bernoulli, by quadrature."""

    def __init__(self, logit):
        self.logit = logit

    def moment(self, power):
        return integrate.quad(lambda x: x**power * np.exp(x * self.logit), 0, 1)[0]

    def logpdf(self, x):
        return x * self.logit - np.log(self.moment(0))

    def stats(self):
        mean = self.moment(1) / self.moment(0)
        return mean, self.moment(2) / self.moment(0) - mean**2


REFERENCES = {
    "bernoulli": lambda logit: stats.bernoulli(special.expit(logit)),
    "continuous_bernoulli": Tilted,
    "gaussian": lambda mean, logvar: stats.norm(mean, np.exp(logvar / 2)),
    "laplace": lambda mean, logvar: stats.laplace(mean, np.exp(logvar / 2)),
    "student_t": lambda mean, logvar, log_df: stats.t(np.exp(log_df), mean, np.exp(logvar / 2)),
    "poisson": lambda log_rate: stats.poisson(np.exp(log_rate)),
    "negative_binomial": lambda log_mean, log_theta: stats.nbinom(
        np.exp(log_theta), special.expit(log_theta - log_mean)
    ),
    "zinb": zinb,
}


@pytest.fixture(params=REFERENCES)
def case(request):
    """A family, many equal rows of its outputs, draws from it, and each column's distribution."""
    family, random = FAMILIES[request.param], np.random.default_rng(0)
    row = random.normal(size=(1 + len(family.extras), 1, 4))
    row[2:] += 2.5 * (family.name == "student_t")  # so that its variance is steady
    outputs = list(row.repeat(DRAWS, axis=1))
    references = [REFERENCES[family.name](*column) for column in row[:, 0].T]
    return family, outputs, family.sample(outputs, random), references


def test_every_family_has_a_reference():
    assert (
        {*REFERENCES, "categorical", "multinomial"}
        == set(FAMILIES)
        == {*EXACT, "categorical", "multinomial"}
    )


def test_the_density_the_mean_and_the_samples(case):
    family, outputs, x, references = case
    densities = family.log_density(x, outputs) + family.constant
    for j, reference in enumerate(references):
        expected = (reference.logpmf if family.discrete else reference.logpdf)(x[:50, j])
        np.testing.assert_allclose(densities[:50, j], expected, atol=1e-12)
        mean, variance = reference.stats()
        assert family.mean(outputs)[0, j] == pytest.approx(mean)
        assert abs(x[:, j].mean() - mean) < 4 * (variance / DRAWS) ** 0.5
        assert x[:, j].var() == pytest.approx(variance, rel=0.1)
    if family.name != "zinb":
        np.testing.assert_allclose(family.link(family.mean(outputs)[0]), outputs[0][0])
    assert family.support[0] <= x.min() <= x.max() <= family.support[1]


def test_the_gradient_and_the_fisher_weight(case):
    family, outputs, x, _ = case
    gradient, steps = family.gradient(x, outputs), 1e-6 * np.eye(len(outputs))[..., None, None]
    for derivative, step in zip(gradient, steps, strict=True):
        change = family.log_density(x, outputs + step) - family.log_density(x, outputs - step)
        np.testing.assert_allclose(derivative, change / 2e-6, atol=1e-7)
    weights = zip(("", *family.extras), family.fisher(x, outputs), gradient, strict=True)
    for name, weight, derivative in weights:
        low, high = {"dispersion": (0.3, 5), "df": (0.97, 1.03)}.get(name, (1, 1))  # approximations
        mean, noise = (derivative**2).mean(axis=0), 4 * (derivative**2).std(axis=0) / DRAWS**0.5
        assert (low * (mean - noise) <= weight[0] + 1e-12).all()
        assert (weight[0] - 1e-12 <= high * (mean + noise)).all()


def test_a_faster_pairwise_density_is_the_plain_one_up_to_a_constant(case):
    family, outputs, x, _ = case
    moved = [part[:4] + np.arange(4)[:, None] / 3 for part in outputs]
    slow = Family.pairwise.__func__(family, x[:3], moved, None)
    got = family.pairwise(x[:3], moved, lambda a, b, c: a @ b.T + c)
    np.testing.assert_allclose(got - got[:, :1], slow - slow[:, :1], atol=1e-12)


def passing_through(name, size, dtype=np.float64, **own):
    """A model whose z holds its family's outputs, `size` of each."""
    family = FAMILIES[name]
    m, d = size * (1 + len(family.extras)), size // own.get("classes", 1)
    nodes = [
        Node("x", "input", (), {"width": d}),
        Node("z", "latent", (), {"width": m}, Prior()._fields()),
    ]
    for index, key in enumerate(("location", *family.extras)):
        weight = np.eye(m)[:, index * size : (index + 1) * size]
        nodes.append(Node(key, "dense", ("z",), {}, {"weight": weight, "bias": np.zeros(size)}))
    term = plain.term(
        nodes, "", family, "location", size, own | {key: key for key in family.extras}
    )
    return VAE.of(frozen_nodes([*nodes, term], dtype))


def negative_binomial(x, log_mean, log_theta):
    theta, log_both = (
        mpmath.exp(log_theta),
        mpmath.log(mpmath.exp(log_theta) + mpmath.exp(log_mean)),
    )
    ways = mpmath.loggamma(x + theta) - mpmath.loggamma(theta) - mpmath.loggamma(x + 1)
    return ways + theta * (log_theta - log_both) + x * (log_mean - log_both)


def student_t(x, mean, logvar, log_df):
    df = mpmath.exp(log_df)
    norm = mpmath.loggamma((df + 1) / 2) - mpmath.loggamma(df / 2) - mpmath.log(df * mpmath.pi) / 2
    return (
        norm - logvar / 2 - (df + 1) / 2 * mpmath.log1p((x - mean) ** 2 / df / mpmath.exp(logvar))
    )


def inflated(x, log_mean, logit, log_theta):
    chance = mpmath.exp(negative_binomial(x, log_mean, log_theta)) + (x == 0) * mpmath.exp(logit)
    return mpmath.log(chance) - mpmath.log1p(mpmath.exp(logit))


COUNTS, LOG_MEANS = [0, 1, 2, 7, 300, 1e6], [-60, -3, 0.5, 5.7, 13.8155, 50]
LOGITS = [-300, -20, -0.3, -1e-6, 1e-12, 0.2, 4, 300]
# The log-density in mpmath, and the values of x and of each output.
EXACT = {
    "bernoulli": (lambda x, u: x * u - mpmath.log1p(mpmath.exp(u)), [0, 1], LOGITS),
    "continuous_bernoulli": (
        lambda x, u: x * u + mpmath.log(u / mpmath.expm1(u)),
        [0, 0.3, 1],
        LOGITS,
    ),
    "gaussian": (
        lambda x, mean, v: -((x - mean) ** 2 / mpmath.exp(v) + v + mpmath.log(2 * mpmath.pi)) / 2,
        *([-1e6, 0.1], [0, 3], [-30, 0.4, 60]),
    ),
    "laplace": (
        lambda x, mean, v: -abs(x - mean) / mpmath.exp(v / 2) - v / 2 - mpmath.log(2),
        *([-1e20, 0.1], [0, 3], [-30, 0.4, 60]),
    ),
    "student_t": (student_t, [-1e22, 0.1, 40], [0.5], [-30, 0.4], [-9, 0, 1.5, 3, 12, 35]),
    "poisson": (lambda x, u: x * u - mpmath.exp(u) - mpmath.loggamma(x + 1), COUNTS, LOG_MEANS),
    "negative_binomial": (negative_binomial, COUNTS, [*LOG_MEANS, 120], [-30, -4, 0.1, 2.5, 9, 30]),
    "zinb": (inflated, [0, 3, 1e6], [-20, 1, 13.8], [-50, 0.3, 50], [-8, 1, 25]),
}


@pytest.fixture(scope="module", params=EXACT)
def extremes(request):
    """Rows of x and outputs that float32 holds, their log-densities, and their gradients."""
    density, *values = EXACT[request.param]
    rows = np.array(list(itertools.product(*values)), np.float32).astype(float)
    with mpmath.workdps(60):
        points = [[mpmath.mpf(cell) for cell in row] for row in rows]
        orders = np.eye(rows.shape[1], dtype=int)[1:].tolist()
        slopes = [[mpmath.diff(density, at, order, h=1e-20) for order in orders] for at in points]
        exact = np.array([density(*at) for at in points], float)
    return request.param, rows, exact, np.array(slopes, float)


def assert_exact(backend, extremes, dtype):
    """Rounding an output, by epsilon times its size, moves the density along its gradient."""
    name, rows, exact, slopes = extremes
    learner, epsilon = backend.learner(passing_through(name, 1, dtype)), np.finfo(dtype).eps
    log_p, gradient = learner.latent_gradient(rows[:, :1], rows[:, None, 1:].astype(dtype), 1)
    sizes = 1 + np.abs(rows[:, 1:]) + np.log1p(np.abs(rows[:, :1]))
    allowed = epsilon * (60 + 8 * np.abs(exact) + 4 * (np.abs(slopes) * sizes).sum(axis=1))
    worst = np.argmax(np.abs(log_p[:, 0] - exact) / allowed)
    assert abs(log_p[worst, 0] - exact[worst]) <= allowed[worst], rows[worst]
    counts = rows[:, :1] * FAMILIES[name].whole
    allowed = 60 * epsilon * sizes * (1 + np.abs(slopes).max(axis=1, keepdims=True) + counts)
    worst = np.argmax((np.abs(gradient[:, 0] - slopes) / allowed).max(axis=1))
    assert (np.abs(gradient[worst, 0] - slopes[worst]) <= allowed[worst]).all(), rows[worst]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_kernels_at_the_extremes(native, extremes, dtype):
    assert_exact(native, extremes, dtype)


def test_the_twins_at_the_extremes(extremes):
    assert_exact(backends.select("python"), extremes, np.float64)


def recon(model, x, z, backend):
    """By the kernel of evaluation, with two draws at z itself."""
    narrow = np.full(np.shape(z), -200)
    return model.elbo(x, 2, mu=z, logvar=narrow, replicates=1, backend=backend).recon_per_point


@pytest.mark.parametrize("name", ["poisson", "negative_binomial", "student_t"])
def test_rows_of_mostly_zeros(native, name):
    """The other cells are gathered where they are under half of a strip."""
    random, size, shares = np.random.default_rng(0), 301, np.array([0, 0.01, 0.2, 0.5, 0.9])
    x = random.integers(1, 30, (5, size)) * (random.random((5, size)) < shares[:, None])
    model = passing_through(name, size)
    z = random.normal(size=(5, model.latent_dim))
    reference = REFERENCES[name](*np.hsplit(z, model.latent_dim // size))
    expected = (reference.logpdf if name == "student_t" else reference.logpmf)(x).sum(axis=1)
    got = model.elbo(x, 1, mu=z, logvar=np.full(z.shape, -200), replicates=1).recon_per_point
    np.testing.assert_allclose(got, expected, rtol=1e-12)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-7), (np.float32, 0.01)])
@pytest.mark.parametrize("total", [0, 1, 40, 10**7])
@pytest.mark.parametrize("size", [2, 9, 300])
def test_a_multinomial(backend, size, total, dtype, tolerance):
    random = np.random.default_rng(size)
    logits = (2 * random.normal(size=(3, size))).astype(np.float32).astype(float)
    chances = special.softmax(logits, axis=1)
    x = random.multinomial(total, chances)
    expected = stats.multinomial.logpmf(x, total, chances) if total else np.zeros(3)
    got = recon(passing_through("multinomial", size, dtype), x, logits, backend)
    np.testing.assert_allclose(got, expected, atol=tolerance * (1 if total > 99 else 0.01))


@pytest.mark.parametrize(("columns", "classes"), [(1, 1), (1, 300), (5, 3), (70, 9)])
def test_a_categorical(backend, columns, classes):
    random, model = (
        np.random.default_rng(0),
        passing_through("categorical", columns * classes, classes=classes),
    )
    logits, x = (
        30 * random.normal(size=(4, columns, classes)),
        random.integers(classes, size=(4, columns)),
    )
    expected = np.take_along_axis(special.log_softmax(logits, axis=2), x[..., None], 2).sum(
        axis=(1, 2)
    )
    np.testing.assert_allclose(
        recon(model, x, logits.reshape(4, -1), backend), expected, atol=1e-10
    )
    np.testing.assert_array_equal(
        model.decode(logits.reshape(4, -1), backend=backend), logits.argmax(2)
    )


def test_draws_of_classes_and_of_a_multinomial():
    chances, random = np.array([0.2, 0.5, 0.3]), np.random.default_rng(0)
    outputs = [np.tile(np.log(chances), (DRAWS, 1))]
    labels = passing_through("categorical", 3, classes=3).terms.sample(outputs, random)
    np.testing.assert_allclose(np.bincount(labels[:, 0].astype(int)) / DRAWS, chances, atol=0.015)
    terms = passing_through("multinomial", 3).terms
    counts = terms.sample(outputs, random, TOTAL)
    assert (counts.sum(axis=1) == TOTAL).all()
    np.testing.assert_allclose(counts.mean(axis=0), terms.mean(outputs, TOTAL)[0], atol=0.04)
    np.testing.assert_allclose(terms.fisher(counts, outputs)[0][0], TOTAL * chances)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *itertools.product(["poisson", "negative_binomial", "zinb", "multinomial"], [-1, 2.5]),
        *itertools.product(["categorical"], [-1, 0.5, 2]),
        ("continuous_bernoulli", 1.01),
    ],
)
def test_a_value_outside_the_support_is_named(backend, name, value):
    own = {"classes": 2} if name == "categorical" else {}
    model, x = passing_through(name, 3 * own.get("classes", 1), **own), np.ones((4, 3))
    x[2, 1], z = value, np.zeros((4, model.latent_dim))
    with pytest.raises(
        ValueError, match=f"{value}.* at row 2, column 1, but a {FAMILIES[name].__name__}"
    ):
        recon(model, x, z, backend)
