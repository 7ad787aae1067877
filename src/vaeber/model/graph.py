"""A model as a flat list of nodes, checked to fit together.

The list has five parts: the input and its steps, which end in x; the encoder; z, which holds the
prior and reads mu and logvar; the decoder; and the likelihood's terms, over x's columns in order.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np

from vaeber.data import Array
from vaeber.data.bad_rows import Flag
from vaeber.data.input_steps import InputSteps, Preparer
from vaeber.model.frozen import frozen_array
from vaeber.model.layers import Scaler
from vaeber.model.ops import OPS, Node
from vaeber.model.plain import with_inputs
from vaeber.model.prior import Density, Prior
from vaeber.model.structure import structure_of
from vaeber.model.terms import Terms

_FOR_PREPARED_ROWS = "score prepared ones with model.with_input_steps(None)"
_WITHOUT_ENCODER = "pass mu and logvar, or estimate log p(x) with vaeber.annealed_log_likelihood"


class Graph:
    """Immutable. It takes its nodes' tensors as they are, so they must be finite and read-only."""

    nodes: tuple[Node, ...]
    widths: dict[str, int]
    feature_names: Sequence[str] | None
    weight_logvar: Array | None
    """Under full variational Bayes, the posterior logvar of each decoder parameter, flat."""
    n_features: int
    latent_dim: int
    n_parameters: int
    n_encoder_parameters: int
    """Where the decoder starts in the flat vector."""
    log_constant: float
    """The part of log p(x | z) that is the same for all rows, with the scaler's Jacobian."""
    dtype: np.dtype[Any]
    input_steps: InputSteps | None
    scaler: Scaler | None
    posterior: tuple[str, ...]
    """The names of mu and logvar; none without an encoder."""
    prior: Prior
    terms: Terms
    cache: dict[str, Any]
    plans: dict[Any, Any]
    """Both are for the backends. Models that differ only in their parameters share `plans`."""
    _encoder: slice
    _decoder: slice

    def __init__(self, nodes: Iterable[Node], names: Any = None, logvar: Any = None) -> None:
        nodes = tuple(nodes)
        encoder, decoder, widths = structure_of(nodes)
        x, z = nodes[encoder.start - 1], nodes[encoder.stop]
        steps = {k: v for node in nodes[1 : encoder.start] for k, v in node.attributes.items()}
        self._set(nodes=nodes, widths=widths, _encoder=encoder, _decoder=decoder)
        self._set(n_features=widths["x"], latent_dim=widths["z"], dtype=_dtype(self.parameters))
        self._set(posterior=z.inputs, prior=Prior(**z.tensors), cache={}, plans={})
        self._set(input_steps=InputSteps(**steps) or None)
        self._set(scaler=Scaler(**x.tensors) if x.tensors else None)
        self._set(terms=Terms.of(nodes[decoder.stop :], widths, self.dtype))
        first, rest = _size(nodes[encoder]), _size(nodes[decoder])
        self._set(n_encoder_parameters=first, n_parameters=first + rest)
        self._set(log_constant=self.terms.log_constant(self.scaler.scale if self.scaler else 1.0))
        self._set(feature_names=None if names is None else _clean_names(names, self.n_features))
        if logvar is not None:
            logvar = frozen_array(logvar, "weight_logvar", self.dtype)
            if logvar.shape != (rest,):
                raise ValueError(f"weight_logvar must have shape {(rest,)}, got {logvar.shape}")
        self._set(weight_logvar=logvar)

    @classmethod
    def of(cls, nodes: Iterable[Node], names: Any = None, logvar: Any = None) -> Self:
        """The constructor of `Graph`, for a subclass that has another."""
        graph = object.__new__(cls)
        Graph.__init__(graph, nodes, names, logvar)
        return graph

    def changed(self, **changes: Any) -> Self:
        """A model with other `nodes`, `feature_names` or `weight_logvar`, checked afresh."""
        keys = ("nodes", "feature_names", "weight_logvar")
        return self.of(*(changes.get(key, getattr(self, key)) for key in keys))

    def holding(self, arrays: Mapping[str, Array]) -> Self:
        """A model with these very arrays, unchecked, in place of the parameters of those names."""
        twin, nodes = object.__new__(type(self)), []
        for node in self.nodes:
            tensors = {k: arrays.get(f"{node.name}.{k}", a) for k, a in node.tensors.items()}
            nodes.append(Node(*node[:-1], tensors) if tensors else node)
        twin._set(**vars(self) | {"nodes": tuple(nodes), "cache": {}})
        return twin

    def _set(self, **values: Any) -> None:
        vars(self).update(values)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (type(self), self.nodes, self.feature_names, self.weight_logvar)

    @property
    def encoder_nodes(self) -> Sequence[Node]:
        return self.nodes[self._encoder]

    @property
    def decoder_nodes(self) -> Sequence[Node]:
        return self.nodes[self._decoder]

    def require_encoder(self, advice: str = _WITHOUT_ENCODER) -> None:
        if not self.posterior:
            raise ValueError(f"this model has no encoder: {advice}")

    def with_input_steps(self, steps: InputSteps | None) -> Self:
        """This model with other input steps. With None, it takes rows that are already prepared."""
        if steps == self.input_steps:
            return self
        return self.changed(nodes=with_inputs(self.nodes, steps, self.scaler))

    def preparer(self, name: str, advice: str = _FOR_PREPARED_ROWS) -> Preparer | None:
        """What applies the input steps to one input, if there are any."""
        if self.input_steps is None:
            return None
        size = float(np.max(np.abs(self.scaler.shift) + self.scaler.scale)) if self.scaler else 1
        return Preparer(self.input_steps, self.input_steps.ceiling(size), name, advice)

    @property
    def parameters(self) -> dict[str, Array]:
        """Read-only weights (inputs x outputs) and biases, as "decoder.0.weight" and so on."""
        return _parameters((*self.encoder_nodes, *self.decoder_nodes))

    def flatten(self) -> Array:
        """All parameters in one new vector."""
        return np.concatenate([array.ravel() for array in self.parameters.values()])

    def unflatten(self, vector: Array) -> dict[str, Array]:
        """Views of a flat vector, named and shaped like `parameters`."""
        named, start = self.parameters, 0
        for name, array in named.items():
            named[name] = vector[start : start + array.size].reshape(array.shape)
            start += array.size
        return named

    def with_parameters(self, parameters: Mapping[str, Any]) -> Self:
        """A model like this one with the named parameters replaced."""
        old, new = self.parameters, {}
        for name, values in parameters.items():
            if name not in old:
                raise ValueError(f"this model has no parameter {name!r}")
            new[name] = frozen_array(values, name, self.dtype)
            if new[name].shape != old[name].shape:
                raise ValueError(f"{name} must have shape {old[name].shape}, got {new[name].shape}")
        return self.holding(new)

    def astype(self, dtype: Any) -> Self:
        """This model in float32 or float64."""
        if np.dtype(dtype) not in (np.float32, np.float64):
            raise ValueError(f"dtype must be float32 or float64, got {dtype}")
        return self.changed(nodes=frozen_nodes(self.nodes, dtype))

    @cached_property
    def prior_density(self) -> Density:
        return self.prior.density(self.latent_dim, self.dtype)

    @np.errstate(over="ignore")
    def scaled(self, x: Array) -> Array:
        """What the networks see and model of prepared rows."""
        return (self.scaler.apply(x) if self.scaler else x).astype(self.dtype, copy=False)

    def unscaled(self, rows: Array) -> Array:
        return self.scaler.invert(rows) if self.scaler else rows

    def screen(self, x: Array) -> Array:
        """The flags that prepared rows get for their cells alone."""
        scaled = self.scaled(x)
        flags = np.zeros(len(x), np.uint8)
        for cells in (scaled[:, term.columns] for term in self.terms if term.family.discrete):
            flags[(cells != np.rint(cells)).any(axis=1)] = Flag.FRACTIONAL
        flags[self.terms.outside(scaled).any(axis=1)] = Flag.OUTSIDE
        flags[~np.isfinite(x).all(axis=1)] = Flag.MISSING
        return flags

    def require_support(self, x: Array, name: str, first_row: int) -> None:
        """Raises for the first cell that the likelihood cannot have."""
        for row, column in np.argwhere(self.terms.outside(self.scaled(x))):
            family = next(term.family for term in self.terms if column < term.columns.stop)
            after = " after the model's scaler" if self.scaler else ""
            raise ValueError(
                f"{name} holds {x[row, column]} at row {first_row + row}, column {column}, but a "
                f"{family.__name__} likelihood needs values in {list(family.support)}{after}"
                f"{family.advice}"
            )


