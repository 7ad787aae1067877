"""Turns the description and tensors of format version 1 into those of a graph."""

from itertools import count, takewhile
from typing import Any

from vaeber.data import Array
from vaeber.data.input_steps import InputSteps
from vaeber.model import plain
from vaeber.model.families import FAMILIES
from vaeber.model.layers import NO_CLIP, Dense, Encoder, ScaleHead, Scaler
from vaeber.model.ops import Node
from vaeber.model.prior import Prior


def migrate(header: dict[str, Any], tensors: dict[str, Array]) -> list[Node]:
    """Takes what it reads out of `tensors`, and brings the header's extras up to date."""

    def take(name: str) -> dict[str, Array]:
        keys = [key for key in tensors if key.rpartition(".")[0] == name]
        return {key.rpartition(".")[2]: tensors.pop(key) for key in keys}

    def stack(network: str) -> list[Dense]:
        names = takewhile(layers.__contains__, (f"{network}.{i}" for i in count()))
        return [layers[name] for name in names]

    layers: dict[str, Any] = {}
    for name, layer in header["layers"].items():
        layers[name] = Dense(**take(name), activation=layer["activation"], alpha=layer["alpha"])
        if name.endswith("scale"):
            ends = zip(layer["clip"], NO_CLIP, strict=True)
            clip: Any = tuple(open_end if end is None else end for end, open_end in ends)
            layers[name] = ScaleHead(layers[name], layer["kind"], clip)
    encoder, scale = None, take("likelihood")
    if "encoder.mean" in layers:
        encoder = Encoder(stack("encoder"), layers["encoder.mean"], layers["encoder.scale"])
    scale = {"scale": layers["decoder.scale"]} if "decoder.scale" in layers else scale
    extra, prior, scaler = header["extra"], take("prior"), take("scaler")
    if "model" in extra.get("inputs", ()):
        extra["inputs"]["model"] = None  # version 1 hashed `model=` otherwise, so skip that check
    parts = encoder, stack("decoder"), FAMILIES[header["likelihood"]](**scale)
    written = plain.write(*parts, Prior(prior["mean"], prior["sigma"], prior["weights"]))
    for name in header["layers"].keys() - {node.name for node in written}:
        raise ValueError(f"nothing reads {name}")
    steps = InputSteps(**extra.pop("preparation", {}))
    standardize = Scaler(scaler["shift"], scaler["scale"]) if scaler else None
    return plain.with_inputs(written, steps, standardize)
