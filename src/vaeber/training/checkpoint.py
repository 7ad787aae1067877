"""The state of a run in one atomic file, which is also a model file of the run's model so far."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from vaeber.data import Array, checks
from vaeber.data.files import PathLike, in_folder
from vaeber.model import storage
from vaeber.training.method import Method
from vaeber.training.rows import Rows
from vaeber.training.run import Record
from vaeber.vae import VAE

_MOST_UNSAVED_SECONDS = 30
_MAY_CHANGE = ("epochs", "patience", "feature_names")  # no step depends on them
_UNRECORDED = (*_MAY_CHANGE, "scaler", "prior", "scale")  # the checkpoint's model holds these


@dataclass
class Position:
    """How far the loop has come."""

    model: VAE
    """The best model so far under early stopping, and else that of the last record."""
    epoch: int = 0
    best: float = -math.inf
    step: int = 0
    total: float = 0.0
    """The method's sum since the last record."""
    seconds: float = 0.0
    history: list[Record] = field(default_factory=list)


class Checkpoint:
    def __init__(self, path: PathLike, resume: bool, inputs: Mapping[str, Any]) -> None:
        self.path, self.saved_seconds = Path(path), 0.0
        in_folder(path)
        if self.path.exists() and not resume:
            raise FileExistsError(
                f"checkpoint {path} exists: pass `resume=True` to go on from it, or delete it"
            )
        self.inputs = {key: _describe(inputs[key]) for key in inputs if key not in _UNRECORDED}

    def is_due(self, at: Position) -> bool:
        """Whether a kill would now lose half of the work, or more than half a minute of it."""
        return at.seconds - self.saved_seconds >= min(self.saved_seconds, _MOST_UNSAVED_SECONDS)

    def save(self, method: Method, at: Position) -> None:
        tensors = method.state() | {
            "history": np.array(at.history, np.float64).reshape(-1, len(Record._fields)),
            "sums": np.array([at.best, at.total, at.seconds]),
        }
        metadata = {"inputs": self.inputs, "epoch": at.epoch, "step": at.step}
        storage.write(self.path, at.model, tensors, metadata)
        self.saved_seconds = at.seconds

    def load(self, method: Method) -> Position:
        """Puts the method back in its saved state, if data and options are the same."""
        model, tensors, metadata = storage.read(self.path, VAE)
        if "inputs" not in metadata:
            raise ValueError(f"{self.path} is a model, not a checkpoint; pass it as model=")
        saved = metadata["inputs"] | _untrained(model)
        for name, now in (self.inputs | _untrained(method.start)).items():
            if (then := saved.get(name, "None")) not in (now, None):
                raise ValueError(
                    f"cannot resume from {self.path}: {name} has changed from {then:.80} to "
                    f"{now:.80}; restore it, or use another checkpoint"
                )
        try:
            method.restore(tensors)
            best, total, self.saved_seconds = tensors["sums"].tolist()
            history = [Record(int(e), int(n), *rest) for e, n, *rest in tensors["history"].tolist()]
            epoch, step = (checks.count(metadata[key], key, 0) for key in ("epoch", "step"))
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{self.path} is a damaged checkpoint: {error!r}") from None
        model = method.start.holding(model.parameters).changed(weight_logvar=model.weight_logvar)
        return Position(model, epoch, best, step, total, self.saved_seconds, history)


def earlier_inputs(path: PathLike) -> Mapping[str, str]:
    """The descriptions of the data and options of the run in a checkpoint; none without one."""
    return dict(storage.read(path, VAE)[2].get("inputs", {})) if Path(path).exists() else {}


def _describe(value: Any) -> str:
    """Text that differs whenever the value does."""
    if isinstance(value, Rows):
        digest = hashlib.sha256()
        for _, block in value.blocks():
            digest.update(block.astype("<f8", copy=False).data)
        return f"{value.n:,} x {value.d:,} values with digest {digest.hexdigest()[:16]}"
    if isinstance(value, VAE):
        return _by_digest(*storage.contents(value))
    return f"({', '.join(map(str, value))})" if isinstance(value, tuple) else str(value)


def _untrained(model: VAE) -> dict[str, str]:
    """Descriptions of all that training leaves as it is, but the input steps: x has had those."""
    described, tensors = storage.contents(model.with_input_steps(None))
    tensors.pop("x.shape", None)  # the same rows may come flat
    found, shape = {}, {"graph": described["graph"], "size": model.n_parameters}
    for option, node in ("scaler", "x."), ("prior", "z."), ("scale", "likelihood"):
        found[option] = _by_digest({}, {k: a for k, a in tensors.items() if k.startswith(node)})
    return found | {"the model's shape": _by_digest(shape, {})}


def _by_digest(description: Mapping[str, Any], tensors: Mapping[str, Array]) -> str:
    return f"one with digest {storage.digest(description, tensors)[:16]}"
