"""Random graphs: the planned C against the twin, which runs them node by node."""

import pickle
import random
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from builders import random_model

from vaeber import VAE, Prior, backends, fit, load
from vaeber.backends import planner
from vaeber.backends.protocol import Objective, Rule
from vaeber.model.elementwise import ELEMENTWISE
from vaeber.model.families import FAMILIES, ScaleFamily
from vaeber.model.graph import frozen_nodes
from vaeber.model.ops import OPS, Node

PYTHON = backends.select("python")
WIDTHS = (1, 3, 8, 9, 17, 40, 261)
ATTRIBUTES = {"alpha": 0.3, "low": -0.6, "high": 0.8}


def random_graph(seed, foldable=False):
    """Branches, shared values, long runs of functions, and several terms at odd columns."""
    choose, numbers = random.Random(seed), np.random.default_rng(seed)
    columns = [choose.choice(WIDTHS) for _ in range(choose.randint(1, 3))]
    m, nodes, widths = choose.choice(WIDTHS[:5]), [], {}

    def add(op, inputs, width, attributes=(), **tensors):
        nodes.append(
            Node(
                {"input": "x", "latent": "z"}.get(op, f"n{len(nodes)}"),
                op,
                inputs,
                dict(attributes),
                tensors,
            )
        )
        widths[nodes[-1].name] = width
        return nodes[-1].name

    def affine(name):
        gain, shift = numbers.normal(1, 0.3, (2, widths[name]))
        return add("affine", (name,), widths[name], gain=gain, shift=shift)

    def layer(name, width):
        name = affine(name) if name and foldable and choose.random() < 0.3 else name
        inputs, extra = widths.get(name, 0), 2 * (foldable and choose.random() < 0.3)
        weight = numbers.normal(size=(inputs, width + extra)) / max(1, inputs) ** 0.5 / 2
        bias = numbers.normal(size=width + extra) / 3
        name = add("dense", (name,) * bool(name), width + extra, weight=weight, bias=bias)
        name = functions(affine(name) if foldable and choose.random() < 0.3 else name)
        picked = numbers.permutation(width + extra)[:width]
        return add("select", (name,), width, columns=picked) if extra else name

    def functions(name):
        for op in choose.choices(sorted(ELEMENTWISE), k=choose.choice([0, 0, 1, 1, 2, 6])):
            attributes = {key: ATTRIBUTES[key] for key in OPS[op].attributes}
            name = add(op, (name,), widths[name], attributes)
        return name

    def network(source, wanted):
        """Each output goes on from any earlier value, or is one."""
        values, outputs = [source], []
        for width in wanted:
            name = choose.choice(values + [None] * bool(outputs))
            for _ in range(choose.randint(0, 2) * bool(name)):
                values.append(name := layer(name, choose.choice(WIDTHS[:6])))
            reused = widths.get(name) == width and choose.random() < 0.7 and len(values) > 1
            outputs.append(functions(name) if reused else layer(name, width))
            values.append(outputs[-1])
        return outputs

    x = add("input", (), sum(columns), {"width": sum(columns)})
    z = add("latent", tuple(network(x, [m, m])), m, {"width": m}, **Prior(0.1, 0.9)._fields())
    families = [choose.choice(list(FAMILIES.values())) for _ in columns]
    counts = [1 + issubclass(family, ScaleFamily) * choose.randint(0, 1) for family in families]
    outputs = iter(network(z, np.repeat(columns, counts).tolist()))
    for family, width, count in zip(families, columns, counts, strict=True):
        is_fixed = issubclass(family, ScaleFamily) and count == 1
        scale = {"scale": numbers.uniform(0.5, 2, width)} if is_fixed else {}
        add(family.name, tuple(next(outputs) for _ in range(count)), width, **scale)
    return VAE.of(frozen_nodes(nodes))


def assert_close(got, expected):
    for left, right in zip(got, expected, strict=True):
        np.testing.assert_allclose(left, right, rtol=0, atol=1e-10 * np.abs(right).max(initial=1))


@pytest.mark.parametrize("seed", range(40))
def test_evaluation(native, seed):
    model = random_graph(seed, foldable=seed % 2)
    x = model.sample(9, backend="python")
    assert_close([model.sample(9, mean=True)], [model.sample(9, mean=True, backend="python")])
    assert_close(model.encode(x), model.encode(x, backend="python"))
    run = partial(model.log_likelihood, n_samples=5, proposal="encoder" if seed % 4 else "fitted")
    got, expected = (run(x, replicates=1, backend=name) for name in ("native", "python"))
    assert_close([got.log_likelihood_per_point], [expected.log_likelihood_per_point])
    assert got.binary == expected.binary
    assert run(x[4:5], replicates=1).log_likelihood == got.log_likelihood_per_point[4]


@pytest.mark.parametrize("seed", range(40))
def test_gradients(native, seed):
    model = random_graph(seed)
    x, z = model.sample(7), np.random.default_rng(seed).normal(size=(7, 2, model.latent_dim))
    ours, twin = native.learner(model), PYTHON.learner(model)
    assert_close(ours.latent_gradient(x, z, 1), twin.latent_gradient(x, z, 1))
    objective = Objective("bound", Rule("A", 2, seed))
    assert_close(ours.gradient(x, objective, 2), twin.gradient(x, objective, 1))


