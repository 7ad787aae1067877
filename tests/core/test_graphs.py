"""Random graphs: the planned C against the twin, which runs them node by node."""

import pickle
from dataclasses import replace
from functools import cache, partial
from types import SimpleNamespace

import numpy as np
import pytest
from builders import random_model
from graphs import random_graph

from vaeber import VAE, Bernoulli, Gaussian, Prior, backends, fit, load
from vaeber.backends import stages
from vaeber.backends.lowering import Lowering
from vaeber.backends.protocol import Objective, Rule
from vaeber.model.column_steps import ColumnSteps
from vaeber.model.families import FAMILIES
from vaeber.model.graph import frozen_nodes
from vaeber.model.ops import OPS, Node
from vaeber.model.ops.windows import AXES
from vaeber.model.plain import with_inputs

PYTHON = backends.select("python")


def assert_close(got, expected):
    for left, right in zip(got, expected, strict=True):
        np.testing.assert_allclose(left, right, rtol=0, atol=1e-10 * np.abs(right).max(initial=1))


@cache
def evaluated(seed, backend):
    model, x = random_graph(seed)
    proposal = "encoder" if seed % 4 else "fitted"
    run = partial(
        model.log_likelihood, n_samples=5, proposal=proposal, replicates=1, backend=backend
    )
    values = run(x).log_likelihood_per_point
    return (
        [values, model.reconstruct(x, backend=backend), *model.encode(x, backend=backend)],
        run,
        x,
    )


@pytest.mark.parametrize("seed", range(60))
def test_evaluation(native, seed):
    got, run, x = evaluated.__wrapped__(seed, "native")
    assert_close(got, evaluated(seed, "python")[0])
    assert run(x[4:5]).log_likelihood == got[0][4]


@pytest.mark.parametrize("gradients", ["latents", "parameters"])
@pytest.mark.parametrize("seed", range(30))
def test_gradients(native, seed, gradients):
    model, x = random_graph(seed, gradients)
    z = np.random.default_rng(seed).normal(size=(len(x), 2, model.latent_dim))
    ours, twin = native.learner(model, gradients), PYTHON.learner(model, gradients)
    assert_close(ours.latent_gradient(x, z, 1), twin.latent_gradient(x, z, 1))
    if gradients == "parameters":
        objective = Objective("bound", Rule("A", 2, seed))
        assert_close(ours.gradient(x, objective, 2), twin.gradient(x, objective, 1))


@cache
def with_gaps(seed):
    """Its columns have steps, and one cell in five is missing or outside its column."""
    model, x = random_graph(seed, "parameters")
    random, d = np.random.default_rng(seed), model.n_features
    free, order = ~model.indispensable[:d], random.permutation(d)
    logged = free & np.repeat(
        [t.family is Gaussian for t in model.terms], [t.width for t in model.terms]
    )
    steps = ColumnSteps(
        order * 1.0,
        np.zeros(d),
        np.full(d, 2.0),
        model.terms.discrete * 1.0,
        logged * 1.0,
        logged * 0.5,
        1.0 + order,
    )
    x[:, order] = np.where(
        (random.random((len(x), d)) < 0.2) & free, random.choice([np.nan, 9], d), x[:, :d]
    )
    return model.changed(nodes=with_inputs(model.taking_gaps().nodes, None, None, steps)), x


@pytest.mark.parametrize("seed", range(12))
def test_gaps_and_column_steps(native, seed):
    model, x = with_gaps(seed)
    objective, found = Objective("bound", Rule("A", 2, seed)), []
    for learner in native.learner(model), PYTHON.learner(model):
        q = learner.encode(x, 1, True)
        columns, flags, _ = learner.score(x, q, Rule("A", 11, seed), 2)
        starts = q.mu[:, None], np.tile(np.eye(model.latent_dim) / 9, (len(x), 1, 1, 1))
        fits = learner.fit(x[:2], starts[0][:2], starts[1][:2], seed, 1)
        found.append(
            [*q, columns["elbo"], flags, *learner.gradient(x, objective, 2), fits.bounds / 1e4 + 1]
        )
    assert np.isfinite(found[0][2]).all()
    assert_close(*found)


