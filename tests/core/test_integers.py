"""The int16 products keep their promise against floats at the same points, and against the twin."""

import numpy as np
import pytest
from builders import LIKELIHOODS, random_model, random_rows

import vaeber
from vaeber import VAE, Bernoulli, Dense, Gaussian, NegativeBinomial, Prior
from vaeber.backends.rounding import chosen_layers, rounded
from vaeber.model.graph import frozen_nodes
from vaeber.model.ops import Node
from vaeber.model.ops.windows import AXES, taps

pytestmark = pytest.mark.native
N, M = 23, 3
ESTIMATES = {
    "cubature": ("elbo", {}),
    "sobol A": ("elbo", {"noise": "sobol", "estimator": "A", "n_samples": 37}),
    "random": ("elbo", {"noise": "random"}),
    "encoder": ("log_likelihood", {"proposal": "encoder", "n_samples": 150}),
    "fitted": ("log_likelihood", {"n_samples": 96}),
}


@pytest.fixture(autouse=True)
def _integers(native):
    if not native.has_integers():
        pytest.skip("this instruction set has no integer tile")


def wide(likelihood="bernoulli", hidden=(131, 90), d=270, **options):
    return random_model(d, hidden, M, likelihood, dtype=np.float32, **options)


def posterior(spread=0.3, n=N):
    mu = np.random.default_rng(2).normal(size=(n, M))
    return {"mu": mu, "logvar": np.full((n, M), 2 * np.log(spread))}


def typical(model, q):
    """Rows that the model could have made from these posteriors."""
    means, random = model.decode(q["mu"]), np.random.default_rng(3)
    return random.random(means.shape) < means if model.terms.binary else means


def moved(model, x, estimate="cubature", **options):
    """The share of rows that integers changed, none of them by more than is promised."""
    name, own = ESTIMATES[estimate]
    fast, full = (
        getattr(model, name)(x, precision=precision, **own | options)[f"{name}_per_point"]
        for precision in ("auto", "full")
    )
    changed = fast != full
    assert (abs(fast[changed] - full[changed]) < np.maximum(0.002, 1e-6 * abs(full[changed]))).all()
    return changed.mean()


def changed(model, **factors):
    arrays = model.parameters
    return model.with_parameters(
        {name: change(arrays[name].copy()) for name, change in factors.items()}
    )


@pytest.mark.parametrize("estimate", ESTIMATES)
@pytest.mark.parametrize("likelihood", LIKELIHOODS)
def test_every_estimator_takes_integers_by_default(estimate, likelihood):
    model, q = wide(likelihood), posterior()
    assert moved(model, typical(model, q), estimate, **q) > 0.9


def test_integers_agree_with_the_twin_in_float64():
    model = wide("head", prior=Prior([[0.0] * M, [1.0] * M], 1.0, [0.5, 0.5]))
    x = typical(model, q := posterior())
    exact = model.astype(np.float64).elbo(x, backend="python", **q).elbo_per_point
    np.testing.assert_allclose(model.elbo(x, check=True, **q).elbo_per_point, exact, 0, 0.002)


@pytest.mark.parametrize("hidden", [63, 64, 65, 71, 127, 1031])
@pytest.mark.parametrize("d", [127, 128, 137, 257, 600])
def test_sizes_around_the_tile(hidden, d):
    model, q = wide(hidden=(hidden,), d=d), posterior(n=3)
    assert moved(model, typical(model, q), **q) == 1


@pytest.mark.parametrize("estimate", ["cubature", "sobol A", "encoder"])
def test_a_row_keeps_its_bits_beside_rows_that_take_floats(estimate):
    model, q = wide("fixed"), posterior()
    x = typical(model, q) + np.random.default_rng(0).normal(size=(N, 270)) * np.arange(N)[:, None]
    q["logvar"] += np.arange(N)[:, None] % 3
    name, own = ESTIMATES[estimate]

    def values(rows, threads):
        given = {key: array[rows] for key, array in q.items()}
        return getattr(model, name)(x[rows], n_threads=threads, **own, **given)[f"{name}_per_point"]

    assert moved(model, x, estimate, **q) > 0
    whole = values(slice(None), 1)
    assert values(slice(None, None, -1), 3)[::-1].tolist() == whole.tolist()
    assert [values([row], 2)[0] for row in range(N)] == whole.tolist()


def test_a_fitted_row_keeps_its_bits():
    model, q = wide(), posterior(n=5)
    x = typical(model, q)
    whole = model.log_likelihood(x, 96, n_threads=1, **q).log_likelihood_per_point
    last = model.log_likelihood(x[4:], 96, n_threads=3, mu=q["mu"][4:], logvar=q["logvar"][4:])
    assert last.log_likelihood == whole[4]


def test_more_draws_than_a_span():
    model, q = wide(hidden=(64,), d=128), posterior(n=1)
    assert moved(model, typical(model, q), "encoder", n_samples=20_000, **q) == 1


