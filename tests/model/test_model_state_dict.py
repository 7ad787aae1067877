import numpy as np
import pytest

from vaeber import VAE, Prior, Scaler, backends

RANDOM = np.random.default_rng(0)
X, Z = RANDOM.random((5, 6)), RANDOM.normal(size=(5, 2))
SHAPES = {
    "fc1": (6, 4),
    "fc21": (4, 2),
    "fc22": (4, 2),
    "fc3": (2, 4),
    "fc4": (4, 6),
    "fc5": (4, 6),
}
LAYERS = {name: (RANDOM.normal(size=s), RANDOM.normal(size=s[1])) for name, s in SHAPES.items()}
NORM = [RANDOM.normal(size=4), RANDOM.uniform(0.5, 2, 4), *RANDOM.normal(size=(2, 4))]
USUAL = {
    "encoder": ["fc1", "tanh"],
    "mean": "fc21",
    "logvar": "fc22",
    "decoder": ["fc3", "tanh", "fc4"],
    "likelihood": "bernoulli",
}


def dense(name, inputs):
    return inputs @ LAYERS[name][0] + LAYERS[name][1]


def norm(inputs):
    mean, variance, gain, shift = NORM
    return (inputs - mean) / np.sqrt(variance + 1e-3) * gain + shift


def sigmoid(u):
    return 1 / (1 + np.exp(-u))


def weights(*extra, weight="{}.weight", bias="{}.bias", flip=True):
    found = {}
    for name in ("fc1", "fc21", "fc22", "fc3", "fc4", *extra):
        w, b = LAYERS[name]
        found |= {weight.format(name): w.T if flip else w, bias.format(name): b}
    return found


def build(found=None, **options):
    return VAE.from_state_dict(weights() if found is None else found, **USUAL | options)


def assert_usual(model, tolerance=1e-12):
    hidden = np.tanh(dense("fc1", X))
    expected = [dense("fc21", hidden), dense("fc22", hidden)]
    np.testing.assert_allclose(model.encode(X), expected, atol=tolerance)
    decoded = sigmoid(dense("fc4", np.tanh(dense("fc3", Z))))
    np.testing.assert_allclose(model.decode(Z), decoded, atol=tolerance)


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.module."])
def test_torch_keys(prefix):
    found = {prefix + key: value for key, value in weights().items()}
    assert_usual(build(found))
    assert_usual(build(found, mean=prefix + "fc21", encoder=["fc1", "Tanh"]))


@pytest.mark.parametrize(
    ("weight", "bias"), [("{}/kernel:0", "{}/bias:0"), ("{}/kernel", "{}/bias"), ("{}.w", "{}.b")]
)
def test_other_keys_need_a_layout(weight, bias):
    found = weights(weight=weight, bias=bias, flip=False)
    assert_usual(build(found, layout="in_out"))
    with pytest.raises(ValueError, match="state the layout"):
        build(found)
    with pytest.raises(ValueError, match="'fc1' has 6 outputs under layout 'out_in'"):
        build(found, layout="out_in")


@pytest.mark.parametrize("after", [False, True])
@pytest.mark.parametrize(
    "keys",
    [
        ("running_mean", "running_var", "weight", "bias"),
        ("moving_mean", "moving_variance", "gamma", "beta"),
        ("mean", "var", "scale", "bias"),
    ],
)
def test_batch_norm_on_either_side_of_the_activation(after, keys):
    layers = {name: {"kernel": w, "bias": b} for name, (w, b) in LAYERS.items()}
    statistics = dict(zip(keys[:2], NORM[:2], strict=True)) | {"num_batches_tracked": 3}
    tree = {
        "params": layers | {"bn": dict(zip(keys[2:], NORM[2:], strict=True))},
        "batch_stats": {"bn": statistics},
    }
    steps = [("batch_norm", "bn", 1e-3), "tanh"][:: -1 if after else 1]
    model = build(
        tree,
        encoder=["fc1", *steps],
        decoder=["fc3", *steps, "fc4", "sigmoid"],
        likelihood="gaussian",
        decoder_log_sigma="fc5",
        layout="in_out",
    )
    top, bottom = (
        norm(np.tanh(u)) if after else np.tanh(norm(u)) for u in (dense("fc1", X), dense("fc3", Z))
    )
    np.testing.assert_allclose(model.encode(X), [dense("fc21", top), dense("fc22", top)])
    mean, logvar = backends.engine(model, "python").decode(Z, 0)
    np.testing.assert_allclose(
        [mean, logvar], [sigmoid(dense("fc4", bottom)), 2 * dense("fc5", bottom)]
    )


@pytest.mark.parametrize(
    ("kind", "to_logvar"),
    [
        ("logvar", lambda s: s),
        ("log_sigma", lambda s: 2 * s),
        ("softplus_sigma", lambda s: 2 * np.log(np.logaddexp(0, s))),
        ("sigma", lambda s: np.log(s**2)),
    ],
)
@pytest.mark.parametrize("floor", [0, 0.3])
def test_the_caller_says_what_the_clipped_head_means(kind, to_logvar, floor):
    model = build(**{"logvar": None, kind: "fc22"}, clip=(-0.5, 1), floor=floor)
    assert (model.encoder.scale.kind, model.encoder.scale.floor) == (
        kind.replace("plus_sigma", "plus"),
        floor,
    )
    raw = dense("fc22", np.tanh(dense("fc1", X)))
    assert raw.min() < -0.5 or raw.max() > 1
    power = 1 if kind == "logvar" else 2
    expected = power * np.log(np.exp(to_logvar(raw.clip(-0.5, 1)) / power) + floor)
    np.testing.assert_allclose(model.encode(X)[1], expected)