@pytest.mark.parametrize("seed", range(12))
def test_the_twin_has_the_gradient_of_its_own_bound(seed):
    model, x = random_graph(seed, "parameters")
    theta = model.flatten()
    step = 1e-7 * np.random.default_rng(seed).normal(size=len(theta))
    up, down = (
        model.with_parameters(model.unflatten(moved))
        .elbo(x, 2, backend="python", replicates=2)
        .elbo
        for moved in (theta + step, theta - step)
    )
    gradient = model.gradient(x, 2, backend="python").gradient
    slope = np.concatenate([part.ravel() for part in gradient.values()]) @ step
    assert (up - down) / 2 == pytest.approx(slope, rel=1e-4)


def test_the_random_graphs_have_every_op_and_family():
    found = {node.op for seed in range(60) for node in random_graph(seed)[0].nodes}
    assert {*OPS, *FAMILIES} - found == {
        "divide",
        "binarize",
        "columns",
        "standardize",
        "missing",
        "call",
    }


def test_each_term_checks_its_own_columns(backend):
    model = random_model(5)
    model = replace(model, likelihood=[(3, Gaussian(1)), (2, Bernoulli())])
    x = np.zeros((2, 5))
    x[:, 2] = 7
    assert model.elbo(x, backend=backend).binary
    x[1, 3] = 7
    with pytest.raises(ValueError, match="row 1, column 3, but a Bernoulli"):
        model.elbo(x, backend=backend)


@pytest.mark.parametrize("seed", range(8))
def test_any_graph_is_saved_and_pickled_whole(tmp_path, seed):
    pytest.importorskip("safetensors")  # free-threaded Python has no wheel of it
    model, x = random_graph(seed)
    model.save(tmp_path / "m")
    for copy in (load(tmp_path / "m"), pickle.loads(pickle.dumps(model))):
        assert copy.elbo(x) == model.elbo(x)
        assert not any(array.flags.writeable for array in copy.parameters.values())
    with pytest.raises(ValueError, match="not two plain stacks"):
        replace(model, prior=Prior())


def test_any_dense_graph_goes_on_training(backend):
    model, x = random_graph(2, "parameters")
    trained = fit(x, model=model, epochs=20, batch_size=3, backend=backend).model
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


def test_absurd_nodes_are_refused_or_run(native):
    with pytest.raises(ValueError, match="alpha must be"):
        with_nodes_before_the_likelihood(("a", "elu", {"alpha": np.inf}, {}))
    long = [(f"t{i}", "tanh", {}, {}) for i in range(1500)]
    model = with_nodes_before_the_likelihood(*long, ("s", "select", {}, {"columns": [2, 1, 0]}))
    assert_close([model.sample(2, mean=True)], [model.sample(2, mean=True, backend="python")])


def test_the_layers_that_a_model_shows_cannot_be_changed():
    model = random_model(3, (4,), 2)
    assert type(model.decoder) is type(model.encoder.hidden) is tuple


def test_evaluation_reuses_columns_and_takes_outputs_by_strips():
    model = random_model(1000, (64,) * 6, 8)
    kernels = Lowering(model, 8, False).kernels(model.decoder_nodes)
    inner, outputs = stages.fuse(kernels, model.terms.outputs, model.widths)
    assert [len(stage.functions) for stage in (*inner, *outputs)] == [1] * 6 + [0]

    def columns(strip, kept):
        return stages.place(8, inner, outputs, 8, strip, kept)[1] - 8

    assert columns(0, True) == 8 + 6 * 64 + 1000
    assert columns(256, False) <= 8 + 3 * 64 + 256


def test_no_output_overwrites_what_a_later_strip_reads(native):
    """The scale reads nothing, and a strip of it would fit where the hidden layer is."""
    model = random_model(600, (300,), 8, "learned_per_feature")
    x = model.sample(3)
    assert model.elbo(x, 4).elbo == pytest.approx(model.elbo(x, 4, backend="python").elbo)


def test_a_missing_kernel_is_named(native):
    with pytest.raises(ValueError, match=r"no kernel for 'dense\?'"):
        native.find_kernel("dense?")


def test_no_kernel_is_far_wider_than_its_node():
    """The route for few output channels must not take a layer that only pads its last vector."""
    window = {
        f"{key}_{axis}": 1 for key in ("in", "out", "stride", "dilation", "pad") for axis in AXES
    }
    window |= {"in_width": 300, "out_width": 400}
    tensors = {"weight": np.ones((1, 101, 64, 9)), "bias": np.ones(9)}
    node = Node(
        "wide", "conv_transpose", ("z",), window | {"pad_height": 0, "pad_width": 0}, tensors
    )
    graph = SimpleNamespace(widths={"z": 300 * 64, "wide": 3600})
    assert [kernel.width for kernel in Lowering(graph, 8, False).kernels([node])] == [3600]
