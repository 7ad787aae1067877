"""Watches PyTorch's operators during a forward pass on real rows.

Each block of memory has a shadow that says where each of its cells came from. A view of the memory
is the same view of the shadow, so reshapes, slices and edits through them need no rule.
"""

import dataclasses
import sys
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np

from vaeber.data import Array
from vaeber.importers.pytorch.rules import Rules
from vaeber.importers.pytorch.sheet import Cells, Sheet, UnsupportedError, Value

_ROWS = 2**20  # a shadow's cell is column * _ROWS + row + 1, or 0 for a constant
# These only move cells, so they are run on the shadows too. Other arguments must be constants.
_MOVES = {"clone", "copy", "to_copy", "cat", "stack", "repeat", "flip", "roll", "where", "index"}
_MOVES |= {
    "unsafe_index",
    "index_select",
    "index_put",
    "gather",
    "masked_fill",
    "constant_pad_nd",
    "im2col",
}
_MOVES |= {"pixel_shuffle", "pixel_unshuffle", "channel_shuffle", "tril", "triu", "fill", "zero"}
_MOVES |= {f"{kind}_pad{n}d" for kind in ("reflection", "replication") for n in (1, 2)}
_MOVES |= {f"upsample_nearest{kind}{n}d" for kind in ("", "_exact") for n in (1, 2)}
_MOVED = ("self", "tensors", "src", "other", "values", "value")
_BERNOULLI = "bernoulli (dropout that stays on in eval mode, or a random binarisation)"
_NOISES = ("randn", "randn_like", "normal")