@pytest.mark.parametrize("estimate", ESTIMATES)
@pytest.mark.parametrize("likelihood", ["fixed", "head"])
def test_wild_rows(estimate, likelihood):
    """From typical to far off: in one cell, in all cells alike, and at random."""
    model, q = wide(likelihood, activation="relu"), posterior(1, 90)
    patterns = [np.eye(270)[7], np.ones(270), np.random.default_rng(0).normal(size=270)]
    x = typical(model, q) + np.logspace(-1, 5, 90)[:, None] * np.tile(patterns, (30, 1))
    rows = slice(None, None, 7 if estimate == "fitted" else 1)  # a wild row's fits are slow
    assert moved(model, x[rows], estimate, **{key: q[key][rows] for key in q}) > 0.1


@pytest.mark.parametrize("estimate", ["cubature", "random", "encoder"])
@pytest.mark.parametrize("sigma", [0.3, 0.1, 0.03, 0.01, 1e-3])
@pytest.mark.parametrize("spread", [1e-4, 0.02, 1])
def test_sharp_likelihoods_whose_centres_fit_perfectly(estimate, sigma, spread):
    model, q = VAE(None, wide().decoder, Gaussian(sigma)), posterior(spread)
    moved(model, model.decode(q["mu"]), estimate, **q)


@pytest.mark.parametrize("gain", [3, 10, 30])
def test_a_scale_that_swings_between_draws(gain):
    model, q = changed(wide("head"), **{"decoder.scale.weight": lambda w: w * gain}), posterior()
    for estimate in "cubature", "encoder":
        moved(model, typical(model, q), estimate, **q)


@pytest.mark.parametrize("decades", [2, 8])
def test_rescaled_relu_units_keep_their_integers(decades):
    first, second = (
        10 ** np.random.default_rng(k).uniform(-decades, decades, k) for k in (90, 131)
    )
    model = changed(
        wide(activation="relu"),
        **{
            "decoder.0.weight": lambda w: w * first,
            "decoder.0.bias": lambda b: b * first,
            "decoder.1.weight": lambda w: w * second / first[:, None],
            "decoder.1.bias": lambda b: b * second,
            "decoder.2.weight": lambda w: w / second[:, None],
        },
    )
    assert moved(model, typical(model, q := posterior()), **q) > 0.9


@pytest.mark.parametrize("hidden", [(131,), (131, 90)])
@pytest.mark.parametrize("bias", [-1e3, -2])
def test_dead_units_with_huge_weights(hidden, bias):
    """Under the second bias some draws wake them, and so can an earlier layer's rounding."""
    dead, last = np.arange(131) % 9 == 0, len(hidden)
    model = changed(
        wide(hidden=hidden, activation="relu"),
        **{
            f"decoder.{last - 1}.bias": lambda b: np.where(dead, bias, b),
            f"decoder.{last}.weight": lambda w: w * np.where(dead, 1e7, 1)[:, None],
        },
    )
    q = posterior(0.6)
    assert (moved(model, typical(model, q), **q) > 0) == (last == 1)


def test_counts_whose_far_draws_are_far_worse_than_the_bound():
    """The promise is relative to the bound, in which cubature gives those draws little weight."""
    random = np.random.default_rng(58)
    first = Dense(np.float32(random.normal(size=(1, 131))), random.normal(size=131) / 3, "relu")
    last = Dense(np.float32(4 * random.normal(size=(131, 270)) / 11.5), np.full(270, 3.0))
    model, mu = VAE(None, [first, last], NegativeBinomial(0.7)), random.normal(size=(200, 1))
    x = random.poisson(np.minimum(model.decode(mu), 1e6))
    assert moved(model, x, mu=mu, logvar=0 * mu) > 0


def test_zero_offsets_give_the_centre():
    model, q = wide(), posterior(1e-20)
    assert moved(model, typical(model, q), **q) == 0


@pytest.mark.parametrize("kept", [np.arange(270) % 2, np.arange(131)[:, None] % 2, 0])
def test_zero_columns_and_rows_give_a_zero_product(kept):
    model = changed(wide(hidden=(131,)), **{"decoder.1.weight": lambda w: w * kept})
    assert moved(model, typical(model, q := posterior()), **q) == np.any(kept)


def test_offsets_that_are_not_finite_take_floats():
    model, q = wide(activation="relu"), posterior()
    q["logvar"][::2] = np.linspace(60, 180, 12)[:, None]
    with pytest.warns(RuntimeWarning, match="overflowed"):
        assert moved(model, random_rows(model, N), **q) == pytest.approx(11 / N)


@pytest.mark.parametrize("size", [1e-24, 3e-18, 1e-16])
def test_offsets_too_small_to_square_still_count(size):
    model = changed(
        wide(activation="relu"),
        **{
            "decoder.0.weight": lambda w: w * size,
            "decoder.0.bias": lambda b: b * size,
            "decoder.1.bias": lambda b: b * size,
            "decoder.2.weight": lambda w: w / size,
        },
    )
    moved(model, typical(model, q := posterior(0.135)), **q)


def test_a_rows_work_is_chosen_in_floats():
    """Rounding would tip this row's pilot over a threshold."""
    model = wide()
    moved(model, random_rows(model, 8000)[[5671]], tolerance=0.3, replicates=1)


