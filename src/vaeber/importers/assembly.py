"""Folds the paths to a model's outputs into layers, and joins those into a graph."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import fields
from itertools import takewhile
from typing import Any, NamedTuple, TypeVar

import numpy as np

from vaeber.backends.fold import fold
from vaeber.importers.paths import Path
from vaeber.model import plain
from vaeber.model.families import Categorical, Family, ScaleFamily
from vaeber.model.frozen import positive_array
from vaeber.model.graph import Graph, frozen_nodes
from vaeber.model.layers import ACTIVATIONS, NO_CLIP, Dense, Encoder, ScaleHead, ScaleKind
from vaeber.model.likelihood import Group
from vaeber.model.ops import Node, width_of
from vaeber.model.prior import STANDARD

Model = TypeVar("Model", bound=Graph)
_LARGEST_BIAS = 1024  # float32 still rounds such a sum to 1e-4
_ONE_SCALE = (
    "a {} likelihood needs either `scale` or a scale head on the decoder. For a model trained on "
    "squared error, scale is 1 for half the sum, sqrt(1 / 2) for the sum, and sqrt(d / 2) for the "
    "mean over d features"
)


class Paths(NamedTuple):
    """Each starts at the network's input, so both hold its hidden layers."""

    mean: Path
    scale: Path | None = None
    kind: ScaleKind = "logvar"
    floor: float = 0


class _Layer(NamedTuple):
    name: str
    dense: Dense
    clip: tuple[float, float] = NO_CLIP


def with_scale(groups: list[Group], scale: Any) -> list[Group]:
    """With a fixed scale for each family that takes one and has none."""
    if scale is None:
        return groups
    values, scaled, first = positive_array(scale, "scale"), [], 0
    if not any(issubclass(g.family, ScaleFamily) and "scale" not in g.given for g in groups):
        raise ValueError(f"a {groups[0].family.__name__} likelihood has no scale to be given")
    if len(groups) > 1 and values.size not in (1, d := sum(group.columns for group in groups)):
        raise ValueError(
            f"scale must be one number, or one for each of all {d} features, got {values.size}; "
            "or give each group its own, as in (2, Gaussian([0.1, 5]))"
        )
    for columns, family, given in groups:
        own = values[first : first + columns] if values.size > 1 and len(groups) > 1 else values
        given = {"scale": own} | given if issubclass(family, ScaleFamily) else given
        scaled.append(Group(columns, family, given))
        first += columns
    return scaled


def require_classes_last(shape: Sequence[int], classes: int) -> None:
    if len(shape) > 2 and shape[-1] != classes:
        raise ValueError(
            f"the decoder's output has shape {tuple(shape)}, but its {classes} classes must lie "
            "along the last axis: move them there, as with .movedim(1, -1)"
        )


def require_one_span(family: type[Family], shape: Sequence[int]) -> None:
    """`shape` is that of a row's outputs."""
    if family.takes_total and math.prod(shape[:-1]) > 1:
        raise ValueError(
            f"a multinomial is one span, but its outputs have shape {tuple(shape)}: flatten them "
            "and x, and give each span its own distribution, or its own group in `likelihood`, as "
            f"in [({shape[-1]}, 'multinomial')] * {math.prod(shape[:-1])}"
        )


def require_extras(family: type[Family], given: Collection[str]) -> None:
    missing = [field.name for field in fields(family) if field.name not in given]
    if missing == ["scale"]:
        raise ValueError(_ONE_SCALE.format(family.__name__))
    if missing:
        wanted = ", ".join(f"{key}=..." for key in missing)
        raise ValueError(f"state the likelihood's own values, as in {family.__name__}({wanted})")


def terms_of(nodes: list[Node], groups: Sequence[Group], outputs: Iterable[str]) -> list[Node]:
    """`outputs` names each group's location, and then those of its extras that are not given."""
    names, terms = iter(outputs), []
    for index, (columns, family, given) in enumerate(groups):
        location, size = next(names), columns * given.get("classes", 1)
        own = given | {key: next(names) for key in family.extras if key not in given}
        label = f"_{index}" * (len(groups) > 1)
        terms.append(plain.term(nodes, label, family, location, size, own))
    return terms


