"""The model file: safetensors, with a versioned JSON description and a checksum as metadata."""

import hashlib
import json
import math
from collections.abc import Mapping
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import numpy as np

from vaeber.data.files import PathLike, atomic_path
from vaeber.data.types import Array
from vaeber.model import Bernoulli, Dense, Encoder, Gaussian, Network, Prior, ScaleHead, Scaler

VERSION = 1
_KEY = "vaeber"
_EXTRA = "extra."
_ZIP = b"PK\x03\x04"
_PICKLES = tuple(bytes([0x80, protocol]) for protocol in range(2, 6))


def write(
    path: PathLike,
    network: Network,
    extra_tensors: Mapping[str, Array] | None = None,
    extra_metadata: Mapping[str, Any] | None = None,
) -> None:
    """Replaces the file whole or not at all. The extras make it a checkpoint."""
    from safetensors.numpy import save

    extras = {_EXTRA + name: array for name, array in (extra_tensors or {}).items()}
    tensors = {name: np.asarray(a, order="C") for name, a in (_tensors(network) | extras).items()}
    described = {"version": VERSION, **_describe(network), "extra": dict(extra_metadata or {})}
    header = json.loads(json.dumps(described))  # as `read` will see it
    header["sha256"] = _checksum(header, tensors)
    with atomic_path(path) as temporary:
        temporary.write_bytes(save(tensors, {_KEY: json.dumps(header)}))


def read(path: PathLike) -> tuple[Network, dict[str, Array], dict[str, Any]]:
    """What `write` was given. Any other file raises a ValueError that names it."""
    from safetensors import SafetensorError, safe_open

    with Path(path).open("rb") as file:
        start = file.read(9)
    if start.startswith((_ZIP, *_PICKLES)) and not start.endswith(b"{"):
        raise ValueError(
            f"{path} is a pickle or a zip archive, not a vaeber model, and vaeber never unpickles; "
            "load its weights yourself and pass them to VAE.from_state_dict"
        )
    try:
        with safe_open(path, framework="numpy") as file:
            text = (file.metadata() or {}).get(_KEY)
            if text is None:
                problem = "is not a vaeber model; import bare weights with VAE.from_state_dict"
            elif (header := json.loads(text))["version"] > VERSION:
                problem = (
                    f"has format version {header['version']}, but this vaeber reads up to "
                    f"{VERSION}; upgrade vaeber"
                )
            else:
                names = file.keys()
                return _contents(header, {name: file.get_tensor(name) for name in names})
    except KeyError as error:
        problem = f"is damaged: it lacks {error}"
    except (SafetensorError, ValueError, TypeError, AttributeError, RecursionError) as error:
        problem = f"is damaged, or not a vaeber model: {error}"
    raise ValueError(f"{path} {problem}")


def _checksum(header: Mapping[str, Any], tensors: Mapping[str, Array]) -> str:
    names = sorted(tensors)
    layout = [[name, tensors[name].dtype.name, tensors[name].shape] for name in names]
    digest = hashlib.sha256(json.dumps([header, layout], sort_keys=True).encode())
    for name in names:
        digest.update(np.ravel(tensors[name]).astype(tensors[name].dtype.newbyteorder("<")).data)
    return digest.hexdigest()


def _tensors(network: Network) -> dict[str, Array]:
    candidates = {
        "likelihood.scale": getattr(network.likelihood, "scale", None),
        "prior.mean": network.prior.mean,
        "prior.sigma": network.prior.sigma,
        "prior.weights": network.prior.weights,
        "scaler.shift": network.scaler and network.scaler.shift,
        "scaler.scale": network.scaler and network.scaler.scale,
        "weight_logvar": network.weight_logvar,
    }
    return network.parameters | {k: v for k, v in candidates.items() if isinstance(v, np.ndarray)}


def _describe(network: Network) -> dict[str, Any]:
    layers: dict[str, dict[str, Any]] = {
        name: {"activation": layer.activation, "alpha": layer.alpha}
        for name, layer in network.layers.items()
    }
    encoder_head = network.encoder.scale if network.encoder else None
    for name, head in (
        ("encoder.scale", encoder_head),
        ("decoder.scale", network.decoder_scale_head),
    ):
        if head is not None:
            clip = [end if math.isfinite(end) else None for end in head.clip]  # JSON has no inf
            layers[name] |= {"kind": head.kind, "clip": clip}
    likelihood = "bernoulli" if network.is_bernoulli else "gaussian"
    return {"layers": layers, "likelihood": likelihood, "feature_names": network.feature_names}


def _contents(
    header: dict[str, Any], tensors: dict[str, Array]
) -> tuple[Network, dict[str, Array], dict[str, Any]]:
    if header.pop("sha256") != _checksum(header, tensors):
        raise ValueError("its checksum does not match its contents")
    extra_names = [name for name in tensors if name.startswith(_EXTRA)]
    extras = {name.removeprefix(_EXTRA): tensors.pop(name) for name in extra_names}
    network = _network(header, tensors)
    # Another program's file can carry a valid checksum: nothing in it may go unread.
    rebuilt = {"version": VERSION, **_describe(network), "extra": dict(header["extra"])}
    if _checksum(rebuilt, _tensors(network)) != _checksum(header, tensors):
        raise ValueError("its description and its tensors do not make one model")
    return network, extras, header["extra"]


def _network(header: Mapping[str, Any], tensors: Mapping[str, Array]) -> Network:
    layers = header["layers"]

    def dense(name: str) -> Dense:
        weight, bias = tensors[f"{name}.weight"], tensors[f"{name}.bias"]
        if bias.shape != weight.shape[1:]:
            raise ValueError(f"{name} has a weight of {weight.shape} and a bias of {bias.shape}")
        return Dense(weight, bias, layers[name]["activation"], layers[name]["alpha"])

    def stack(part: str) -> list[Dense]:
        return [dense(name) for name in takewhile(layers.get, (f"{part}.{i}" for i in count()))]

    def head(name: str) -> ScaleHead:
        low, high = layers[name]["clip"]
        clip = (-math.inf if low is None else low, math.inf if high is None else high)
        return ScaleHead(dense(name), layers[name]["kind"], clip)

    encoder, scaler = None, None
    likelihood: Bernoulli | Gaussian = Bernoulli()
    if "encoder.mean" in layers:
        encoder = Encoder(stack("encoder"), dense("encoder.mean"), head("encoder.scale"))
    if header["likelihood"] == "gaussian":
        has_head = "decoder.scale" in layers
        likelihood = Gaussian(head("decoder.scale") if has_head else tensors["likelihood.scale"])
    if "scaler.shift" in tensors:
        scaler = Scaler(tensors["scaler.shift"], tensors["scaler.scale"])
    prior = Prior(tensors["prior.mean"], tensors["prior.sigma"], tensors["prior.weights"])
    names, weight_logvar = header["feature_names"], tensors.get("weight_logvar")
    return Network(encoder, stack("decoder"), likelihood, prior, scaler, names, weight_logvar)