def test_a_callers_own_network_keeps_the_model_in_floats():
    model = wide(hidden=(1024,), d=1500)
    call = {"function": np.tanh, "width": 1024, "rows": 64}
    nodes = [
        node._replace(op="call", attributes=call, tensors={"dtype": np.empty(0, np.float32)})
        if node.name == "decoder.0.activation"
        else node
        for node in model.nodes
    ]
    assert moved(VAE.of(nodes), random_rows(model, 2)) == 0


@pytest.mark.parametrize("depth", [64, 1000, 4099])
def test_the_largest_sums_do_not_overflow(depth):
    """Only the first latent moves, and its units' offsets lie along its columns of weights."""
    first = np.kron(np.eye(M), np.ones((1, depth)))
    last = np.kron(np.eye(M), np.tile([1, -1], (depth, 45))) / depth / 8
    model, q = (
        VAE(None, [Dense(np.float32(first)), Dense(np.float32(last))], Bernoulli()),
        posterior(0.1),
    )
    q["logvar"][:, 1:] = -100
    assert moved(model, typical(model, q), "encoder", n_samples=20, **q) > 0.9


def convolutional(channels, op, length, stride):
    random, pad, side = np.random.default_rng(0), (length - 1) // 2, 5
    out = (side - 1) * stride + length - 2 * pad if op != "conv" else (side - 1) // stride + 1
    window = {"in": side, "out": out, "stride": stride, "dilation": 1, "pad": pad}
    window = {f"{key}_{axis}": value for key, value in window.items() for axis in AXES}

    def tensors(*shape):
        weight = random.normal(size=shape) / np.sqrt(np.prod(shape[:-1]))
        return {"weight": weight, "bias": random.normal(size=shape[-1]) / 3}

    nodes = [
        Node("x", "input", (), {"width": out * out * channels[1]}, {}),
        *(
            node
            for node in VAE(None, [Dense(np.ones((M, 1)))], Bernoulli()).nodes
            if node.name == "z"
        ),
        Node("grid", "dense", ("z",), {}, tensors(M, side * side * channels[0])),
        Node("bent", "relu", ("grid",), {}, {}),
        Node("image", op, ("bent",), window, tensors(length, length, *channels)),
        Node("squashed", "tanh", ("image",), {}, {}),
        Node("likelihood", "bernoulli", ("squashed",), {}, {}),
    ]
    return VAE.of(frozen_nodes(nodes, np.float32))


@pytest.mark.parametrize("channels", [(32, 32), (17, 21), (40, 70)])
@pytest.mark.parametrize(
    "shape", [("conv", 3, 1), ("conv", 5, 2), ("conv_transpose", 4, 2), ("conv_transpose", 3, 3)]
)
def test_convolutions(channels, shape):
    model, q = convolutional(channels, *shape), posterior(0.1, 5)
    assert chosen_layers(model) == {"image"}
    x = typical(model, q)
    assert moved(model, x, **q) == 1
    model.elbo(x, check=True, **q)
    moved(model, np.ones_like(x), **posterior(1, 5))


def test_rounded_weights_bound_every_sum():
    (node,) = (n for n in convolutional((17, 21), "conv", 3, 1).nodes if n.name == "image")
    weight, links = abs(node.tensors["weight"].reshape(9, 17, 21)), taps(node)
    couples, steps, (balance, _), _ = rounded(weight, links, 8)
    whole = couples[..., None].view(np.int16).mT.reshape(9, 24, 21).astype(float)
    assert 65_000 < ((links >= 0) @ np.linalg.norm(whole, axis=1)).max() <= 2**16
    np.testing.assert_allclose((whole * balance[:, None] * steps)[:, :17], weight, 0, 1e-4)


def test_what_keeps_to_floats():
    model = wide()
    x = random_rows(model, N)
    assert moved(model.astype(np.float64), x) == 0
    assert moved(model, x, "random", n_samples=8) == 0
    assert moved(wide(hidden=(15,)), x) == 0
    full = model.elbo(x, 32, noise="sobol", precision="full").elbo
    assert model.gradient(x, 32).value == pytest.approx(full, abs=1e-5)
    with pytest.raises(ValueError, match="precision"):
        model.elbo(x, precision="half")


def test_jobs_and_comparisons_take_the_switch(tmp_path):
    from vaeber.batch import score_files

    model, other = wide(), wide(seed=1)
    np.save(tmp_path / "x.npy", x := random_rows(model, N))
    values = {}
    for precision in "auto", "full":
        score_files(model, tmp_path / "x.npy", tmp_path / f"{precision}.npy", precision=precision)
        values[precision] = own = model.elbo(x, precision=precision).elbo_per_point
        assert np.load(tmp_path / f"{precision}.npy")["elbo"].tolist() == own.tolist()
        difference = own - other.elbo(x, precision=precision).elbo_per_point
        compared = vaeber.compare(model, other, x, precision=precision)
        assert compared.difference_per_point.tolist() == difference.tolist()
    assert (values["auto"] != values["full"]).any()
