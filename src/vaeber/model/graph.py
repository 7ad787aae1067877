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

from vaeber.data import Array, Floats
from vaeber.data.bad_rows import Flag
from vaeber.data.coding import Coding
from vaeber.data.input_steps import InputSteps, Preparer
from vaeber.data.schema import Schema
from vaeber.model.column_steps import ColumnSteps
from vaeber.model.families import Family
from vaeber.model.frozen import frozen_array
from vaeber.model.layers import Scaler
from vaeber.model.ops import OPS, Node
from vaeber.model.ops.windows import CONVOLUTIONS, pixels
from vaeber.model.plain import with_inputs
from vaeber.model.prior import Density, Prior
from vaeber.model.quantiles import Quantiles
from vaeber.model.structure import structure_of
from vaeber.model.terms import Support, Terms

_DEFINING = ("nodes", "feature_names", "weight_logvar", "covariate_names", "schema", "held_out")
_CALL_COST = 1000  # for each output: a guess
_FOR_PREPARED_ROWS = "score prepared ones with model.with_input_steps(None)"
_WITHOUT_ENCODER = "pass mu and logvar, or estimate log p(x) with vaeber.annealed_log_likelihood"


class Graph:
    """Immutable. It takes its nodes' tensors as they are, so they must be finite and read-only."""

    nodes: tuple[Node, ...]
    widths: dict[str, int]
    feature_names: Sequence[str] | None
    covariate_names: Sequence[str] | None
    weight_logvar: Array | None
    """Under full variational Bayes, the posterior logvar of each decoder parameter, flat."""
    schema: Schema | None
    """What `fit` found in the columns of a table."""
    held_out: Quantiles | None
    """Of the scores of rows that it was not trained on."""
    n_features: int
    n_covariates: int
    latent_dim: int
    n_parameters: int
    n_encoder_parameters: int
    """Where the decoder starts in the flat vector."""
    log_constant: float
    """The part of log p(x | z) that is the same for all rows, with the scaler's Jacobian."""
    cell_constants: Floats
    """Each column's share of that."""
    dtype: np.dtype[Any]
    input_steps: InputSteps | None
    column_steps: ColumnSteps | None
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
    def n_columns(self) -> int:
        return self.n_features + self.n_covariates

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
    def order(self) -> Array:
        """The caller's column behind each that the terms cover."""
        return self.column_steps.order if self.column_steps else np.arange(self.n_features)

    @cached_property
    def coding(self) -> Coding | None:
        """What reads its columns of text, if it has any."""
        vocabularies = self.schema and self.schema.vocabularies()
        return Coding(vocabularies) if vocabularies else None

    def by_column(self, values: Sequence[Any]) -> Array:
        """From a value for each term, one for each of the caller's columns."""
        return np.repeat(values, [term.width for term in self.terms])[np.argsort(self.order)]

    @cached_property
    def indispensable(self) -> Array:
        """The columns that cannot be left out: covariates, and those whose total is given."""
        totalled = [term.family.takes_total or "total" in self.widths for term in self.terms]
        return np.append(self.by_column(totalled), np.ones(self.n_covariates, bool))

    def lacking(self, x: Array, marginal: bool) -> Array:
        """The cells that keep their rows from being scored. An infinite one always does."""
        spared = np.isnan(x) & ~self.indispensable if marginal else False
        return np.asarray(~(np.isfinite(x) | spared))

    def usable(self, x: Array, marginal: bool) -> Array:
        return np.asarray(~self.lacking(x, marginal).any(axis=1))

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

    def preparer(self, name: str, advice: str = _FOR_PREPARED_ROWS) -> Preparer | None:
        """What applies the input steps to one input, if there are any."""
        if self.input_steps is None:
            return None
        size = float(np.max(np.abs(self.scaler.shift) + self.scaler.scale)) if self.scaler else 1
        ceiling = self.input_steps.ceiling(size)
        return Preparer(self.input_steps, ceiling, name, advice, self.n_features)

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

    @cached_property
    def covariate_scaler(self) -> Scaler | None:
        own = {k: a for n in self.nodes if n.op == "covariates" for k, a in n.tensors.items()}
        return Scaler(own.get("shift", 0), own.get("scale", 1)) if len(own) > 1 else None

    @cached_property
    def row_scaler(self) -> Scaler | None:
        """That of x and that of the covariates, side by side."""
        if not self.n_covariates or not (self.scaler or self.covariate_scaler):
            return self.scaler
        shift, scale, d = np.zeros(self.n_columns), np.ones(self.n_columns), self.n_features
        for scaler, at in (self.scaler, slice(d)), (self.covariate_scaler, slice(d, None)):
            if scaler:
                shift[at], scale[at] = scaler.shift, scaler.scale
        return Scaler(shift, scale)

    @np.errstate(over="ignore")
    def scaled(self, x: Array) -> Array:
        """What the networks see and model of prepared rows."""
        return self.standardised(x).astype(self.dtype, copy=False)

    def standardised(self, x: Array) -> Array:
        """The same before it is rounded to the dtype. It has NaN in each gap."""
        x = self.column_steps.apply(x) if self.column_steps else x
        x = np.where(np.isinf(x), np.nan, x) if np.isinf(x).any() else x
        return self.row_scaler.apply(x) if self.row_scaler else x

    def row_constants(self, x: Array) -> Floats:
        """What takes the place of `log_constant` for each of these prepared rows."""
        gaps = np.isnan(self.standardised(x)[:, : self.n_features])
        factors = self.column_steps.log_factors(x) if self.column_steps else 0
        return np.asarray(self.log_constant - (gaps * self.cell_constants).sum(axis=1) + factors)

    def unscaled(self, x: Array) -> Array:
        x = self.scaler.invert(x) if self.scaler else x
        return self.column_steps.invert(x) if self.column_steps else x

    def context(self, scaled: Array) -> Array:
        """What the decoder reads of these rows. An engine's `decode` takes it after z."""
        x, covariates = scaled[:, : self.n_features], scaled[:, self.n_features : self.n_columns]
        if "total" not in self.widths:
            return covariates
        return np.column_stack([covariates, x.sum(axis=1, dtype=float)]).astype(self.dtype)

    @cached_property
    def labels(self) -> list[Support]:
        """Of the covariates that have classes, numbered among the covariates."""
        counts = [
            c for n in self.nodes if n.op == "covariates" for c in n.tensors["classes"].tolist()
        ]
        return [
            Support(slice(at, at + 1), 0, int(classes) - 1, Flag.OUTSIDE, "the model")
            for at, classes in enumerate(counts)
            if classes
        ]

    @cached_property
    def supports(self) -> list[Support]:
        """Of the columns of a row that cannot hold every number."""
        d, limited = self.n_features, (t for t in self.terms if t.family.support != Family.support)
        labels = (
            s._replace(columns=slice(d + s.columns.start, d + s.columns.stop)) for s in self.labels
        )
        return [*(term.support for term in limited), *labels]

    def screen(self, x: Array, marginal: Any = False) -> Array:
        """The flags that prepared rows get for their cells alone. `marginal` rows may have gaps."""
        scaled, flags = self.scaled(x), np.zeros(len(x), np.uint8)
        for support in self.supports:
            flags = flags | np.bitwise_or.reduce(support.flags(scaled), axis=1)
        if self.column_steps:
            flags[self.column_steps.outside(x).any(axis=1)] |= Flag.IMPOSSIBLE
        flags[flags & Flag.OUTSIDE > 0] = Flag.OUTSIDE
        flags[~(np.isfinite(x).all(axis=1) | marginal)] = Flag.MISSING
        return flags

    def require_support(self, x: Array, name: str, first_row: int) -> None:
        """Raises for the first cell that the model cannot have."""
        for row in np.flatnonzero(self.screen(x, True) == Flag.OUTSIDE)[:1].tolist():
            cells, first = x[row : row + 1], first_row + row
            after = " after the model's scaler" if self.scaler else ""
            for term in self.terms:
                support = term.support._replace(advice=after + term.family.advice)
                support.require(
                    cells, self.scaled(cells), name, first, self.feature_names, self.order
                )
            for label in self.labels:
                covariates = cells[:, self.n_features :]
                label.require(covariates, covariates, "covariates", first, self.covariate_names)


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
