"""A model whose two networks are the caller's own functions."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from vaeber.data import Array, checks
from vaeber.data.arrays import real_array
from vaeber.importers.assembly import (
    Model,
    require_classes_last,
    require_one_span,
    terms_of,
    with_scale,
)
from vaeber.model import plain
from vaeber.model.families import Categorical
from vaeber.model.frozen import require_type
from vaeber.model.graph import frozen_nodes
from vaeber.model.layers import Scaler
from vaeber.model.likelihood import Group, groups_of
from vaeber.model.ops import Node
from vaeber.model.prior import STANDARD, Prior

_BATCH_CELLS, _MOST_ROWS = 2**19, 2**12
_PROBE_ROWS = 3
_TELLING_CELLS = 4  # of a row: with fewer, logits may stay in [0, 1] by chance
_FAR_SCALES = (1, -1, 4, -4, 16, -16)
_SATURATED = 1e-4  # this near to an end of [0, 1], on either side, counts as at it
_SPOKEN = {
    "log-probabilities": "logits",
    "scale": "logvar",
    "df": "log df",
    "dispersion": "log dispersion",
    "inflation": "logit of inflation",
}


class _Network(NamedTuple):
    """Calls a function on flat rows, a batch at a time, and checks what it gives."""

    name: str
    function: Callable[..., Any]
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    outputs: Sequence[tuple[str, tuple[int, ...]]] = ()
    """The name of each, and the shape of its rows."""
    batch: int = _PROBE_ROWS

    def arrays(self, rows: Array, *covariates: Array) -> list[Array]:
        inputs = rows.reshape(len(rows), *self.shape), *covariates
        try:
            returned = self.function(*(np.array(part, self.dtype, order="C") for part in inputs))
        except Exception as error:
            error.add_note(f"raised by `{self.name}`, on a NumPy array of shape {inputs[0].shape}")
            raise
        several = returned if isinstance(returned, (tuple, list)) else [returned]
        return [real_array(part, f"what `{self.name}` returns") for part in several]

    @np.errstate(invalid="ignore")
    def probed(self, rows: Array, *covariates: Array) -> list[Array]:
        """`arrays` of all rows but the last, which must not change in another batch or place."""
        first = [array.copy() for array in self.arrays(rows[:-1], *covariates)]
        second = self.arrays(rows[1:], *covariates)
        for one, other in zip(first, second, strict=False):
            if one.shape == other.shape and one.shape[:1] == (_PROBE_ROWS,):
                # Dynamic quantisation moves a row by a small share of the spread between rows.
                slack = np.ptp(np.concatenate([one, other]) * 1.0, axis=0).max(initial=0) / 30
                if (np.abs(1.0 * one[1:] - other[:-1]) > slack + 1e-5 * np.abs(one[1:])).any():
                    raise ValueError(
                        f"`{self.name}` gave other values for the same row in another batch: put "
                        "the module in eval mode, which turns dropout off and freezes batch-norm"
                    )
        return first

    def __call__(self, *inputs: Array) -> Array:
        widths = [math.prod(shape) for _, shape in self.outputs]
        joined = np.empty((len(inputs[0]), sum(widths)), inputs[0].dtype)
        for at in (slice(start, start + self.batch) for start in range(0, len(joined), self.batch)):
            arrays, n = self.arrays(*(part[at] for part in inputs)), len(joined[at])
            _require_count(self.name, arrays, [name for name, _ in self.outputs])
            parts = np.hsplit(joined[at], np.cumsum(widths[:-1], dtype=int))
            for (name, shape), array, part in zip(self.outputs, arrays, parts, strict=True):
                if array.shape not in ((n, *shape), part.shape):
                    raise ValueError(
                        f"`{self.name}` must give {name} of shape {(n, *shape)}, got {array.shape}"
                    )
                part[:] = array.reshape(part.shape)
        return joined


def from_functions(
    cls: type[Model],
    encode: Callable[..., Any] | None,
    decode: Callable[..., Any],
    *,
    likelihood: Any,
    latent_dim: int | Sequence[int],
    scale: Any = None,
    n_covariates: int = 0,
    batch_size: int | None = None,
    dtype: DTypeLike = "float32",
    prior: Prior | None = None,
    scaler: Scaler | None = None,
    feature_names: Sequence[str] | None = None,
) -> Model:
    """A model that calls these functions for its networks. It has no gradient, and cannot be saved.

    Both get NumPy arrays, on the calling thread, and may return any library's. They must treat each
    row on its own, as in eval mode.

    Args:
        encode: Takes x, shaped as `decode` gives it, and returns (mu, logvar). It may be None.
        decode: Takes z, and returns the likelihood's locations: means, logits or log means. After
            each family's come any of its other outputs that are not fixed, such as a logvar.
        likelihood: A family or its name, or a list of (number of columns, either).
        latent_dim: The number of latents, or their shape.
        scale: A fixed scale, or one for each feature.
        n_covariates: With any, both functions take a matrix of them as a second argument.
        batch_size: The most rows in one call; by default about half a million outputs' worth.
        dtype: Of the arrays that they get, and of the draws and the likelihood.
        prior: As in `VAE`, like `scaler` and `feature_names`.
    """
    for name, function in ("encode", encode or decode), ("decode", decode):
        if not callable(function):
            raise TypeError(f"{name} must be callable, not {type(function).__name__}")
    if np.dtype(dtype) not in (np.float32, np.float64):
        raise ValueError(f"dtype must be float32 or float64, got {dtype}")
    require_type(prior, "prior", Prior, type(None))
    latents = tuple(checks.count(size, "latent_dim") for size in np.ravel(latent_dim))
    m, c = math.prod(latents), checks.count(n_covariates, "n_covariates", 0)
    groups = with_scale(groups_of(likelihood), scale)
    decoder = _Network("decode", decode, latents, np.dtype(dtype))
    random, covariates = np.random.default_rng(0), [np.zeros((_PROBE_ROWS, c))] * bool(c)
    z = random.standard_normal((_PROBE_ROWS + 1, m))
    groups, outputs, shapes = _read(groups, decoder.probed(z, *covariates))
    for index in (index for index, (name, _) in enumerate(outputs) if name.startswith("logit")):
        _require_logits(decoder.arrays(far * z[1:], *covariates)[index] for far in _FAR_SCALES)
    d, width = sum(map(math.prod, shapes)), sum(math.prod(shape) for _, shape in outputs)
    batch = min(_MOST_ROWS, 1 << max(0, (_BATCH_CELLS // width).bit_length() - 1))
    batch = batch if batch_size is None else checks.count(batch_size, "batch_size", 1, _MOST_ROWS)
    shape = shapes[0] if len(shapes) == 1 else (d,)
    nodes = [
        Node("x", "input", (), {"width": d}, {"shape": np.array(shape)} if len(shape) > 1 else {})
    ]
    nodes += [Node("covariates", "covariates", (), {}, {"classes": np.zeros(c)})] * bool(c)

    def call(network: _Network, source: str) -> list[str]:
        ends = np.cumsum([0, *(math.prod(shape) for _, shape in network.outputs)]).tolist()
        attributes = {"function": network._replace(batch=batch), "rows": batch, "width": ends[-1]}
        inputs, names = (source, "covariates")[: 1 + bool(c)], []
        nodes.append(Node(network.name, "call", inputs, attributes, {"dtype": np.empty(0)}))
        for index in range(len(ends) - 1) if len(ends) > 2 else ():
            names.append(f"{network.name}.{index}")
            columns = np.arange(*ends[index : index + 2])
            nodes.append(Node(names[-1], "select", (network.name,), {}, {"columns": columns}))
        return names or [network.name]

    posterior = []
    if encode is not None:
        both = ("mu", latents), ("logvar", latents)
        encoder = _Network("encode", encode, shape, decoder.dtype, both)
        rows = random.integers(2, size=(len(z), d))  # every family has 0 and 1
        encoder.probed(rows, *covariates)
        posterior = call(encoder, "x")
    nodes.append(Node("z", "latent", tuple(posterior), {"width": m}, (prior or STANDARD)._fields()))
    terms = terms_of(nodes, groups, call(decoder._replace(outputs=outputs), "z"))
    nodes = plain.with_inputs([*frozen_nodes(nodes + terms, dtype)], None, scaler)
    return cls.of(nodes, feature_names)


def _read(groups: list[Group], arrays: list[Array]) -> tuple[list[Group], Any, Any]:
    """From a first call of `decode`: the whole groups, its outputs, and the shapes of x's parts."""
    names = [
        [family.location, *(key for key in family.extras if key not in given)]
        for _, family, given in groups
    ]
    names = [[_SPOKEN.get(name, name) for name in each] for each in names]
    _require_count("decode", arrays, [name for each in names for name in each])
    found, outputs, shapes = list[Group](), list[Any](), []
    for (columns, family, given), own in zip(groups, names, strict=True):
        location = arrays[len(outputs)]
        shape = cells = location.shape[1:] or (1,)
        require_one_span(family, shape)
        if family is Categorical:
            given = {"classes": shape[-1]} | given
            require_classes_last(location.shape, given["classes"])
            cells = (
                shape[:-1]
                if shape[-1] == given["classes"]
                else (math.prod(shape) // given["classes"],)
            )
        if location.shape[:1] != (_PROBE_ROWS,) or columns not in (0, math.prod(cells)):
            wanted = f"{_PROBE_ROWS} rows{f' of {columns} columns' * bool(columns)}"
            raise ValueError(
                f"`decode` must give {own[0]} for {wanted}, got shape {location.shape}"
            )
        found.append(Group(math.prod(cells), family, given))
        outputs += [(name, location.shape[1:]) for name in own]
        shapes.append(cells)
    return found, outputs, shapes


def _require_logits(batches: Iterable[Array]) -> None:
    """Raises if they stay in [0, 1] however far out z lies. A few must also reach an end."""
    least, most = 1.0, 0.0
    for batch in batches:
        least, most = min(least, batch.min()), max(most, batch.max())
        if least < -_SATURATED or most > 1 + _SATURATED:
            return
    if least < most and (batch[0].size >= _TELLING_CELLS or min(least, 1 - most) < _SATURATED):
        raise ValueError(
            "`decode` must give logits, and its values look like probabilities: "
            "leave out its last sigmoid or softmax"
        )


def _require_count(function: str, arrays: list[Array], names: list[str]) -> None:
    if len(arrays) != len(names):
        advice = "; `scale` fixes a scale" * (function == "decode" and "logvar" in names)
        raise ValueError(
            f"`{function}` must return {len(names)} arrays ({', '.join(names)}), "
            f"got {len(arrays)}{advice}"
        )
