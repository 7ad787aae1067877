"""Joins the paths to a network's outputs into an encoder, a decoder and a likelihood."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from vaeber.data import checks
from vaeber.data.types import Array
from vaeber.importers.steps import NO_CLIP, Linear, Path, fold
from vaeber.model import Bernoulli, Dense, Encoder, Gaussian, ScaleHead
from vaeber.model.frozen import frozen_array
from vaeber.model.layers import ScaleKind


class Scale(NamedTuple):
    """The path to a scale head's output, and what that output means."""

    path: Path
    kind: ScaleKind


class Outputs(NamedTuple):
    """Each path starts at the network's input, so both hold its hidden layers."""

    mean: Path
    scale: Scale | None


def constant(name: str, values: Array) -> Linear:
    """A layer that ignores its input: a learned scale, the same for all rows."""
    if values.squeeze().ndim > 1:
        raise ValueError(f"{name} must be one number or a vector, got shape {values.shape}")
    return Linear(name, np.zeros((0, values.size)), values.ravel())


def assemble(
    encoder: Outputs | None, decoder: Outputs, likelihood: str, scale: Any, dtype: Any
) -> tuple[Encoder | None, list[Dense], Bernoulli | Gaussian]:
    """The first three fields of a model."""
    _check_likelihood(likelihood, (scale is not None) + (decoder.scale is not None))
    layers, head = _network(decoder, "decoder", dtype)
    density = Bernoulli() if likelihood == "bernoulli" else Gaussian(head or scale)
    dense = [_dense(layer, dtype) for layer in layers]
    if encoder is None:
        return None, dense, density
    encoding, spread = _network(encoder, "encoder", dtype)
    for source, target in (encoding[-1], layers[0]), (layers[-1], encoding[0]):
        if len(source.bias) != len(target.weight):
            raise ValueError(
                f"{source.name} gives {len(source.bias)} outputs, but {target.name} takes "
                f"{len(target.weight)} inputs; check the layers and their layout"
            )
    assert spread is not None
    *hidden, mean = (_dense(layer, dtype) for layer in encoding)
    return Encoder(hidden, mean, spread), dense, density


def _check_likelihood(likelihood: str, scales: int) -> None:
    if checks.choice(likelihood, "likelihood", ("bernoulli", "gaussian")) == "bernoulli":
        if scales:
            raise ValueError("a Bernoulli likelihood has no scale")
    elif scales != 1:
        raise ValueError(
            "a Gaussian likelihood needs either `scale` or a scale head on the decoder. For a "
            "model trained on squared error, scale is 1 for half the sum, sqrt(1 / 2) for the "
            "sum, and sqrt(d / 2) for the mean over d features"
        )


def _layers(path: Path, name: str) -> list[Linear]:
    layers = fold(path)
    if not layers:
        raise ValueError(f"the {name} needs at least one dense layer")
    return layers


def _network(outputs: Outputs, name: str, dtype: Any) -> tuple[list[Linear], ScaleHead | None]:
    layers = _layers(outputs.mean, name)
    if outputs.scale is None:
        return layers, None
    *hidden, head = _layers(outputs.scale.path, f"{name}'s scale")
    mean = layers[-1]
    if not len(head.weight):
        if len(head.bias) == 1:
            head = constant(head.name, head.bias.repeat(len(mean.bias)))
    elif len(hidden) != len(layers) - 1 or not all(map(_same, hidden, layers)):
        raise ValueError(
            f"the {name}'s mean ({mean.name}) and scale ({head.name}) must each be one dense "
            "layer on the same hidden layers"
        )
    elif _same(head, mean):
        raise ValueError(
            f"the {name}'s mean and scale are both {mean.name}; if that layer holds the two side "
            f"by side, select each, as in '[:{len(mean.bias) // 2}]' after its name"
        )
    elif head.weight.shape == (len(mean.weight), 1):
        wide = [part.repeat(len(mean.bias), axis=-1) for part in (head.weight, head.bias)]
        head = replace(head, weight=wide[0], bias=wide[1])
    if len(head.bias) != len(mean.bias) or len(head.weight) not in (0, len(mean.weight)):
        raise ValueError(
            f"{head.name} maps {len(head.weight)} inputs to {len(head.bias)} outputs, "
            f"but {mean.name} maps {len(mean.weight)} to {len(mean.bias)}"
        )
    layer = _dense(replace(head, clip=NO_CLIP), dtype)
    return layers, ScaleHead(layer, outputs.scale.kind, head.clip)


def _same(a: Linear, b: Linear) -> bool:
    if (a.name, a.activation, a.alpha, a.clip) != (b.name, b.activation, b.alpha, b.clip):
        return False
    return np.array_equal(a.weight, b.weight) and np.array_equal(a.bias, b.bias)


def _dense(layer: Linear, dtype: Any) -> Dense:
    if layer.clip != NO_CLIP:
        raise ValueError(f"the output of {layer.name} is clipped, which only a scale head's can be")
    weight, bias = (frozen_array(a, layer.name, dtype) for a in (layer.weight, layer.bias))
    return Dense(weight, bias, layer.activation, layer.alpha)