class Trace:
    def __init__(self, module: Any, n: int, training: bool) -> None:
        self.torch, self.training, self.sheet = sys.modules["torch"], training, Sheet(n)
        self.rules = Rules(self.sheet, self.cells, self.numbers)
        self.parameters = dict[Any, frozenset[str]]()
        for name, tensor in module.named_parameters():
            self.parameters[_memory(tensor)] = self.parameters_of(tensor) | {name}
        self.shadows, self.alive = dict[Any, Array](), list[Any]()  # so that no address is reused
        self.failed_call = ""

    def run(self, forward: Callable[..., Any], inputs: Mapping[str, Any]) -> Any:
        """The inputs are named for the sources that they are."""

        def intercept(mode: Any, call: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            composite = self.torch.DispatchKey.CompositeImplicitAutograd
            if self.torch.is_inference_mode_enabled() and call.has_kernel_for_dispatch_key(
                composite
            ):
                with mode:  # elsewhere torch has already split such an operator
                    return call.decompose(*args, **kwargs or {})
            return self._record(call, args, kwargs or {})

        for source, tensor in inputs.items():
            self._note(tensor, self.sheet.source(source, tensor.shape))
        base = sys.modules["torch.utils._python_dispatch"].TorchDispatchMode
        compiles = "torch._dynamo" in sys.modules  # else keeping it out would import it, for 1 s
        members = {"__torch_dispatch__": intercept, "_should_skip_dynamo": lambda: compiles}
        with type("Recorder", (base,), members)():
            return forward(*inputs.values())

    def parameters_of(self, *tensors: Any) -> frozenset[str]:
        """The names of the parameters that these tensors were computed from."""
        return frozenset().union(*(self.parameters.get(_memory(each), ()) for each in tensors))

    def is_traced(self, value: Any) -> bool:
        known = isinstance(value, self.torch.Tensor) and _memory(value) in self.shadows
        return known and bool(self._shadow(value).any())

    def owners(self, tensor: Any) -> list[Value]:
        return self.sheet.owners(self.cells(tensor).columns)

    def reads(self, *values: Any) -> set[str]:
        traced = filter(self.is_traced, values)
        return {read for tensor in traced for owner in self.owners(tensor) for read in owner.reads}

    def is_decoded(self, *values: Any) -> bool:
        return {"z", "layer"} <= self.reads(*values)

    def cells(self, value: Any) -> Cells:
        if not self.is_traced(value):
            return self.sheet.constant(self.numbers(value))
        columns, rows = map(np.array, np.divmod(self._shadow(value), _ROWS))
        if not columns.all():
            columns[columns == 0] = self.sheet.constant(as_array(value)[columns == 0]).columns
        return Cells(columns, np.asarray(rows - 1))

    def numbers(self, value: Any, constant: bool = True) -> Array:
        if constant and self.is_traced(value):
            raise UnsupportedError("with a computed value in place of a constant")
        return as_array(value)

    def _shadow(self, tensor: Any) -> Array:
        if (key := _memory(tensor)) not in self.shadows:
            size = tensor.untyped_storage().nbytes() // tensor.element_size()
            self.shadows[key] = np.zeros(size, np.int64)
            self.alive.append(tensor.untyped_storage())
        first, strides = self.shadows[key][tensor.storage_offset() :], tensor.stride()
        return np.lib.stride_tricks.as_strided(first, tensor.shape, [8 * step for step in strides])

    def _note(self, tensor: Any, cells: Cells | None) -> None:
        if cells is not None:
            packed = (cells.columns * _ROWS + cells.rows + 1).reshape(tensor.shape)
            self._shadow(tensor)[...] = packed
        elif _memory(tensor) in self.shadows:
            self._shadow(tensor)[...] = 0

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
        if schema.is_mutable and inputs and named.get("self") is inputs[0]:
            named["self"] = before = args[0].clone()
            self._note(before, self.cells(inputs[0]) if self.is_traced(inputs[0]) else None)
        traced = [each for each in self._tensors(named) if inputs and self.is_traced(each)]
        self.failed_call = label
        result = call(*args, **kwargs)
        self.failed_call, self.sheet.label = "", label
        outputs = [output for output in self._tensors(result) if output.numel()]
        if name == "local_scalar_dense" and any(
            value.op == "covariates" for each in traced for value in self.owners(each)
        ):
            raise ValueError("it reads a covariate as a Python number: use one_hot or the like")
        is_view = not schema.is_mutable and {*map(_memory, outputs)} <= {*map(_memory, inputs)}
        if is_view or not outputs:
            return result
        first = None
        is_random = torch.Tag.nondeterministic_seeded in call.tags
        try:
            if name in _NOISES:
                traced = [named[key] for key in ("mean", "std") if self.is_traced(named.get(key))]
            if traced or is_random:
                first = self._computed(name, call, named, traced, outputs[0])
        except UnsupportedError as error:
            reason = _BERNOULLI if name == "bernoulli" else label
            drawn = is_random or name == "round" or outputs[0].dtype == torch.bool
            first = self._refused(traced, outputs[0], [f"{reason} {error}".strip()], sampled=drawn)
        for index, output in enumerate(outputs):
            self.alive.append(output.untyped_storage())
            self.parameters[_memory(output)] = self.parameters_of(output) | used
            other = index and first is not None
            self._note(
                output, self._refused(traced, output, [label], other=True) if other else first
            )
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
        if any(value.refused for each in traced for value in self.owners(each)):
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
            if not isinstance(value, self.torch.Tensor):
                return 0
            return self.torch.as_tensor(np.array(self._shadow(value), float), device=value.device)

        arguments = named | {key: shadow(named[key]) for key in _MOVED if key in named}
        arguments |= {"dtype": self.torch.float64} if "dtype" in named else {}
        first = [arguments.pop(a.name) for a in call._schema.arguments if not a.kwarg_only]
        columns, rows = np.divmod(as_array(call(*first, **arguments)).astype(np.int64), _ROWS)
        return Cells(columns, rows - 1)

    def _refused(
        self,
        inputs: list[Any],
        output: Any,
        calls: list[str],
        drawn: bool = False,
        sampled: bool = False,
        other: bool = False,
    ) -> Cells:
        """Whatever has met noise counts as z, so that the decoder's calls get named too. An
        `other` output is one that an operator gives unasked, such as a norm's mean."""
        operands = [np.unique(self.cells(each).columns) for each in inputs]
        noisy = any(value.op == "noise" for each in inputs for value in self.owners(each))
        marks = {"z", "unsure"} if drawn or noisy else set()
        marks |= {"sample"} if sampled or (noisy and calls) else set()
        value = self.sheet.add(
            "refused", 1, operands, {"by-product": 1} if other else {}, calls=calls, marks=marks
        )
        return Cells(np.full(output.shape, value.first), np.full(output.shape, -1))

    def _tensors(self, value: Any) -> list[Any]:
        """Sparse ones count as constants, so the check finds any that is not."""
        tensors = (leaf for leaf in leaves(value) if isinstance(leaf, self.torch.Tensor))
        return [tensor for tensor in tensors if tensor.layout == self.torch.strided]


def _memory(tensor: Any) -> tuple[int, int] | None:
    """A view as cells of another size is another memory."""
    dense = str(tensor.layout) == "torch.strided"
    return (tensor.untyped_storage().data_ptr(), tensor.element_size()) if dense else None


def as_array(value: Any) -> Array:
    """A float64 copy of a tensor or a number."""
    return np.array(
        value.detach().cpu().double().numpy() if hasattr(value, "cpu") else value, float
    )


def leaves(value: Any) -> Iterator[Any]:
    """What nested tuples, lists, mappings, dataclasses and namespaces hold."""
    if isinstance(value, Mapping):
        value = list(value.values())
    elif isinstance(value, SimpleNamespace) and not hasattr(value, "theta"):
        value = list(vars(value).values())
    elif dataclasses.is_dataclass(value):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    if isinstance(value, (list, tuple)):
        for item in value:
            yield from leaves(item)
    else:
        yield value
