"""Watches PyTorch's operators during a forward pass on real rows.

Each block of memory has a shadow that says where each of its cells came from. A view of the memory
is the same view of the shadow, so reshapes, slices and edits through them need no rule.
"""

import dataclasses
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from vaeber.data import Array
from vaeber.importers.pytorch.rules import Rules
from vaeber.importers.pytorch.sheet import Cells, Sheet, UnsupportedError

_ROWS = 2**20  # a shadow's cell is column * _ROWS + row + 1, or 0 for a constant
# These only move cells, so they are run on the shadows too. Other arguments must be constants.
_MOVES = {"clone", "copy", "to_copy", "cat", "stack", "repeat", "flip", "roll", "where", "index"}
_MOVES |= {"index_select", "index_put", "gather", "masked_fill", "constant_pad_nd", "im2col"}
_MOVES |= {"pixel_shuffle", "pixel_unshuffle", "channel_shuffle", "tril", "triu", "fill", "zero"}
_MOVES |= {f"{kind}_pad{n}d" for kind in ("reflection", "replication") for n in (1, 2)}
_MOVES |= {f"upsample_nearest{kind}{n}d" for kind in ("", "_exact") for n in (1, 2)}
_MOVED = ("self", "tensors", "src", "other", "values", "value")
_NOISES = ("randn", "randn_like", "normal")