@pytest.mark.parametrize(
    ("order", "mean", "logvar"), [([0, 1, 2, 3], "[:2]", "[2:]"), ([2, 0, 3, 1], "[1::2]", "[::2]")]
)
def test_one_layer_holds_both_heads(order, mean, logvar):
    found = weights()
    for part in ("weight", "bias"):
        found[f"both.{part}"] = np.concatenate([found.pop(f"fc2{i}.{part}") for i in (1, 2)])[order]
    assert_usual(build(found, mean="both" + mean, logvar="both" + logvar))


@pytest.mark.parametrize("learned", [np.log(0.5), np.log(np.linspace(0.5, 2, 6))[None]])
def test_a_learned_scale_vector_equals_the_fixed_scale(learned):
    a = build(weights() | {"s": learned}, likelihood="gaussian", decoder_log_sigma="s")
    b = build(likelihood="gaussian", scale=np.exp(learned).squeeze())
    np.testing.assert_allclose(a.elbo(X).elbo_per_point, b.elbo(X).elbo_per_point)


def test_parameters_of_activations_and_missing_biases():
    found = weights()
    del found["fc1.bias"]
    model = build(found, encoder=["fc1", ("leaky_relu", 0.2)], decoder=["fc3", ["elu", 2], "fc4"])
    u, v = X @ LAYERS["fc1"][0], dense("fc3", Z)
    np.testing.assert_allclose(model.encode(X)[0], dense("fc21", np.maximum(u, 0.2 * u)))
    np.testing.assert_allclose(
        model.decode(Z), sigmoid(dense("fc4", np.where(v > 0, v, 2 * np.expm1(v))))
    )


def test_the_other_fields_and_no_encoder():
    fields = {"prior": Prior(1, 2), "scaler": Scaler(1, 2), "feature_names": tuple("abcdef")}
    model = build(encoder=None, mean=None, logvar=None, ignore=["fc1", "fc21", "fc22"], **fields)
    assert model.encoder is None
    assert {name: getattr(model, name) for name in fields} == fields


def test_narrow_tensors_give_float32():
    torch = pytest.importorskip("torch")
    for dtype, tolerance in (torch.float32, 1e-5), (torch.bfloat16, 0.1):
        model = build(
            {k: torch.nn.Parameter(torch.tensor(v).to(dtype)) for k, v in weights().items()}
        )
        assert model.dtype == np.float32
        assert_usual(model, tolerance)


@pytest.mark.parametrize(
    ("changed", "options", "message"),
    [
        ({"fc5.weight": np.ones((2, 2))}, {}, "not use 'fc5.weight'"),
        ({"fc55.weight": np.ones((2, 2))}, {"ignore": "fc5"}, "not use 'fc55.weight'"),
        ({"module.fc1.bias": np.ones(4)}, {}, "'fc1.bias' twice"),
        (
            {"fc4.weight": np.ones((6, 5))},
            {},
            "'fc4' takes 5 inputs, but 'tanh' after 'fc3' gives 4",
        ),
        ({"fc1.weight": np.ones((4, 7))}, {}, "'fc4' gives 6 outputs, but 'fc1' takes 7"),
        ({"fc1.weight": np.ones((4, 1, 3, 3))}, {}, "'fc1' is no dense layer"),
        ({"fc3.bias": np.full(4, np.nan)}, {}, "'fc3.bias' holds nan"),
        ({}, {"logvar": "fc4"}, "'fc4' maps 4 inputs to 6 outputs, but 'fc21'"),
        ({}, {"logvar": "fc21"}, "both 'fc21'"),
        ({}, {"logvar": "fc22[5:]"}, "selects none"),
        ({}, {"logvar": None}, "say what its scale head gives"),
        ({}, {"log_sigma": "fc22"}, "only one of"),
        ({}, {"logvar": ["fc22", "fc3", "fc22"]}, "same hidden layers"),
        ({}, {"encoder": ["fc1", "mish"]}, "'mish' is neither an activation nor a layer"),
        ({}, {"encoder": ["fc1", "leaky_relu"]}, "slope"),
        ({}, {"encoder": ["fc1", "tanh", "relu"]}, "'relu' after 'fc1' must follow a dense layer"),
        ({}, {"encoder": ["fc1", ("batch_norm", "bn")]}, "epsilon"),
        ({}, {"encoder": ["fc1", ("batch_norm", "fc1", 1e-5)]}, "no running mean"),
        ({}, {"decoder": []}, "at least one dense layer"),
        ({}, {"decoder": ["fc3", "tanh", "fc4", "sigmoid"]}, "must end in logits"),
        ({}, {"likelihood": "gaussian"}, "squared error"),
        ({}, {"scale": 1}, "has no scale"),
        ({}, {"clip": (3, 1)}, "low < high"),
        ({}, {"decoder_clip": (0, 1)}, "needs a scale head"),
        ({}, {"layout": ""}, "layout must be"),
    ],
)
def test_refusals_name_their_cause(changed, options, message):
    with pytest.raises(ValueError, match=message):
        build(weights() | changed, **options)