def require_model(value: object, name: str) -> None:
    if not isinstance(value, Graph):
        raise TypeError(f"{name} must be a VAE, not {type(value).__name__}; see vaeber.load")


def frozen_nodes(nodes: Iterable[Node], dtype: Any = None) -> Iterable[Node]:
    """With finite, read-only copies of their tensors, and with parameters in `dtype`."""
    for node in nodes:
        dtypes = dict.fromkeys(OPS[node.op].parameters if node.op in OPS else (), dtype)
        named = ((k, a, f"{node.name} {k}", dtypes.get(k, float)) for k, a in node.tensors.items())
        yield node._replace(tensors={k: frozen_array(a, name, kind) for k, a, name, kind in named})


def _unpickled(kind: type[Graph], nodes: Iterable[Node], *others: Any) -> Graph:
    return kind.of(frozen_nodes(nodes), *others)


def _parameters(nodes: Iterable[Node]) -> dict[str, Array]:
    return {f"{n.name}.{key}": n.tensors[key] for n in nodes for key in OPS[n.op].parameters}


def _size(nodes: Iterable[Node]) -> int:
    return sum(array.size for array in _parameters(nodes).values())


def _dtype(parameters: Mapping[str, Array]) -> np.dtype[Any]:
    found = {array.dtype: name for name, array in parameters.items()}
    if len(found) != 1:
        listed = " and ".join(f"{name} is {dtype}" for dtype, name in found.items())
        raise ValueError(f"a model needs weights, all of one dtype, but {listed or 'it has none'}")
    return np.dtype(next(iter(found)))


def _clean_names(names: Sequence[str], count: int) -> tuple[str, ...]:
    if isinstance(names, (str, Mapping)) or not all(isinstance(name, str) for name in names):
        raise TypeError("feature_names must be a sequence of strings")
    if not len(names) == len(set(names)) == count:
        raise ValueError(
            f"feature_names must be {count} different names, "
            f"got {len(names)} with {len(set(names))} different"
        )
    return tuple(map(str, names))
