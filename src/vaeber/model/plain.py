"""A plain graph is two stacks of dense layers. This writes one from its layers, and reads it back.

A layer NAME is a dense node of that name, and then NAME.activation and the steps of a scale head
where it needs them.
"""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields
from typing import Any, NamedTuple, TypeAlias, cast

import numpy as np

from vaeber.data import Array
from vaeber.data.input_steps import InputSteps
from vaeber.model.column_steps import ColumnSteps
from vaeber.model.families import FAMILIES, Family, ScaleFamily
from vaeber.model.frozen import frozen_array, require_type
from vaeber.model.layers import ACTIVATIONS, NO_CLIP, Dense, Encoder, ScaleHead, Scaler, as_layers
from vaeber.model.likelihood import groups_of
from vaeber.model.ops import OPS, Node
from vaeber.model.prior import STANDARD, Prior

Likelihood: TypeAlias = Family | Sequence[tuple[int, Family]]
"""One family, or for consecutive groups of columns the number of them and their family."""

# From each kind of scale head to logvar. The affine step adds a floor.
_FLOORED: dict[Any, tuple[str, ...]] = {
    "logvar": ("exp", "affine", "log"),
    "log_sigma": ("exp", "affine", "sigma_to_logvar"),
    "softplus": ("softplus", "affine", "sigma_to_logvar"),
    "sigma": ("abs", "affine", "sigma_to_logvar"),
}
_UNFLOORED: dict[Any, tuple[str, ...]] = {
    kind: (f"{kind}_to_logvar",) for kind in _FLOORED if kind != "logvar"
} | {"logvar": ()}


class NotPlainError(ValueError, AttributeError):
    """So that such a model has no attribute `decoder`."""


class Plain(NamedTuple):
    encoder: Encoder | None
    decoder: Sequence[Dense]
    likelihood: Likelihood


class Feeds(NamedTuple):
    """Nodes that come before each stack, which then reads the last of them in place of x or z."""

    latent_dim: int = 0
    encoder: Sequence[Node] = ()
    decoder: Sequence[Node] = ()


