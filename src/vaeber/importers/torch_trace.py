"""Watches PyTorch run a forward pass, and keeps for each tensor the steps that made it."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from vaeber.importers.paths import constant
from vaeber.importers.torch_steps import DROPOUTS, Call, UnsupportedError, per_column
from vaeber.model.ops import Node

# Calls that only move or convert values, and calls that read only their input's shape and type.
_MOVES = {"view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze"}
_MOVES |= {"unsqueeze", "getitem", "chunk", "split", "tensor_split", "unbind", "narrow", "permute"}
_MOVES |= {"transpose", "expand", "expand_as"}
_COPIES = {"to", "type", "type_as", "float", "double", "contiguous", "clone", "detach", "data"}
_COPIES |= {"cpu", "cuda"}
_BLANKS = {"new", "new_empty", "new_zeros", "new_ones", "new_full", "new_tensor"}
_BLANKS |= {"empty_like", "zeros_like", "ones_like", "full_like"}
_MIRRORED = {"add": "add", "mul": "mul", "sub": "rsub"}


class Draw(NamedTuple):
    """z = mu + sigma * noise: the steps from x to mu and to sigma, and the values of all three."""

    mean: tuple[Node, ...]
    sigma: tuple[Node, ...]
    values: tuple[Any, Any, Any]


class Traced(NamedTuple):
    """A function of the input, or with `draw` of the z that was drawn."""

    steps: tuple[Node, ...] = ()
    draw: Draw | None = None


class Noise(NamedTuple):
    """Standard normal draws, perhaps times a sigma. `cells` is a copy of them as they were made."""

    cells: Any
    sigma: tuple[Node, ...] | None = None
    value: Any = None


class Refused(NamedTuple):
    """The result of an unsupported call. That is an error only if the model depends on it."""

    call: str


Origin: TypeAlias = Traced | Noise | Refused | None


class Trace:
    """The origin of each tensor in one forward pass. A constant's origin is None.

    In a `training` pass, which is run only to see z drawn, dropout is turned off.
    """

    def __init__(self, torch: Any, module: Any, inputs: Any, training: bool) -> None:
        self.torch, self.rows, self.training = torch, len(inputs), training
        self.names = {id(tensor): name for name, tensor in module.named_parameters()}
        self.origins: dict[int, Origin] = {id(inputs): Traced()}
        self.parameters = {key: frozenset([name]) for key, name in self.names.items()}
        self.alive = [inputs]  # so that no id is used twice
        self.failed_call = ""

    def run(self, forward: Callable[[Any], Any]) -> Any:
        def intercept(_: Any, call: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return self._record(call, args, kwargs or {})

        base = self.torch.overrides.TorchFunctionMode
        with type("Recorder", (base,), {"__torch_function__": intercept})():
            return forward(self.alive[0])

    def origin(self, value: Any) -> Origin:
        return self.origins.get(id(value))

    def parameters_of(self, *values: Any) -> frozenset[str]:
        """The names of the parameters that these tensors were computed from."""
        return frozenset().union(*(self.parameters.get(id(value), ()) for value in values))

    def sigma_steps(self, sigma: Any, shape: tuple[int, ...]) -> tuple[Node, ...]:
        """The steps to a standard deviation, which may be a constant."""
        origin = self.origin(sigma)
        if isinstance(origin, Traced):
            return origin.steps
        values = per_column(sigma, shape)
        if origin is not None or (values <= 0).any():
            raise UnsupportedError("with this standard deviation")
        return constant("sigma", np.log(values)), Node("sigma", "exp")

    def _record(self, call: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = getattr(call, "__name__", "")
        function = (call.__self__.__name__ if name == "__get__" else name).strip("_")
        inputs = self._tensors([args, kwargs])[: 1 if function in _MOVES | _COPIES else None]
        layers = [self.names[id(tensor)] for tensor in inputs if id(tensor) in self.names]
        label = f"{function} ({layers[0].removesuffix('.weight')})" if layers else function
        if function == "batch_norm" and kwargs.get("training"):  # it would change the statistics
            raise ValueError(f"{label} uses its batch's statistics, so rows have no score alone")
        if self.training and function in DROPOUTS and "training" in kwargs:
            kwargs = kwargs | {"training": False}
        # An in-place call overwrites its input, which `_note` still needs.
        before = args[0].clone() if name.endswith("_") and args and self.origin(args[0]) else None
        self.failed_call = label
        result = call(*args, **kwargs)
        self.failed_call = ""
        outputs = self._tensors(args[0] if function == "setitem" else result)
        if not outputs or function in _BLANKS:
            return result
        if before is not None:
            self._remember(before, self.origin(args[0]))
            args = (before, *args[1:])
        if function == "broadcast_tensors":
            for old, new in zip(inputs, outputs, strict=True):
                self._note("expand", label, type(old).expand, (old, new.shape), {}, [new])
        else:
            self._note(function, label, call, args, kwargs, outputs)
        used = self.parameters_of(*inputs)
        self.parameters |= {id(output): used for output in outputs}
        return result

    def _remember(self, tensor: Any, origin: Origin) -> None:
        self.origins[id(tensor)] = origin
        self.alive.append(tensor)

    def _note(
        self, function: str, label: str, call: Any, args: Any, kwargs: Any, outputs: list[Any]
    ) -> None:
        inputs = self._tensors([args, kwargs])
        if function in _COPIES or (function in _MOVES and function != "getitem"):
            inputs = inputs[:1]  # any other lends its shape or its type
        known = [origin for origin in map(self.origin, inputs) if origin is not None]
        refused = [origin for origin in known if isinstance(origin, Refused)]
        origins: list[Origin] = [refused[0] if refused else None] * len(outputs)
        try:
            if function in ("randn", "randn_like"):
                origins = [Noise(outputs[0].clone())]
            elif not refused and function == "normal":
                origins = [self._normal(call, args, kwargs, outputs[0])]
            elif known and not refused:
                if function in _MOVES and len(known) == 1 and self.origin(args[0]) is not None:
                    origins = self._move(label, call, args, kwargs)
                else:
                    origins = [self._compute(function, label, args, kwargs, outputs[0])]
                    origins *= len(outputs)
        except UnsupportedError as error:
            origins = [Refused(f"{label} {error}".strip())] * len(outputs)
        for output, origin in zip(outputs, origins, strict=True):
            self._remember(output, origin)

    def _move(self, label: str, call: Any, args: Any, kwargs: Any) -> list[Origin]:
        """Makes the same call on the cells' numbers, to see where each goes."""
        source, origin = args[0], self.origin(args[0])
        cells = self.torch.arange(source.numel(), device=source.device).reshape(source.shape)
        width = source.numel() // self.rows
        origins: list[Origin] = []
        for moved in self._tensors(call(cells, *args[1:], **kwargs)):
            order = moved.cpu().numpy().ravel()
            if np.array_equal(order, np.arange(source.numel())) and moved.shape[:1] == (self.rows,):
                origins.append(origin)
                continue
            if not isinstance(origin, Traced) or moved.shape[:1] != (self.rows,):
                raise UnsupportedError("across rows")
            columns = order.reshape(self.rows, -1) - width * np.arange(self.rows)[:, None]
            if (columns != columns[0]).any():
                raise UnsupportedError("across rows")
            select = Node(label, "select", tensors={"columns": columns[0]})
            origins.append(Traced((*origin.steps, select), origin.draw))
        return origins

    def _compute(self, function: str, label: str, args: Any, kwargs: Any, output: Any) -> Origin:
        if not args:
            raise UnsupportedError("with its input as a keyword")
        if function in _COPIES and output.is_floating_point():
            return self.origin(args[0])
        if function == "addcmul" and len(args) == 3 and kwargs in ({}, {"value": 1}):
            product = args[1] * args[2]
            self._remember(product, self._compute("mul", label, args[1:], {}, product))
            return self._compute("add", label, (args[0], product), {}, output)
        if function in ("add", "mul") and len(args) == 2 and not kwargs:
            for noise, other in (args, args[::-1]):
                if isinstance(origin := self.origin(noise), Noise):
                    if noise.shape[-1:] != output.shape[-1:]:
                        raise UnsupportedError("of noise that latents share")
                    if not noise.flatten().equal(origin.cells.to(noise).flatten()):
                        raise UnsupportedError("of noise that was changed through .data or a view")
                    return self._reparameterise(function, origin, other, output)
        if self.origin(args[0]) is None and function in _MIRRORED and len(args) == 2:
            function, args = _MIRRORED[function], args[::-1]
        origin = self.origin(args[0])
        if not isinstance(origin, Traced):
            raise UnsupportedError
        if any(self.origin(other) is not None for other in self._tensors([args[1:], kwargs])):
            raise UnsupportedError("of two computed tensors, as in a skip connection")
        steps = Call(label, tuple(args[0].shape)).steps(function, *args[1:], **kwargs)
        if output.numel() != args[0].numel() and function not in ("linear", "matmul"):
            raise UnsupportedError("that widens its input")
        return Traced((*origin.steps, *steps), origin.draw)

    def _reparameterise(self, function: str, noise: Noise, other: Any, output: Any) -> Origin:
        origin = self.origin(other)
        if isinstance(origin, Traced) and origin.draw is not None:
            raise UnsupportedError("that draws a second layer of latents")
        if function == "mul" and noise.sigma is None:
            sigma = self.sigma_steps(other, (self.rows, output.shape[-1]))
            return Noise(output.clone(), sigma, self.torch.as_tensor(other).clone())
        if function == "add" and noise.sigma is not None and isinstance(origin, Traced):
            values = (other.clone(), noise.value, output.clone())
            return Traced((), Draw(origin.steps, noise.sigma, values))
        raise UnsupportedError("of noise, other than in mu + sigma * noise")

    def _normal(self, call: Any, args: Any, kwargs: Any, output: Any) -> Origin:
        given = args if call is self.torch.normal else args[1:]
        named = {"mean": 0.0, "std": 1.0} | dict(zip(("mean", "std"), given, strict=False)) | kwargs
        mean, sigma = (self.torch.as_tensor(named[key]) for key in ("mean", "std"))
        if not (mean.any() or (sigma != 1).any()):
            return Noise(output.clone())
        scaled = self._reparameterise("mul", Noise(None), sigma, output)
        assert isinstance(scaled, Noise)
        return self._reparameterise("add", scaled, mean, output)

    def _tensors(self, value: Any) -> list[Any]:
        return [leaf for leaf in leaves(value) if isinstance(leaf, self.torch.Tensor)]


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
