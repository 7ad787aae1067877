"""The model file: safetensors, with a versioned JSON description and a checksum as metadata."""

import hashlib
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from vaeber.data import Array, checks
from vaeber.data.files import PathLike, atomic_path
from vaeber.data.schema import Schema
from vaeber.model import version1
from vaeber.model.graph import Graph, frozen_nodes
from vaeber.model.ops import Node
from vaeber.model.quantiles import Quantiles

VERSION = 2
_KEY = "vaeber"
_EXTRA, _HELD_OUT = "extra.", "held_out."
_ZIP = b"PK\x03\x04"
_PICKLES = tuple(bytes([0x80, protocol]) for protocol in range(2, 6))

Model = TypeVar("Model", bound=Graph)


def write(path: PathLike, model: Graph, extra_tensors: Any = None, extra: Any = None) -> None:
    """Replaces the file whole or not at all. The extras, two mappings, make it a checkpoint."""
    from safetensors.numpy import save

    described, tensors = contents(model)
    tensors |= {_EXTRA + name: array for name, array in (extra_tensors or {}).items()}
    tensors = {name: np.asarray(array, order="C") for name, array in tensors.items()}
    # Through JSON, so that the checksum is of what `read` will see.
    header = json.loads(json.dumps(described | {"extra": extra or {}}))
    header["sha256"] = digest(header, tensors)
    with atomic_path(path) as temporary:
        temporary.write_bytes(save(tensors, {_KEY: json.dumps(header)}))


def read(path: PathLike, kind: type[Model]) -> tuple[Model, dict[str, Array], dict[str, Any]]:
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
                return _model(kind, header, {name: file.get_tensor(name) for name in names})
    except KeyError as error:
        problem = f"is damaged: it lacks {error}"
    except (SafetensorError, ValueError, TypeError, AttributeError, RecursionError) as error:
        problem = f"is damaged, or not a vaeber model: {error}"
    raise ValueError(f"{path} {problem}")


def contents(model: Graph) -> tuple[dict[str, Any], dict[str, Array]]:
    """The description and the tensors that define a model. JSON has infinity only as text."""
    if model.calls:
        raise ValueError(
            "a model from VAE.from_functions cannot be saved, nor run in a job over files: its "
            "networks are your functions. Save their weights with their own library"
        )
    nodes, tensors = [], dict[str, Array]()
    for name, op, inputs, attributes, own in model.nodes:
        written = {k: v if math.isfinite(v) else str(v) for k, v in attributes.items()}
        nodes.append({"name": name, "op": op, "inputs": inputs, "attributes": written})
        tensors |= {f"{name}.{key}": array for key, array in own.items()}
    if model.weight_logvar is not None:
        tensors["weight_logvar"] = model.weight_logvar
    described = {"version": VERSION, "graph": nodes, "feature_names": model.feature_names}
    names = {"covariate_names": model.covariate_names} if model.covariate_names else {}
    if model.held_out:
        tensors |= {_HELD_OUT + key: array for key, array in model.held_out._asdict().items()}
    return described | names | ({"schema": model.schema.plain()} if model.schema else {}), tensors


def digest(description: Mapping[str, Any], tensors: Mapping[str, Array]) -> str:
    """The one hash of models, for files, checkpoints and jobs."""
    names = sorted(tensors)
    layout = [[name, tensors[name].dtype.name, tensors[name].shape] for name in names]
    running = hashlib.sha256(json.dumps([description, layout], sort_keys=True).encode())
    for name in names:
        running.update(np.ravel(tensors[name]).astype(tensors[name].dtype.newbyteorder("<")).data)
    return running.hexdigest()


def _model(
    kind: type[Model], header: dict[str, Any], tensors: dict[str, Array]
) -> tuple[Model, dict[str, Array], dict[str, Any]]:
    """Another program's file can carry a valid checksum, so nothing in it may go unread."""
    if header.pop("sha256") != digest(header, tensors):
        raise ValueError("its checksum does not match its contents")
    extra_names = [name for name in tensors if name.startswith(_EXTRA)]
    extras = {name.removeprefix(_EXTRA): tensors.pop(name) for name in extra_names}
    for name in (name for name, array in tensors.items() if array.dtype.char not in "fd"):
        raise ValueError(f"{name} is neither float32 nor float64")
    weight_logvar = tensors.pop("weight_logvar", None)
    own = [tensors.pop(_HELD_OUT + key) for key in Quantiles._fields if _HELD_OUT + key in tensors]
    held_out = Quantiles(*own).checked() if own else None
    schema = Schema.read(header["schema"]) if "schema" in header else None
    nodes = {1: version1.migrate, 2: _nodes}[header["version"]](header, tensors)
    for name in tensors:
        raise ValueError(f"no node has the tensor {name!r:.60}")
    model = kind.of(
        nodes,
        header["feature_names"],
        weight_logvar,
        header.get("covariate_names"),
        schema,
        held_out,
    )
    return model, extras, {**header["extra"]}


def _nodes(header: dict[str, Any], tensors: dict[str, Array]) -> list[Node]:
    """Takes the nodes' tensors out of `tensors`."""
    keys: dict[str, list[str]] = {}
    for owner, _, key in (name.rpartition(".") for name in tensors):
        keys.setdefault(owner, []).append(key)

    def node(name: str, op: str, inputs: list[str], attributes: dict[str, Any]) -> Node:
        if not isinstance(inputs, list) or not all(isinstance(s, str) for s in (name, op, *inputs)):
            raise ValueError("a node's name, op and inputs must be text")
        numbers = {key: _number(value, f"{name} {key}") for key, value in attributes.items()}
        own = {key: tensors.pop(f"{name}.{key}") for key in keys.pop(name, ())}
        return Node(name, op, tuple(inputs), numbers, own)

    return list(frozen_nodes(node(**fields) for fields in header["graph"]))


def _number(value: Any, name: str) -> float:
    number = float(value) if value in ("inf", "-inf") else checks.real(value, name)
    if math.isnan(number):
        raise ValueError(f"{name} is NaN")
    return value if type(value) is int and abs(value) < 2**31 else number
