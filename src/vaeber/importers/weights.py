"""Finds each layer's tensors in a state dict, and remembers which were never asked for."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from vaeber.data import Array, checks
from vaeber.importers.paths import batch_norm, dense, weight_array
from vaeber.model.ops import Node

# DataParallel, torch.compile and Flax's collections put these in every key.
_WRAPPERS = frozenset({"module", "_orig_mod", "params", "batch_stats"})
_LISTED = 8


def listing(names: Iterable[str]) -> str:
    """Names for an error message."""
    quoted = [repr(name) for name in names]
    more = f" and {len(quoted) - _LISTED} more" if len(quoted) > _LISTED else ""
    return ", ".join(quoted[:_LISTED]) + more


def refuse_unused(keys: Iterable[str], ignore: Sequence[str]) -> None:
    """Raises for the keys under no prefix in `ignore`: without them the model is another one."""
    names = [ignore] if isinstance(ignore, str) else ignore
    prefixes = tuple(f"{_plain(name)}." for name in names)
    unused = [key for key in keys if not f"{_plain(key)}.".startswith(prefixes)]
    if unused:
        raise ValueError(
            f"the model would not use {listing(unused)}; "
            "if they are no part of it, list them or their prefixes in `ignore`"
        )


class Weights:
    """A flat or nested mapping of tensors, under PyTorch's, Keras's, Flax's or Haiku's names."""

    def __init__(self, weights: Mapping[Any, Any], layout: str | None) -> None:
        if not isinstance(weights, Mapping):
            raise TypeError(f"weights must map names to arrays, got {type(weights).__name__}")
        if layout is not None:
            checks.choice(layout, "layout", ("out_in", "in_out"))
        self.layout, self.values, self.used = layout, dict[str, Any](), dict[str, Array]()
        for key, value in _leaves(weights, ""):
            if _plain(key) in self.values:
                raise ValueError(f"weights hold {_plain(key)!r} twice, once as {key!r}")
            self.values[_plain(key)] = value

    @property
    def dtype(self) -> np.dtype[Any]:
        """float64 if any tensor used so far is."""
        return np.result_type(np.float32, *(array.dtype for array in self.used.values()))

    @property
    def unused(self) -> list[str]:
        keys = self.values.keys() - self.used.keys()
        return sorted(key for key in keys if not key.endswith(".num_batches_tracked"))

    def tensor(self, name: str) -> Array | None:
        """The tensor with exactly this name, if there is one."""
        key = _plain(name)
        if key in self.values and key not in self.used:
            self.used[key] = weight_array(self.values[key], repr(key))
        return self.used.get(key)

    def linear(self, name: str) -> Node:
        weight = self._part(name, "weight", "kernel", "w", "W")
        if weight is None:
            raise ValueError(
                f"{name!r} is neither an activation nor a layer in the weights, "
                f"which hold {listing(self.values)}"
            )
        if weight.ndim != 2 or not weight.size:
            raise ValueError(
                f"{name!r} is no dense layer: its weight has shape {weight.shape}. "
                f"A batch-norm is written ('batch_norm', {name!r}, epsilon)"
            )
        if self.layout is None and _plain(f"{name}.weight") not in self.values:
            raise ValueError(
                f"{name!r} does not have PyTorch's keys, so state the layout: "
                "'in_out' for Keras, Flax and Haiku, or 'out_in'"
            )
        weight = weight if self.layout == "in_out" else weight.T
        bias = self._part(name, "bias", "b")
        if bias is not None and bias.shape != weight.shape[1:]:
            raise ValueError(
                f"{name!r} has {weight.shape[1]} outputs under layout {self.layout or 'out_in'!r}, "
                f"but its bias has shape {bias.shape}"
            )
        return dense(repr(name), weight, bias)

    def batch_norm(self, name: str, epsilon: Any) -> Node:
        mean = self._part(name, "running_mean", "moving_mean", "mean")
        variance = self._part(name, "running_var", "moving_variance", "var")
        if mean is None or variance is None:
            raise ValueError(f"the weights hold no running mean and variance under {name!r}")
        gain, shift = self._part(name, "weight", "gamma", "scale"), self._part(name, "bias", "beta")
        epsilon = checks.non_negative(epsilon, f"the epsilon of {name!r}")
        return batch_norm(repr(name), mean, variance, gain, shift, epsilon)

    def _part(self, layer: str, *spellings: str) -> Array | None:
        found = (self.tensor(f"{layer}.{spelling}") for spelling in spellings)
        return next((array for array in found if array is not None), None)


def _leaves(tree: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _plain(key: str) -> str:
    parts = re.split(r"[./]", key.removesuffix(":0"))
    return ".".join(part for part in parts if part and part not in _WRAPPERS)