class Trace:
    """In a `training` pass, which is run only to see z drawn, dropout is turned off."""

    def __init__(self, module: Any, n: int, training: bool) -> None:
        self.torch, self.training, self.sheet = sys.modules["torch"], training, Sheet(n)
        self.rules = Rules(self.sheet, self.cells, self.numbers)
        self.parameters = dict[int, frozenset[str]]()
        for name, tensor in module.named_parameters():
            self.parameters[_memory(tensor)] = self.parameters_of(tensor) | {name}
        self.shadows, self.alive = dict[int, Any](), list[Any]()  # so that no address is used twice
        self.failed_call = ""

    def run(self, forward: Callable[..., Any], inputs: Mapping[str, Any]) -> Any:
        """The inputs are named for the sources that they are."""

        def intercept(_: Any, call: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return self._record(call, args, kwargs or {})

        for source, tensor in inputs.items():
            self._note(tensor, self.sheet.source(source, tensor.shape))
        base = sys.modules["torch.utils._python_dispatch"].TorchDispatchMode
        members = {"__torch_dispatch__": intercept, "_should_skip_dynamo": lambda: False}
        with type("Recorder", (base,), members)():
            return forward(*inputs.values())

    def parameters_of(self, *tensors: Any) -> frozenset[str]:
        """The names of the parameters that these tensors were computed from."""
        return frozenset().union(*(self.parameters.get(_memory(each), ()) for each in tensors))

    def is_traced(self, value: Any) -> bool:
        known = isinstance(value, self.torch.Tensor) and _memory(value) in self.shadows
        return known and bool(self._shadow(value).any())

    def cells(self, value: Any) -> Cells:
        if not self.is_traced(value):
            return self.sheet.constant(self.numbers(value))
        columns, rows = map(np.array, np.divmod(self._shadow(value).numpy(), _ROWS))
        if not columns.all():
            columns[columns == 0] = self.sheet.constant(as_array(value)[columns == 0]).columns
        return Cells(columns, np.asarray(rows - 1))

    def numbers(self, value: Any, constant: bool = True) -> Array:
        if constant and self.is_traced(value):
            raise UnsupportedError("with a computed value in place of a constant")
        return as_array(value)

    def _shadow(self, tensor: Any) -> Any:
        if (key := _memory(tensor)) not in self.shadows:
            size = tensor.untyped_storage().nbytes() // tensor.element_size()
            self.shadows[key] = self.torch.zeros(size, dtype=self.torch.int64, device="cpu")
            self.alive.append(tensor.untyped_storage())
        return self.shadows[key].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def _note(self, tensor: Any, cells: Cells | None) -> None:
        if cells is not None:
            packed = (cells.columns * _ROWS + cells.rows + 1).reshape(tensor.shape)
            self._shadow(tensor).numpy()[...] = packed
        elif _memory(tensor) in self.shadows:
            self._shadow(tensor).zero_()

    def _record(self, call: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        torch, schema = self.torch, call._schema
        name = schema.name.partition("::")[2].strip("_").removeprefix("native_")
        if kwargs.get("dtype") in (torch.float16, torch.bfloat16):
            kwargs = kwargs | {"dtype": torch.float32}
        named = {each.name: each.default_value for each in schema.arguments}
        named |= dict(zip(named, args, strict=False)) | kwargs
        inputs = self._tensors([args, kwargs])
        if name.startswith("new_") or name.endswith("_like"):  # these read only a shape and a type
            inputs = []
        used = self.parameters_of(*inputs)
        weights = [each for each in inputs if not self.is_traced(each)]
        layers = sorted(self.parameters_of(*weights))
        label = f"{name} ({layers[0].rpartition('.')[0] or layers[0]})" if layers else name
        if named.get("training") and named.get("running_mean") is not None:
            raise ValueError(f"{label} uses its batch's statistics, so rows have no score alone")
        if name == "bernoulli" and self.training and schema.is_mutable and not inputs[1:]:
            return args[0].fill_(named["p"])  # dropout divides its mask by that
        if schema.is_mutable and inputs and "self" in named:
            named["self"] = before = inputs[0].clone()
            self._note(before, self.cells(inputs[0]) if self.is_traced(inputs[0]) else None)
        traced = [each for each in self._tensors(named) if inputs and self.is_traced(each)]
        self.failed_call = label
        result = call(*args, **kwargs)
        self.failed_call, self.sheet.label = "", label
        outputs = [output for output in self._tensors(result) if output.numel()]
        if not schema.is_mutable and {*map(_memory, outputs)} <= {*map(_memory, inputs)}:
            return result
        first = None
        is_random = torch.Tag.nondeterministic_seeded in call.tags
        try:
            if name in _NOISES:
                traced = [named[key] for key in ("mean", "std") if self.is_traced(named.get(key))]
            if traced or is_random:
                first = self._computed(name, call, named, traced, outputs[0])
        except UnsupportedError as error:
            reason = "dropout that stays on in eval mode" if name == "bernoulli" else label
            first = self._refused(traced, outputs[0], [f"{reason} {error}".strip()])
        for index, output in enumerate(outputs):
            self.alive.append(output.untyped_storage())
            self.parameters[_memory(output)] = self.parameters_of(output) | used
            other = index and first is not None
            self._note(output, self._refused(traced, output, [label]) if other else first)
        return result

    def _computed(self, name: str, call: Any, named: Any, traced: Any, output: Any) -> Cells | None:
        others = self._tensors([value for key, value in named.items() if key not in _MOVED])
        steered = any(map(self.is_traced, others)) or named.get("accumulate")
        source = named.get("src", named.get("self"))
        narrows = (
            name in ("to_copy", "copy") and source.is_floating_point() > output.is_floating_point()
        )
        if name in _MOVES and not steered and not narrows:
            return self._moved(call, named)
        if not self.rules.knows(name):
            raise UnsupportedError("by computed places" * (name in _MOVES))
        if any(
            value.refused
            for each in traced
            for value in self.sheet.owners(self.cells(each).columns)
        ):
            return self._refused(traced, output, [], name in _NOISES)
        try:
            with np.errstate(all="ignore"):
                cells = self.rules.apply(name, call, named, output)
            return cells.moved(lambda part: part.reshape(output.shape))
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            raise UnsupportedError(f"with these arguments ({error})") from error

    def _moved(self, call: Any, named: dict[str, Any]) -> Cells | None:
        def shadow(value: Any) -> Any:
            if isinstance(value, (list, tuple)):
                return list(map(shadow, value))
            is_tensor = isinstance(value, self.torch.Tensor)
            return self._shadow(value).to(value.device, self.torch.float64) if is_tensor else 0

        arguments = named | {key: shadow(named[key]) for key in _MOVED if key in named}
        arguments |= {"dtype": self.torch.float64} if "dtype" in named else {}
        first = [arguments.pop(a.name) for a in call._schema.arguments if not a.kwarg_only]
        columns, rows = np.divmod(as_array(call(*first, **arguments)).astype(np.int64), _ROWS)
        return Cells(columns, rows - 1)

    def _refused(
        self, inputs: list[Any], output: Any, calls: list[str], drawn: bool = False
    ) -> Cells:
        """Whatever has met noise counts as z, so that the decoder's calls get named too."""
        operands = [np.unique(self.cells(each).columns) for each in inputs]
        drawn |= any(v.op == "noise" for columns in operands for v in self.sheet.owners(columns))
        value = self.sheet.add("refused", 1, operands, calls=calls, source="z" * drawn)
        return Cells(np.full(output.shape, value.first), np.full(output.shape, -1))

    def _tensors(self, value: Any) -> list[Any]:
        return [leaf for leaf in leaves(value) if isinstance(leaf, self.torch.Tensor)]


def _memory(tensor: Any) -> int:
    return int(tensor.untyped_storage().data_ptr())


def as_array(value: Any) -> Array:
    """A float64 copy of a tensor or a number."""
    return np.array(
        value.detach().cpu().double().numpy() if hasattr(value, "cpu") else value, float
    )


def leaves(value: Any) -> Iterator[Any]:
    """Whatever is not a container among nested tuples, lists, mappings and dataclasses."""
    if isinstance(value, Mapping):
        value = list(value.values())
    elif dataclasses.is_dataclass(value):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    if isinstance(value, (list, tuple)):
        for item in value:
            yield from leaves(item)
    else:
        yield value
