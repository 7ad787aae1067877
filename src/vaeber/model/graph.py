"""A model as a flat list of nodes, checked to fit together.

The list has five parts: x and its input steps; the encoder; z, which holds the prior and reads the
encoder's mu and logvar; the decoder; and the likelihood's terms, which cover x's columns in order.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, NoReturn, Self

import numpy as np

from vaeber.data.bad_rows import Flag
from vaeber.data.input_steps import InputSteps, Preparer
from vaeber.data.types import Array
from vaeber.model.frozen import frozen_array, require_type
from vaeber.model.layers import Scaler
from vaeber.model.ops import OPS, Node
from vaeber.model.plain import input_nodes
from vaeber.model.prior import Density, Prior
from vaeber.model.structure import Structure, structure_of
from vaeber.model.terms import Terms

_FOR_PREPARED_ROWS = "score prepared ones with model.with_input_steps(None)"


class Graph:
    """Immutable. It takes its nodes' tensors as they are, so they must be finite and read-only."""

    nodes: tuple[Node, ...]
    feature_names: Sequence[str] | None
    weight_logvar: Array | None
    """Under full variational Bayes, the posterior logvar of each decoder parameter, flat."""
    structure: Structure
    n_features: int
    latent_dim: int
    dtype: np.dtype[Any]
    input_steps: InputSteps | None
    scaler: Scaler | None
    prior: Prior
    terms: Terms
    cache: dict[str, Any]
    """For the backends."""

    def __init__(
        self, nodes: Iterable[Node], feature_names: Any = None, weight_logvar: Any = None
    ) -> None:
        nodes = tuple(nodes)
        structure = structure_of(nodes)
        framing = {node.op: node for node in structure.inputs}
        steps = {
            key: value for node in structure.inputs[1:] for key, value in node.attributes.items()
        }
        d = structure.widths[nodes[0].name]
        vars(self).update(
            nodes=nodes,
            feature_names=None if feature_names is None else _clean_names(feature_names, d),
            weight_logvar=None,
            structure=structure,
            n_features=d,
            latent_dim=structure.widths[structure.latent.name],
            dtype=structure.dtype,
            input_steps=InputSteps(**steps) if steps else None,
            scaler=Scaler(**framing["standardize"].tensors) if "standardize" in framing else None,
            prior=Prior(**structure.latent.tensors),
            terms=Terms.of(structure.terms, structure.widths, structure.dtype),
            cache={},
        )
        if weight_logvar is not None:
            logvar = vars(self)["weight_logvar"] = frozen_array(
                weight_logvar, "weight_logvar", self.dtype
            )
            size = self.n_parameters - self.n_encoder_parameters
            if logvar.shape != (size,):
                raise ValueError(f"weight_logvar must have shape ({size},), got {logvar.shape}")

    @classmethod
    def of(
        cls, nodes: Iterable[Node], feature_names: Any = None, weight_logvar: Any = None
    ) -> Self:
        """The constructor of `Graph`, for a subclass that has another."""
        graph = object.__new__(cls)
        Graph.__init__(graph, nodes, feature_names, weight_logvar)
        return graph

    def changed(self, **changes: Any) -> Self:
        """A model with other `nodes`, `feature_names` or `weight_logvar`."""
        same = {key: getattr(self, key) for key in ("nodes", "feature_names", "weight_logvar")}
        return self.of(**same | changes)

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"{type(self).__name__} is read-only")

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), cache={})
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (type(self), self.nodes, self.feature_names, self.weight_logvar)

    @property
    def has_encoder(self) -> bool:
        return bool(self.structure.latent.inputs)

    def require_encoder(self) -> None:
        if not self.has_encoder:
            raise ValueError(
                "this model has no encoder: pass mu and logvar, or estimate log p(x) with "
                "vaeber.annealed_log_likelihood, which needs none"
            )

    def without_encoder(self) -> Self:
        inputs, _, latent, decoder, terms, *_ = self.structure
        return self.changed(nodes=[*inputs, latent._replace(inputs=()), *decoder, *terms])

    def with_input_steps(self, steps: InputSteps | None) -> Self:
        """This model with other input steps. With None, it takes rows that are already prepared."""
        require_type(steps, "steps", InputSteps, type(None))
        if (steps or None) == self.input_steps:
            return self
        old, new = self.structure.inputs, input_nodes(self.n_features, steps, self.scaler)
        renamed = {old[-1].name: new[-1].name}
        rest = self.nodes[len(old) :]
        rest = tuple(n._replace(inputs=tuple(renamed.get(i, i) for i in n.inputs)) for n in rest)
        return self.changed(nodes=[*new, *rest])

    def preparer(self, name: str, advice: str = _FOR_PREPARED_ROWS) -> Preparer | None:
        """What applies the input steps to one input, if there are any."""
        if self.input_steps is None:
            return None
        size = float(np.max(np.abs(self.scaler.shift) + self.scaler.scale)) if self.scaler else 1
        return Preparer(self.input_steps, self.input_steps.ceiling(size), name, advice)

    @property
    def parameters(self) -> dict[str, Array]:
        """Read-only weights (inputs x outputs) and biases, as "decoder.0.weight" and so on."""
        return _parameters([*self.structure.encoder, *self.structure.decoder])

    @cached_property
    def n_parameters(self) -> int:
        return sum(array.size for array in self.parameters.values())

    @cached_property
    def n_encoder_parameters(self) -> int:
        """Where the decoder starts in the flat vector."""
        return sum(array.size for array in _parameters(self.structure.encoder).values())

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
        return self.holding({k: frozen_array(a, k, dtype) for k, a in self.parameters.items()})

    def holding(self, arrays: Mapping[str, Array]) -> Self:
        """A model with these very arrays, unchecked, in place of the tensors of those names."""
        return self.changed(
            nodes=(
                node._replace(
                    tensors={k: arrays.get(f"{node.name}.{k}", a) for k, a in node.tensors.items()}
                )
                for node in self.nodes
            )
        )

    @cached_property
    def prior_density(self) -> Density:
        return self.prior.density(self.latent_dim, self.dtype)

    @cached_property
    def log_constant(self) -> float:
        """The part of log p(x | z) that is the same for all rows, with the scaler's Jacobian."""
        scale = np.broadcast_to(self.scaler.scale if self.scaler else 1.0, self.n_features)
        return sum(
            len(scale[columns]) * family.constant
            - (not family.discrete) * float(np.log(scale[columns]).sum())
            for family, columns, *_ in self.terms
        )

    @np.errstate(over="ignore")
    def scaled(self, x: Array) -> Array:
        """What the networks see and model of prepared rows."""
        return (self.scaler.apply(x) if self.scaler else x).astype(self.dtype, copy=False)

    def unscaled(self, rows: Array) -> Array:
        return self.scaler.invert(rows) if self.scaler else rows

    def screen(self, x: Array) -> Array:
        """The flags that prepared rows get for their cells alone."""
        scaled = self.scaled(x)
        flags = np.where(
            self.terms.outside(scaled).any(axis=1),
            Flag.OUTSIDE,
            self.terms.fractional(scaled) * Flag.FRACTIONAL,
        )
        return np.where(np.isfinite(x).all(axis=1), flags, Flag.MISSING).astype(np.uint8)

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
        parameters = OPS[node.op].parameters if node.op in OPS else ()
        yield node._replace(
            tensors={
                key: frozen_array(
                    array, f"{node.name} {key}", dtype if key in parameters else float
                )
                for key, array in node.tensors.items()
            }
        )


def _unpickled(kind: type[Graph], nodes: Iterable[Node], *others: Any) -> Graph:
    return kind.of(frozen_nodes(nodes), *others)


def _parameters(nodes: Iterable[Node]) -> dict[str, Array]:
    return {f"{n.name}.{key}": n.tensors[key] for n in nodes for key in OPS[n.op].parameters}


def _clean_names(names: Sequence[str], count: int) -> tuple[str, ...]:
    if isinstance(names, (str, Mapping)) or not all(isinstance(name, str) for name in names):
        raise TypeError("feature_names must be a sequence of strings")
    if not len(names) == len(set(names)) == count:
        raise ValueError(
            f"feature_names must be {count} different names, "
            f"got {len(names)} with {len(set(names))} different"
        )
    return tuple(map(str, names))