@pytest.mark.parametrize("seed", range(8))
def test_the_twin_has_the_gradient_of_its_own_bound(seed):
    model = random_graph(seed)
    x, theta = model.sample(3, backend="python"), model.flatten()
    step = 1e-7 * np.random.default_rng(seed).normal(size=len(theta))
    up, down = (
        model.with_parameters(model.unflatten(moved)).elbo(x, 2, backend="python").elbo
        for moved in (theta + step, theta - step)
    )
    gradient = model.gradient(x, 2, backend="python").gradient
    slope = np.concatenate([part.ravel() for part in gradient.values()]) @ step
    assert (up - down) / 2 == pytest.approx(slope, rel=1e-4)


def test_each_term_checks_its_own_columns(backend):
    model = next(
        m for m in map(random_graph, range(99)) if m.terms.name == "gaussian and bernoulli"
    )
    first, x = next(t.columns for t in model.terms if t.family.discrete).start, model.sample(2)
    x[:, first - 1] = 7
    model.elbo(x, backend=backend)
    x[1, first] = 7
    with pytest.raises(ValueError, match=f"row 1, column {first}, but a Bernoulli"):
        model.elbo(x, backend=backend)


def test_any_graph_is_saved_and_pickled_whole(tmp_path):
    pytest.importorskip("safetensors")  # free-threaded Python has no wheel of it
    model = random_graph(1, foldable=True)
    model.save(tmp_path / "m")
    x = model.sample(4)
    for copy in (load(tmp_path / "m"), pickle.loads(pickle.dumps(model))):
        assert copy.elbo(x) == model.elbo(x)
        assert not any(array.flags.writeable for array in copy.parameters.values())
    with pytest.raises(ValueError, match="not two plain stacks"):
        replace(model, prior=Prior())


def test_any_graph_goes_on_training(backend):
    model = random_graph(2)
    x = model.sample(50)
    trained = fit(x, model=model, epochs=5, batch_size=10, backend=backend).model
    assert trained.elbo(x).elbo > model.elbo(x).elbo


def with_nodes_before_the_likelihood(*ops):
    """A plain model with (name, op, attributes, tensors) after its last layer."""
    *nodes, term = random_model(3, (4,), 2).nodes
    for name, op, attributes, tensors in ops:
        nodes.append(Node(name, op, (nodes[-1].name,), attributes, tensors))
    return VAE.of(frozen_nodes([*nodes, term._replace(inputs=(nodes[-1].name,))]))


def test_a_node_may_have_any_name(native):
    model = with_nodes_before_the_likelihood(("", "elu", {"alpha": 3.0}, {}))
    assert_close([model.sample(9, mean=True)], [model.sample(9, mean=True, backend="python")])


def test_absurd_nodes_are_refused(native):
    with pytest.raises(ValueError, match="alpha must be"):
        with_nodes_before_the_likelihood(("a", "elu", {"alpha": np.inf}, {}))
    long = [(f"t{i}", "tanh", {}, {}) for i in range(1500)]
    model = with_nodes_before_the_likelihood(*long, ("s", "select", {}, {"columns": [2, 1, 0]}))
    with pytest.raises(ValueError, match="no dense layer beside it"):
        model.sample(1)


def test_the_layers_that_a_model_shows_cannot_be_changed():
    model = random_model(3, (4,), 2)
    assert type(model.decoder) is type(model.encoder.hidden) is tuple


def test_what_has_no_backward_pass_says_so(backend):
    model = random_graph(1, foldable=True)
    with pytest.raises(ValueError, match=r"'(affine|select)' has no backward pass"):
        model.gradient(model.sample(2), backend=backend)


def test_evaluation_reuses_columns_and_takes_outputs_by_strips():
    model = random_model(1000, (64,) * 6, 8)
    inner, outputs = planner.fuse(model.decoder_nodes, model.terms.outputs, model.widths)
    assert [len(stage.functions) for stage in (*inner, *outputs)] == [1] * 6 + [0]

    def columns(strip, kept):
        return planner.place(planner.Stage("z", Node("", ""), 8), inner, outputs, 8, strip, kept)[1]

    assert columns(0, True) == 8 + 6 * 64 + 1000
    assert columns(256, False) <= 8 + 2 * 64 + 256


def test_no_output_overwrites_what_a_later_strip_reads(native):
    """The scale reads nothing, and a strip of it would fit where the hidden layer is."""
    model = random_model(600, (300,), 8, "learned_per_feature")
    x = model.sample(3)
    assert model.elbo(x, 4).elbo == pytest.approx(model.elbo(x, 4, backend="python").elbo)


@pytest.mark.parametrize("name", [*FAMILIES, *(name for name in OPS if OPS[name].backward)])
def test_every_twin_has_a_kernel(native, name):
    assert native.find_kernel(name) >= 0
    with pytest.raises(ValueError, match="no kernel"):
        native.find_kernel(name + "?")