def write(
    encoder: Encoder | None,
    decoder: Sequence[Dense],
    likelihood: Likelihood,
    prior: Prior = STANDARD,
    feeds: Feeds = Feeds(),  # noqa: B008
) -> list[Node]:
    """The nodes of a model that takes its rows as they are."""
    require_type(encoder, "encoder", Encoder, type(None))
    require_type(prior, "prior", Prior)
    if not as_layers(decoder, "the decoder's layers") or not decoder[0].inputs:
        raise ValueError("decoder needs at least one layer, and at least one latent")
    groups, outputs = groups_of(likelihood), decoder[-1].outputs
    classes = [group.given.get("classes", 1) for group in groups]
    sizes = [group.columns * each or outputs for group, each in zip(groups, classes, strict=True)]
    if sum(sizes) != outputs or outputs % classes[0] * (len(groups) == 1):
        raise ValueError(f"the decoder's {outputs} outputs do not fit the likelihood's columns")
    for _, family, given in groups:
        if len(given) < len(fields(family)):
            raise TypeError(f"likelihood must be an instance, as in {family.__name__}(...)")
        if not issubclass(family, ScaleFamily) and decoder[-1].activation != "identity":
            ending = family.location.replace("log-probabilities", "logits")
            raise ValueError(
                f"a {family.__name__} decoder must end in {ending}: drop its last activation"
            )
    d = sum(size // each for size, each in zip(sizes, classes, strict=True))
    nodes, posterior = [Node("x", "input", (), {"width": d}), *feeds.encoder], tuple[str, ...]()
    if encoder is not None:
        hidden = _stack(nodes, "encoder", encoder.hidden)
        mean = _layer(nodes, "encoder.mean", encoder.mean, hidden)
        posterior = mean, _layer(nodes, "encoder.scale", encoder.scale, hidden)
    m = feeds.latent_dim or decoder[0].inputs
    nodes += [Node("z", "latent", posterior, {"width": m}, prior._fields()), *feeds.decoder]
    hidden = _stack(nodes, "decoder", decoder[:-1])
    last, terms = _layer(nodes, f"decoder.{len(decoder) - 1}", decoder[-1], hidden), []
    for index, (_, family, given) in enumerate(groups):
        label, location = f"_{index}" * (len(groups) > 1), last
        if label:
            columns = frozen_array(sum(sizes[:index]) + np.arange(sizes[index]), "columns")
            location = f"decoder.location{label}"
            nodes.append(Node(location, "select", (last,), {}, {"columns": columns}))
        heads = {
            key: _layer(nodes, f"decoder.{key}{label}", head, hidden)
            for key, head in given.items()
            if isinstance(head, (Dense, ScaleHead))
        }
        terms.append(term(nodes, label, family, location, sizes[index], given | heads))
    return nodes + terms


def term(
    nodes: list[Node], label: str, family: type[Family], location: str, size: int, own: Any
) -> Node:
    """The node of a term, whose `size` locations the named node gives. It adds any log-softmax.

    `own` has the classes, and each of the family's extras as fixed values or as a node's name.
    """
    if family.location == "log-probabilities":
        each = own.get("classes", size)
        shape = {"groups": size // each, "size": each}
        nodes.append(Node(f"decoder.softmax{label}", "log_softmax", (location,), shape))
        location = nodes[-1].name
    heads = [own[key] for key in family.extras if isinstance(own[key], str)]
    fixed = {key: own[key] for key in family.extras if not isinstance(own[key], str)}
    classes = {key: own[key] for key in own.keys() - family.extras}
    return Node(f"likelihood{label}", family.name, (location, *heads), classes, fixed)


def with_inputs(
    old: Sequence[Node],
    steps: InputSteps | None,
    scaler: Scaler | None,
    columns: ColumnSteps | None = None,
) -> list[Node]:
    """The model with these nodes before its encoder, in place of those that it had."""
    require_type(scaler, "scaler", Scaler, type(None))
    require_type(steps, "input_steps", InputSteps, type(None))
    nodes = [old[0]._replace(name="raw")]
    for key, value in steps.given.items() if steps else ():
        op = "divide" if key == "scale" else key
        nodes.append(Node(key, op, (nodes[-1].name,), {key: value}))
    if columns:
        nodes.append(Node("columns", "columns", (nodes[-1].name,), {}, columns._asdict()))
    if scaler:
        nodes.append(Node("x", "standardize", (nodes[-1].name,), {}, scaler._fields()))
    first = 1 + [node.name for node in old].index("x")
    return [*nodes[:-1], nodes[-1]._replace(name="x"), *old[first:]]


def _stack(nodes: list[Node], network: str, layers: Sequence[Dense]) -> str:
    for index, layer in enumerate(layers):
        _layer(nodes, f"{network}.{index}", layer, nodes[-1].name)
    return nodes[-1].name


def _layer(nodes: list[Node], name: str, layer: Dense | ScaleHead, source: str) -> str:
    """Adds a layer or a scale head, and gives the name of its output."""

    def then(step: str, op: str, **values: Any) -> None:
        attributes = {key: values[key] for key in OPS[op].attributes}
        tensors = {key: frozen_array(values[key], key) for key in OPS[op].constants}
        nodes.append(Node(f"{name}.{step}", op, (nodes[-1].name,), attributes, tensors))

    dense = layer if isinstance(layer, Dense) else layer.layer
    tensors = {"weight": dense.weight, "bias": dense.bias}
    nodes.append(Node(name, "dense", (source,) * bool(dense.inputs), {}, tensors))
    if dense.activation != "identity":
        then("activation", dense.activation, alpha=dense.alpha)
    if isinstance(layer, ScaleHead):
        if np.ndim(layer.clip[0]):
            then("clip", "floor", low=layer.clip[0])
        elif layer.clip != NO_CLIP:
            then("clip", "clip", low=layer.clip[0], high=layer.clip[1])
        ops = (_FLOORED if layer.floor else _UNFLOORED)[layer.kind]
        for step, op in zip(("link", "floor", "logvar")[3 - len(ops) :], ops, strict=True):
            then(step, op, gain=1.0, shift=layer.floor)
    return nodes[-1].name


def read(nodes: Sequence[Node]) -> Plain:
    """Raises unless `write` could have given these nodes, under some names."""
    with suppress(KeyError, TypeError, ValueError):
        plain = _Reader({node.name: node for node in nodes}).plain()
        written, given = write(*plain), with_inputs(nodes, None, None)
        alike = Counter(node.op for node in written) == Counter(node.op for node in given)
        if alike and all(node.op != "columns" for node in nodes):
            return plain
    typed = any(node.op == "columns" for node in nodes)
    advice = "; for one that is, pass fit likelihood='gaussian' or 'bernoulli'" * typed
    raise NotPlainError(
        f"this model is not two plain stacks of dense layers: see its `nodes`{advice}"
    )


def is_plain(nodes: Sequence[Node]) -> bool:
    with suppress(ValueError):
        return bool(read(nodes))
    return False


class _Reader(NamedTuple):
    """Follows the wires back from each output. Its methods raise where they are not plain."""

    nodes: dict[str, Node]

    def plain(self) -> Plain:
        encoder, groups, ends = None, [], list[Node]()
        if posterior := self.nodes["z"].inputs:
            mean, hidden = self.dense(posterior[0])
            encoder = Encoder(self.stack(hidden, "x"), mean, self.head(posterior[1], hidden))
        terms, size = [node for node in self.nodes.values() if node.op in FAMILIES], 0
        for node in terms:
            family, end = FAMILIES[node.op], self.nodes[node.inputs[0]]
            end = self.before(end) if family.location == "log-probabilities" else end
            columns = end.tensors["columns"] if len(terms) > 1 else np.arange(0)
            ends.append(self.before(end) if len(terms) > 1 else end)
            (last, hidden), heads = self.dense(ends[-1].name), iter(node.inputs[1:])
            _require(ends[-1] is ends[0] and (columns == size + np.arange(len(columns))).all())
            own = {**node.attributes, **node.tensors}
            for key in (key for key in family.extras if key not in own):
                own[key] = (self.head if key == "scale" else self.beside)(next(heads), hidden)
            groups.append((len(columns) // own.get("classes", 1), family(**own)))
            size += len(columns)
        likelihood = tuple(groups) if len(groups) > 1 else groups[0][1]
        return Plain(encoder, (*self.stack(hidden, "z"), last), likelihood)

    def before(self, node: Node) -> Node:
        (name,) = node.inputs
        return self.nodes[name]

    def dense(self, name: str) -> tuple[Dense, str]:
        """The layer that ends in this node, and the name of its input, if it has one."""
        node, then = self.nodes[name], Node("", "identity")
        if node.op in ACTIVATIONS:
            node, then = self.before(node), node
        _require(node.op == "dense")
        return Dense(**node.tensors, **then.attributes, activation=then.op), "".join(node.inputs)

    def stack(self, name: str, source: str) -> tuple[Dense, ...]:
        layers = []
        while name != source:
            layer, name = self.dense(name)
            layers.append(layer)
        return tuple(layers[::-1])

    def beside(self, name: str, hidden: str) -> Dense:
        layer, source = self.dense(name)
        _require(source == hidden or not layer.inputs)
        return layer

    def head(self, name: str, hidden: str) -> ScaleHead:
        chain = [self.nodes[name]]
        while chain[-1].op != "dense":
            chain.append(self.before(chain[-1]))
        kind, ops = next(
            (kind, ops)
            for kind, ops in (*_FLOORED.items(), *_UNFLOORED.items())
            if tuple(node.op for node in chain[: len(ops)]) == ops[::-1]
        )
        step: Any = chain[1].tensors if len(ops) > 1 else {"gain": 1, "shift": 0}
        _require(np.ndim(step["gain"]) == np.ndim(step["shift"]) == 0 and step["gain"] == 1)
        end, clip = chain[len(ops)], cast(Any, NO_CLIP)
        if end.op == "clip":
            end, clip = self.before(end), (end.attributes["low"], end.attributes["high"])
        elif end.op == "floor":
            end, clip = self.before(end), (end.tensors["low"], clip[1])
        return ScaleHead(self.beside(end.name, hidden), kind, clip, step["shift"])


def _require(condition: object) -> None:
    if not condition:
        raise ValueError


def reordered(nodes: Sequence[Node], order: Any) -> dict[str, Array]:
    """The arrays of a plain graph that change when its features take this order."""
    encoder, decoder, _ = read(nodes)
    readers = ["encoder.0"] if encoder and encoder.hidden else ["encoder.mean", "encoder.scale"]
    writers = [f"decoder.{len(decoder) - 1}", "decoder.scale", "x", "likelihood"]
    moved = {}
    for node in nodes:
        for key, array in node.tensors.items():
            if node.name in readers and key == "weight" and len(array):
                moved[f"{node.name}.{key}"] = array[order]
            elif node.name in writers and array.shape[-1:] == (len(order),):
                moved[f"{node.name}.{key}"] = array[..., order]
    return moved