def narrowed(nodes: list[Node], dtype: Any) -> list[Node]:
    """Folded float64 nodes in the dtype. They stay as they are where a step that centres far-off
    rows has gone into a first layer's bias, which then cancels most of its product."""
    first = [*takewhile(lambda node: node.op != "latent", nodes)]
    first += [node for node in nodes if "covariates" in node.inputs]
    offsets = (node.tensors.get(key, 0) for node in first for key in ("bias", "shift"))
    if any(np.any(np.abs(offset) > _LARGEST_BIAS) for offset in offsets):
        return nodes
    return list(frozen_nodes(nodes, dtype))


def assemble(
    encoding: Paths | None, decoding: Paths, groups: list[Group], prior: Any
) -> list[Node]:
    (decoder, head), encoder = _network(decoding, "decoder"), None
    if encoding is not None:
        layers, spread = _network(encoding, "encoder")
        ends = [(layers[-1], decoder[0])]
        ends += [(decoder[-1], layers[0])] * all(g.family is not Categorical for g in groups)
        for source, target in ends:
            if source.dense.outputs != target.dense.inputs:
                raise ValueError(
                    f"{source.name} gives {source.dense.outputs} outputs, but {target.name} takes "
                    f"{target.dense.inputs} inputs; check the layers and their layout"
                )
        assert spread is not None
        encoder = Encoder([layer.dense for layer in layers[:-1]], layers[-1].dense, spread)
    likelihood = []
    for columns, family, given in groups:
        if head and (len(groups) > 1 or not issubclass(family, ScaleFamily)):
            raise ValueError(f"a {family.__name__} likelihood has no scale for all of its columns")
        if head and "scale" in given:
            raise ValueError(_ONE_SCALE.format(family.__name__))
        require_extras(family, given := given | ({"scale": head} if head else {}))
        likelihood.append((columns, family(**given)))
    whole: Any = likelihood if groups[0].columns else likelihood[0][1]
    prior = STANDARD if prior is None else prior
    return plain.write(encoder, [layer.dense for layer in decoder], whole, prior)


def _network(paths: Paths, name: str) -> tuple[list[_Layer], ScaleHead | None]:
    layers = _layers(paths.mean, name)
    for layer in (layer for layer in layers if layer.clip != NO_CLIP):
        raise ValueError(f"the output of {layer.name} is clipped, which only a scale head's can be")
    if paths.scale is None:
        return layers, None
    *hidden, last = _layers(paths.scale, f"{name}'s scale")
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
    return layers, ScaleHead(widened, paths.kind, last.clip, paths.floor)


def _layers(path: Path, name: str) -> list[_Layer]:
    inputs = [len(node.tensors["weight"]) for node in path if node.op == "dense"]
    if not inputs:
        raise ValueError(f"the {name} needs at least one dense layer")
    nodes, widths, layers = list[Node](), {"the input": inputs[0]}, list[_Layer]()
    for node in path:
        layer = [before.name for before in nodes if before.op == "dense"][-1:]
        unique = " after ".join([node.name, *layer * (node.op != "dense")])
        unique += f" ({len(nodes)})" * (unique in widths)
        nodes.append(node._replace(name=unique, inputs=(next(reversed(widths)),)))
        widths[unique] = width_of(nodes[-1], widths)
    for node in frozen_nodes(fold(nodes, widths), np.float64):
        last = layers[-1] if layers and layers[-1].clip == NO_CLIP else None
        if node.op == "dense":
            layers.append(_Layer(node.name, Dense(node.tensors["weight"], node.tensors["bias"])))
        elif last and node.op == "clip":
            layers[-1] = last._replace(clip=(node.attributes["low"], node.attributes["high"]))
        elif last and node.op in ACTIVATIONS and last.dense.activation == "identity":
            activated = Dense(last.dense.weight, last.dense.bias, node.op, **node.attributes)
            layers[-1] = last._replace(dense=activated)
        elif node.op == "affine":
            raise ValueError(f"{node.name} has no dense layer beside it to be folded into")
        else:
            raise ValueError(f"{node.name} must follow a dense layer, or a batch-norm of one")
    return layers
