"""Networks that the caller runs, against the same networks run by vaeber."""

import threading

import numpy as np
import pytest
from builders import random_model, random_rows
from scipy import special, stats

import vaeber
from vaeber import VAE, NegativeBinomial

DENSE = random_model(24, (9,), 4, "head")


def encode(x):
    return DENSE.encode(x.reshape(len(x), -1))


def decode(z):
    outputs = vaeber.backends.engine(DENSE, "python").decode(z.reshape(len(z), -1), 0)
    return [output.reshape(-1, 2, 3, 4) for output in outputs]


def through(encode=encode, decode=decode, **options):
    options = {"likelihood": "gaussian", "latent_dim": 4, "dtype": "float64"} | options
    return VAE.from_functions(encode, decode, **options)


@pytest.mark.parametrize("batch_size", [None, 1, 7])
def test_it_gives_what_the_same_networks_give(backend, batch_size):
    model, x = through(latent_dim=(2, 2), batch_size=batch_size), random_rows(DENSE, 2)
    images, options = x.reshape(2, 2, 3, 4), {"backend": backend, "n_samples": 17}
    np.testing.assert_allclose(
        model.elbo(images, **options).elbo_per_point, DENSE.elbo(x, 17).elbo_per_point
    )
    got, expected = model.log_likelihood(x, **options), DENSE.log_likelihood(x, 17)
    np.testing.assert_allclose(
        got.log_likelihood_per_point, expected.log_likelihood_per_point, 1e-6
    )
    assert got.proposal == "fitted"
    assert vaeber.compare(model, DENSE, x, **options).difference == pytest.approx(0, abs=1e-9)
    np.testing.assert_allclose(model.reconstruct(images, backend=backend), DENSE.reconstruct(x))


def test_the_functions_get_bounded_copies_on_the_calling_thread(backend):
    seen = []

    def watched(function):
        def call(rows):
            seen.append((len(rows), rows.shape[1:], rows.dtype.name, threading.get_ident()))
            assert rows.flags.owndata
            assert np.float32(1e-45) * np.float32(1) > 0  # denormals are not flushed
            return function(rows)

        return call

    through(watched(encode), watched(decode), batch_size=16, dtype="float32").elbo(
        random_rows(DENSE, 40), backend=backend
    )
    assert max(size for size, *_ in seen) == 16
    ident = threading.get_ident()
    assert {each[1:] for each in seen} == {((4,), "float32", ident), ((2, 3, 4), "float32", ident)}


