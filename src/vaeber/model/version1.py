"""Turns the description and tensors of format version 1 into those of a graph."""

from typing import Any

from vaeber.data import Array
from vaeber.data.input_steps import InputSteps
from vaeber.model import plain
from vaeber.model.layers import NO_CLIP, Scaler
from vaeber.model.ops import Node
from vaeber.model.prior import Prior


def migrate(header: dict[str, Any], tensors: dict[str, Array]) -> list[Node]:
    """Takes what it reads out of `tensors`, and brings the header's extras up to date."""

    def take(name: str) -> dict[str, Array]:
        keys = [key for key in tensors if key.rpartition(".")[0] == name]
        return {key.rpartition(".")[2]: tensors.pop(key) for key in keys}

    nodes = [Node("likelihood", header["likelihood"], tensors=take("likelihood"))]
    for name, layer in header["layers"].items():
        nodes.append(Node(name, "dense", tensors=take(name)))
        nodes.append(Node(f"{name}.activation", layer["activation"], (), {"alpha": layer["alpha"]}))
        if name.endswith("scale"):
            ends = zip(("low", "high"), layer["clip"], NO_CLIP, strict=True)
            clip = {key: open_end if end is None else end for key, end, open_end in ends}
            nodes += [Node(f"{name}.clip", "clip", (), clip), Node(f"{name}.logvar", layer["kind"])]
    extra, prior, scaler = header["extra"], take("prior"), take("scaler")
    if "model" in extra.get("inputs", ()):
        extra["inputs"]["model"] = None  # version 1 hashed `model=` otherwise, so skip that check
    layers = plain.layers_by_name({node.name: node for node in nodes})
    written = plain.write(*layers, Prior(prior["mean"], prior["sigma"], prior["weights"]))
    for name in header["layers"].keys() - {node.name for node in written}:
        raise ValueError(f"nothing reads {name}")
    steps = InputSteps(**extra.pop("preparation", {}))
    standardize = Scaler(scaler["shift"], scaler["scale"]) if scaler else None
    return plain.with_inputs(written, steps, standardize)
