"""A model as a flat list of nodes, checked to fit together.

The list has five parts: the input and its steps, which end in x, and any context; the encoder; z,
which holds the prior and reads mu and logvar; the decoder; and the likelihood's terms, over x's
columns in order. A row, as the backends take it, is x and then any covariates.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np

from vaeber.data import Array
from vaeber.data.input_steps import InputSteps
from vaeber.data.schema import Schema
from vaeber.model.column_steps import ColumnSteps
from vaeber.model.frozen import frozen_array
from vaeber.model.intake import Intake
from vaeber.model.layers import Scaler
from vaeber.model.ops import OPS, Node
from vaeber.model.ops.windows import CONVOLUTIONS, pixels
from vaeber.model.plain import with_inputs
from vaeber.model.prior import Density, Prior
from vaeber.model.quantiles import Quantiles
from vaeber.model.structure import structure_of
from vaeber.model.terms import Terms

_DEFINING = ("nodes", "feature_names", "weight_logvar", "covariate_names", "schema", "held_out")
_CALL_COST = 1000  # for each output: a guess
_WITHOUT_ENCODER = "pass mu and logvar, or estimate log p(x) with vaeber.annealed_log_likelihood"


class Graph(Intake):
    """Immutable. It takes its nodes' tensors as they are, so they must be finite and read-only."""

    weight_logvar: Array | None
    """Under full variational Bayes, the posterior logvar of each decoder parameter, flat."""
    held_out: Quantiles | None
    """Of the scores of rows that it was not trained on."""
    latent_dim: int
    n_parameters: int
    n_encoder_parameters: int
    """Where the decoder starts in the flat vector."""
    posterior: tuple[str, ...]
    """The names of mu and logvar; none without an encoder."""
    prior: Prior
    cache: dict[Any, Any]
    plans: dict[Any, Any]
    """What is worked out once. Models that differ only in their parameters share `plans`."""
    _encoder: slice
    _decoder: slice

    def __init__(
        self,
        nodes: Iterable[Node],
        names: Any = None,
        logvar: Any = None,
        others: Any = None,
        schema: Schema | None = None,
        held_out: Quantiles | None = None,
    ) -> None:
        nodes = tuple(nodes)
        encoder, decoder, widths = structure_of(nodes)
        x, z = next(node for node in nodes if node.name == "x"), nodes[encoder.stop]
        inputs = nodes[1 : 1 + [node.name for node in nodes].index("x")]
        steps = {key: value for node in inputs for key, value in node.attributes.items()}
        own = (ColumnSteps(**node.tensors) for node in inputs if node.op == "columns")
        self._set(column_steps=next(own, None), schema=schema, held_out=held_out)
        self._set(n_covariates=widths.get("covariates", 0))
        self._set(nodes=nodes, widths=widths, _encoder=encoder, _decoder=decoder)
        self._set(n_features=widths["x"], latent_dim=widths["z"], dtype=_dtype(self.parameters))
        self._set(posterior=z.inputs, prior=Prior(**z.tensors), cache={}, plans={})
        self._set(input_steps=InputSteps(**steps) or None)
        self._set(scaler=Scaler(**x.tensors) if x.op == "standardize" else None)
        self._set(terms=Terms.of(nodes[decoder.stop :], widths, self.dtype))
        first, rest = _size(nodes[encoder]), _size(nodes[decoder])
        self._set(n_encoder_parameters=first, n_parameters=first + rest)
        constants = self.terms.constants(self.scaler.scale if self.scaler else 1.0)
        self._set(cell_constants=constants, log_constant=math.fsum(constants.tolist()))
        self._set(feature_names=_clean_names(names, self.n_features, "feature_names"))
        self._set(covariate_names=_clean_names(others, self.n_covariates, "covariate_names"))
        for name in {*(self.feature_names or ())} & {*(self.covariate_names or ())}:
            raise ValueError(f"{name!r} cannot be both a feature and a covariate")
        if schema:
            limits = self.column_steps
            highest = (
                limits.high[np.argsort(self.order)] if limits else np.full(self.n_features, -1)
            )
            self._set(schema=schema.fitted(self.feature_names, highest))
        if logvar is not None:
            logvar = frozen_array(logvar, "weight_logvar", self.dtype)
            if logvar.shape != (rest,):
                raise ValueError(f"weight_logvar must have shape {(rest,)}, got {logvar.shape}")
        self._set(weight_logvar=logvar)

    @classmethod
    def of(cls, nodes: Iterable[Node], *others: Any) -> Self:
        """The constructor of `Graph`, for a subclass that has another.

        It takes the `feature_names`, `weight_logvar`, `covariate_names`, `schema` and `held_out`.
        """
        graph = object.__new__(cls)
        Graph.__init__(graph, nodes, *others)
        return graph

    def changed(self, **changes: Any) -> Self:
        """A model with other values for some of what `of` takes, checked afresh."""
        return self.of(*(changes.get(key, getattr(self, key)) for key in _DEFINING))

    def without_encoder(self) -> Self:
        z = self.nodes[self._encoder.stop]._replace(inputs=())
        before, after = self.nodes[: self._encoder.start], self.nodes[self._decoder.start :]
        return self.changed(nodes=[*before, z, *after])

    def taking_gaps(self) -> Self:
        node, at = Node("missing", "missing", (), {"width": self.n_features}), self._encoder.start
        return self.changed(nodes=[*self.nodes[:at], node, *self.nodes[at:]])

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
        return _unpickled, (type(self), *(getattr(self, key) for key in _DEFINING))

    @property
    def encoder_nodes(self) -> Sequence[Node]:
        return self.nodes[self._encoder]

    @property
    def decoder_nodes(self) -> Sequence[Node]:
        return self.nodes[self._decoder]

    @property
    def n_context(self) -> int:
        return self.n_covariates + ("total" in self.widths)

    @property
    def decoder_widths(self) -> list[int]:
        """Of the layers that lead to the likelihood's first output."""
        nodes, name = {node.name: node for node in self.decoder_nodes}, self.terms[0].inputs[0]
        widths = list[int]()
        while name in nodes:
            widths[:0] = [self.widths[name]] * bool(OPS[nodes[name].op].parameters)
            name = next(iter(nodes[name].inputs), "z")
        return widths

    @property
    def row_shape(self) -> tuple[int, ...] | None:
        """That of an image or a sequence, if the networks were made for one."""
        shape = self.nodes[0].tensors.get("shape")
        return None if shape is None else tuple(map(int, shape))

    @cached_property
    def calls(self) -> list[Node]:
        """The nodes that run the caller's own networks."""
        return [node for node in self.nodes if node.op == "call"]

    @cached_property
    def takes_totals(self) -> bool:
        """Whether its means depend on a total count."""
        return "total" in self.widths or any(term.family.takes_total for term in self.terms)

    @property
    def takes_gaps(self) -> bool:
        """Whether it was trained on rows with missing cells, and so scores them by default."""
        return "missing" in self.widths

    @cached_property
    def cost(self) -> int:
        """About the multiply-adds of one pass through both networks."""
        return sum(cost_of(node, self.widths[node.name]) for node in self.nodes)

    def require_encoder(self, advice: str = _WITHOUT_ENCODER) -> None:
        if not self.posterior:
            raise ValueError(f"this model has no encoder: {advice}")

    def with_input_steps(self, steps: InputSteps | None) -> Self:
        """This model with other input steps. With None, it takes rows that are already prepared."""
        if steps == self.input_steps:
            return self
        return self.changed(nodes=with_inputs(self.nodes, steps, self.scaler, self.column_steps))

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
        """A model like this one with the named parameters replaced. It has no p-values."""
        old, new = self.parameters, {}
        for name, values in parameters.items():
            if name not in old:
                raise ValueError(f"this model has no parameter {name!r}")
            new[name] = frozen_array(values, name, self.dtype)
            if new[name].shape != old[name].shape:
                raise ValueError(f"{name} must have shape {old[name].shape}, got {new[name].shape}")
        model = self.holding(new)
        model._set(held_out=None)
        return model

    def astype(self, dtype: Any) -> Self:
        """This model in float32 or float64."""
        if np.dtype(dtype) not in (np.float32, np.float64):
            raise ValueError(f"dtype must be float32 or float64, got {dtype}")
        return self.changed(nodes=frozen_nodes(self.nodes, dtype))

    @cached_property
    def prior_density(self) -> Density:
        return self.prior.density(self.latent_dim, self.dtype)


def cost_of(node: Node, width: int) -> int:
    """About the multiply-adds of a node's weights, for one row."""
    if node.op in CONVOLUTIONS:
        return node.tensors["weight"].size * pixels(node, "out" if node.op == "conv" else "in")
    if node.op == "call":
        return _CALL_COST * width
    return sum(node.tensors[key].size for key in OPS[node.op].parameters) if node.op in OPS else 0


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


def _clean_names(names: Sequence[str] | None, count: int, key: str) -> tuple[str, ...] | None:
    if names is None:
        return None
    if isinstance(names, (str, Mapping)) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"{key} must be a sequence of strings")
    if not len(names) == len(set(names)) == count:
        raise ValueError(
            f"{key} must be {count} different names, "
            f"got {len(names)} with {len(set(names))} different"
        )
    return tuple(map(str, names))