@pytest.mark.parametrize("error", [KeyError("mine"), KeyboardInterrupt()])
@pytest.mark.parametrize("method", ["elbo", "log_likelihood"])
def test_an_exception_ends_the_call_and_reaches_the_caller(backend, method, error):
    calls = []

    def failing(z):
        calls.append(z)
        if len(calls) == 5:
            raise error
        return decode(z)

    model, x = through(decode=failing, batch_size=32), random_rows(DENSE, 30)
    with pytest.raises(type(error)) as caught:
        getattr(model, method)(x, backend=backend)
    assert caught.value is error
    assert len(calls) == 5
    assert np.isfinite(model.elbo(x, backend=backend).elbo)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"encode": lambda x: encode(x)[0]},
            r"`encode` must return 2 arrays \(mu, logvar\), got 1",
        ),
        (
            {"encode": lambda x: [a[:, :3] for a in encode(x)]},
            r"mu of shape \(5, 4\), got \(5, 3\)",
        ),
        ({"decode": lambda z: decode(z)[0]}, r"2 arrays \(means, logvar\), got 1; `scale`"),
        (
            {"decode": lambda z: [a[:3] for a in decode(z)]},
            r"means of shape \(\d+, 2, 3, 4\), got \(3,",
        ),
        ({"decode": lambda z: [a[0] for a in decode(z)]}, "for 3 rows"),
        (
            {"decode": lambda z: special.expit(decode(z)[0]), "likelihood": "bernoulli"},
            "look like probabilities",
        ),
        ({"decode": lambda z: None}, "what `decode` returns"),
        ({"decode": "decoder"}, "must be callable"),
    ],
)
def test_a_wrong_answer_is_named(backend, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        through(**options).elbo(random_rows(DENSE, 5), backend=backend)


def test_groups_of_columns_and_covariates(backend):
    def decode(z, c):
        return z[:, :2] + c, np.stack([z[:, 2:], -z[:, 2:], 0 * z[:, 2:] + c], axis=-1)

    likelihood = [(2, NegativeBinomial(3)), (2, "categorical")]
    model = through(
        lambda x, c: (x / 9 + c, 0 * x - 90), decode, likelihood=likelihood, n_covariates=1
    )
    x, c = np.array([[4, 0, 2, 1], [1, 7, 0, 0]]), np.array([[0.5], [-1]])
    means, logits = decode(x / 9 + c, c)
    expected = stats.nbinom.logpmf(x[:, :2], 3, 3 / (3 + np.exp(means))).sum(axis=1)
    expected += np.take_along_axis(special.log_softmax(logits, 2), x[:, 2:, None], 2).sum(
        axis=(1, 2)
    )
    np.testing.assert_allclose(
        model.elbo(x, covariates=c, backend=backend).recon_per_point, expected
    )


def test_what_it_cannot_do_says_so(tmp_path):
    model, x = through(), random_rows(DENSE, 2)
    with pytest.raises(ValueError, match="from_functions cannot be saved"):
        model.save(tmp_path / "model")
    assert not list(tmp_path.iterdir())
    for call in (
        model.gradient,
        lambda x: vaeber.sample_posterior(model, x),
        lambda x: vaeber.fit(x, model=model),
    ):
        with pytest.raises(ValueError, match="from_functions has no gradient"):
            call(x)


@pytest.mark.parametrize(
    ("decode", "likelihood", "message"),
    [
        (
            lambda z: np.tile(z, 3).reshape(-1, 2, 3),
            "multinomial",
            r"\[\(3, 'multinomial'\)\] \* 2",
        ),
        (lambda z: z, "zinb", "log means, logit of inflation, log dispersion"),
        (lambda z: z, "student_t", "means, logvar, log df"),
        (lambda z: 300 + z - z.mean(axis=0), "bernoulli", "eval mode"),
    ],
)
def test_outputs_that_would_be_misread_are_refused(decode, likelihood, message):
    with pytest.raises(ValueError, match=message):
        vaeber.VAE.from_functions(None, decode, likelihood=likelihood, latent_dim=2)


def test_an_encoder_with_live_dropout_is_refused_and_a_reused_buffer_is_not():
    random, buffer = np.random.default_rng(0), np.empty((64, 4))

    def decode(z):
        return np.multiply(np.tile(z, 2), 2, out=buffer[: len(z)])

    def build(keep):
        def encode(x):
            return np.hsplit((1 + x) * (random.random(x.shape) < keep), 2)

        return VAE.from_functions(encode, decode, likelihood="bernoulli", latent_dim=2)

    assert build(1).decode([[1, 1]]) == pytest.approx(special.expit(2))
    with pytest.raises(ValueError, match="`encode` gave other values"):
        build(0.5)


def test_dropout_with_a_fixed_key_is_refused():
    def decode(z):
        return np.tile(z, 4) * (np.random.default_rng(0).random((len(z), 8)) < 0.5)

    with pytest.raises(ValueError, match="`decode` gave other values"):
        VAE.from_functions(None, decode, likelihood="bernoulli", latent_dim=2)


@pytest.mark.parametrize(("columns", "between"), [(1, np.asarray), (4, np.tanh)])
def test_a_few_probabilities_are_told_from_logits_that_start_within_them(columns, between):
    def build(last):
        def decode(z):
            return last(np.tile(between(z[:, :1]), columns))

        return VAE.from_functions(None, decode, likelihood="bernoulli", latent_dim=2)

    assert build(lambda u: 0.5 + 0.55 * u).decode([[0, 0]]) == pytest.approx(special.expit(0.5))
    with pytest.raises(ValueError, match="look like probabilities"):
        build(lambda u: special.expit(u) + 1e-6)
