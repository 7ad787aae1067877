"""Folds the paths to a model's outputs into layers, and joins those into a graph."""

from typing import Any, NamedTuple

from vaeber.backends.fold import fold
from vaeber.data import checks
from vaeber.importers.paths import Path
from vaeber.model import plain
from vaeber.model.families import FAMILIES, Family, ScaleFamily
from vaeber.model.graph import frozen_nodes
from vaeber.model.layers import ACTIVATIONS, NO_CLIP, Dense, Encoder, ScaleHead, ScaleKind
from vaeber.model.ops import OPS, Node, width_of
from vaeber.model.prior import STANDARD


class Paths(NamedTuple):
    """Each starts at the network's input, so both hold its hidden layers."""

    mean: Path
    scale: Path | None = None
    kind: ScaleKind = "logvar"


class _Layer(NamedTuple):
    name: str
    dense: Dense
    clip: tuple[float, float] = NO_CLIP


def family_named(likelihood: str) -> type[Family]:
    return FAMILIES[checks.choice(likelihood, "likelihood", FAMILIES)]


def assemble(
    encoding: Paths | None, decoding: Paths, family: Any, scale: Any, dtype: Any, prior: Any = None
) -> list[Node]:
    scales = (scale is not None) + (decoding.scale is not None)
    has_scale = issubclass(family, ScaleFamily)
    if scales and not has_scale:
        raise ValueError(f"a {family.__name__} likelihood has no scale")
    if has_scale and scales != 1:
        raise ValueError(
            f"a {family.__name__} likelihood needs either `scale` or a scale head on the decoder. "
            "For a model trained on squared error, scale is 1 for half the sum, sqrt(1 / 2) for "
            "the sum, and sqrt(d / 2) for the mean over d features"
        )
    (decoder, head), encoder = _network(decoding, "decoder", dtype), None
    if encoding is not None:
        layers, spread = _network(encoding, "encoder", dtype)
        for source, target in (layers[-1], decoder[0]), (decoder[-1], layers[0]):
            if source.dense.outputs != target.dense.inputs:
                raise ValueError(
                    f"{source.name} gives {source.dense.outputs} outputs, but {target.name} takes "
                    f"{target.dense.inputs} inputs; check the layers and their layout"
                )
        assert spread is not None
        encoder = Encoder([layer.dense for layer in layers[:-1]], layers[-1].dense, spread)
    likelihood = family(head or scale) if has_scale else family()
    prior = STANDARD if prior is None else prior
    return plain.write(encoder, [layer.dense for layer in decoder], likelihood, prior)


def _network(paths: Paths, name: str, dtype: Any) -> tuple[list[_Layer], ScaleHead | None]:
    layers = _layers(paths.mean, name, dtype)
    for layer in (layer for layer in layers if layer.clip != NO_CLIP):
        raise ValueError(f"the output of {layer.name} is clipped, which only a scale head's can be")
    if paths.scale is None:
        return layers, None
    *hidden, last = _layers(paths.scale, f"{name}'s scale", dtype)
    label, mean, head = layers[-1].name, layers[-1].dense, last.dense
    if head.inputs and hidden != layers[:-1]:
        raise ValueError(
            f"the {name}'s mean ({label}) and scale ({last.name}) must each be one dense "
            "layer on the same hidden layers"
        )
    if last == layers[-1]:
        raise ValueError(
            f"the {name}'s mean and scale are both {label}; if that layer holds the two side "
            f"by side, select each, as in '[:{mean.outputs // 2}]' after its name"
        )
    if head.outputs not in (1, mean.outputs) or head.inputs not in (0, mean.inputs):
        raise ValueError(
            f"{last.name} maps {head.inputs} inputs to {head.outputs} outputs, "
            f"but {label} maps {mean.inputs} to {mean.outputs}"
        )
    weight, bias = (a.repeat(mean.outputs // head.outputs, -1) for a in (head.weight, head.bias))
    widened = Dense(weight, bias, head.activation, head.alpha)
    return layers, ScaleHead(widened, paths.kind, last.clip)


def _layers(path: Path, name: str, dtype: Any) -> list[_Layer]:
    inputs = [len(node.tensors["weight"]) for node in path if node.op == "dense"]
    if not inputs:
        raise ValueError(f"the {name} needs at least one dense layer")
    nodes, widths, layers = list[Node](), {"the input": inputs[0]}, list[_Layer]()
    for node in path:
        if node.op not in OPS:
            raise ValueError(f"{node.name} is supported only where it makes a standard deviation")
        layer = [before.name for before in nodes if before.op == "dense"][-1:]
        if node.op == "select" and not layer:
            raise ValueError(f"{node.name} must follow a dense layer, or a batch-norm of one")
        unique = " after ".join([node.name, *layer * (node.op != "dense")])
        unique += f" ({len(nodes)})" * (unique in widths)
        nodes.append(node._replace(name=unique, inputs=(next(reversed(widths)),)))
        widths[unique] = width_of(nodes[-1], widths)
    for node in frozen_nodes(fold(nodes), dtype):
        last = layers[-1] if layers and layers[-1].clip == NO_CLIP else None
        if node.op == "dense":
            layers.append(_Layer(node.name, Dense(node.tensors["weight"], node.tensors["bias"])))
        elif last and node.op == "clip":
            layers[-1] = last._replace(clip=(node.attributes["low"], node.attributes["high"]))
        elif last and node.op in ACTIVATIONS and last.dense.activation == "identity":
            activated = Dense(last.dense.weight, last.dense.bias, node.op, **node.attributes)
            layers[-1] = last._replace(dense=activated)
        else:
            raise ValueError(f"{node.name} must follow a dense layer, or a batch-norm of one")
    return layers
