"""A plain graph is two stacks of dense layers. This writes one from its layers, and reads it back.

A layer NAME is a dense node of that name, and then NAME.activation, NAME.clip and NAME.logvar where
it needs them.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import count, takewhile
from typing import Any, NamedTuple

from vaeber.data.input_steps import InputSteps
from vaeber.model.families import FAMILIES, Family, ScaleFamily
from vaeber.model.frozen import require_type
from vaeber.model.layers import NO_CLIP, Dense, Encoder, ScaleHead, Scaler, as_layers
from vaeber.model.ops import OPS, Node
from vaeber.model.prior import STANDARD, Prior


class Plain(NamedTuple):
    encoder: Encoder | None
    decoder: Sequence[Dense]
    likelihood: Family


def write(
    encoder: Encoder | None, decoder: Sequence[Dense], likelihood: Family, prior: Prior = STANDARD
) -> list[Node]:
    """The nodes of a model that takes its rows as they are."""
    require_type(encoder, "encoder", Encoder, type(None))
    require_type(likelihood, "likelihood", *FAMILIES.values())
    require_type(prior, "prior", Prior)
    if not as_layers(decoder, "the decoder's layers") or not decoder[0].inputs:
        raise ValueError("decoder needs at least one layer, and at least one latent")
    if not isinstance(likelihood, ScaleFamily) and decoder[-1].activation != "identity":
        raise ValueError(
            f"a {type(likelihood).__name__} decoder must end in {likelihood.location}: "
            "drop its last activation"
        )
    nodes, posterior = [Node("x", "input", (), {"width": decoder[-1].outputs})], ()
    if encoder is not None:
        names = [*(f"encoder.{i}" for i in range(len(encoder.hidden))), "encoder.mean"]
        posterior = _stack(nodes, names, [*encoder.hidden, encoder.mean], encoder.scale)
    nodes.append(Node("z", "latent", posterior, {"width": decoder[0].inputs}, prior._fields()))
    scale = getattr(likelihood, "scale", None)
    head, fixed = (scale, {}) if isinstance(scale, ScaleHead) else (None, likelihood._fields())
    outputs = _stack(nodes, [f"decoder.{i}" for i in range(len(decoder))], decoder, head)
    return [*nodes, Node("likelihood", likelihood.name, outputs, {}, fixed)]


def with_inputs(old: Sequence[Node], steps: InputSteps | None, scaler: Scaler | None) -> list[Node]:
    """The model with these nodes before its encoder, in place of those that it had."""
    require_type(scaler, "scaler", Scaler, type(None))
    require_type(steps, "input_steps", InputSteps, type(None))
    nodes = [old[0]._replace(name="raw")]
    for key, value in steps.given.items() if steps else ():
        op = "divide" if key == "scale" else key
        nodes.append(Node(key, op, (nodes[-1].name,), {key: value}))
    if scaler:
        nodes.append(Node("x", "standardize", (nodes[-1].name,), {}, scaler._fields()))
    first = 1 + [node.name for node in old].index("x")
    return [*nodes[:-1], nodes[-1]._replace(name="x"), *old[first:]]


def _stack(
    nodes: list[Node], names: list[str], layers: Sequence[Dense], head: ScaleHead | None
) -> Any:
    """Adds layers, and a head beside the last of them. Gives the names of their outputs."""

    def then(name: str, op: str, **attributes: float) -> None:
        wanted = {key: attributes[key] for key in OPS[op].attributes}
        nodes.append(Node(name, op, (nodes[-1].name,), wanted))

    def add(name: str, layer: Dense, inputs: tuple[str, ...]) -> None:
        nodes.append(Node(name, "dense", inputs, {}, {"weight": layer.weight, "bias": layer.bias}))
        if layer.activation != "identity":
            then(f"{name}.activation", layer.activation, alpha=layer.alpha)

    for name, layer in zip(names, layers, strict=True):
        hidden = (nodes[-1].name,)
        add(name, layer, hidden)
    if head is None:
        return (nodes[-1].name,)
    mean, name = nodes[-1].name, name.partition(".")[0] + ".scale"
    add(name, head.layer, hidden if head.layer.inputs else ())
    if head.clip != NO_CLIP:
        then(f"{name}.clip", "clip", low=head.clip[0], high=head.clip[1])
    if head.kind != "logvar":
        then(f"{name}.logvar", f"{head.kind}_to_logvar")
    return mean, nodes[-1].name


def read(nodes: Sequence[Node]) -> Plain:
    """Raises unless `write` could have given these nodes."""
    with suppress(KeyError, TypeError, ValueError):
        plain = layers_by_name({node.name: node for node in nodes})
        if [n[:3] for n in write(*plain)] == [n[:3] for n in with_inputs(nodes, None, None)]:
            return plain
    raise ValueError("this model is not two plain stacks of dense layers")


def layers_by_name(nodes: Mapping[str, Node]) -> Plain:
    """The layers that these nodes are named for, however they are wired."""

    def dense(name: str) -> Dense:
        then = nodes.get(f"{name}.activation", Node("", "identity"))
        return Dense(**{**nodes[name].tensors, **then.attributes}, activation=then.op)

    def stack(network: str) -> tuple[Dense, ...]:
        return tuple(map(dense, takewhile(nodes.get, (f"{network}.{i}" for i in count()))))

    def head(name: str) -> ScaleHead:
        kind: Any = nodes.get(f"{name}.logvar", Node("", "logvar")).op.removesuffix("_to_logvar")
        ends = nodes[f"{name}.clip"].attributes if f"{name}.clip" in nodes else None
        return ScaleHead(dense(name), kind, (ends["low"], ends["high"]) if ends else NO_CLIP)

    encoder, term = None, nodes["likelihood"]
    if "encoder.mean" in nodes:
        encoder = Encoder(stack("encoder"), dense("encoder.mean"), head("encoder.scale"))
    scale: Any = {"scale": head("decoder.scale")} if "decoder.scale" in nodes else term.tensors
    return Plain(encoder, stack("decoder"), FAMILIES[term.op](**scale))
