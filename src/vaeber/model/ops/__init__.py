"""The table of what each op takes, gives and computes."""

import inspect
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from vaeber.data import Array, checks
from vaeber.model.column_steps import ColumnSteps
from vaeber.model.ops.elementwise import ELEMENTWISE, Dual
from vaeber.model.ops.groups import GROUP_OPS
from vaeber.model.ops.node import Node, Op, require_fit, size_of
from vaeber.model.ops.windows import WINDOW_OPS

__all__ = ["MAX_CLASSES", "OPS", "Node", "input_widths", "width_of"]

MAX_CLASSES = 2**20
_UNSCALED = {"shift": 0, "scale": 1}


def _same_width(node: Node, width: int, *others: int) -> int:
    checks.non_negative(node.attributes.get("alpha", 0), f"{node.name} alpha")
    for key, vector in node.tensors.items():
        require_fit(vector, (width,), f"{'scaler' if node.name == 'x' else node.name} {key}")
    if others not in ((), (width,)):
        raise ValueError(f"{node.name} cannot join {width} values with {others[0]}")
    return width


def _stated_width(node: Node, *posterior: int) -> int:
    width = checks.count(node.attributes["width"], f"the width of {node.name}")
    for name, given in zip(node.inputs, posterior, strict=True):
        if given != width:
            raise ValueError(f"{name} gives {given} outputs, but there are {width} latents")
    shape = node.tensors.get("shape", np.array([width]))
    if not _whole(shape, 1, width) or shape.prod() != width:
        raise ValueError(f"the shape of {node.name} must hold its {width} values")
    return width


def _whole(vector: Array, least: int, most: int) -> bool:
    within = (vector % 1 == 0) & (vector >= least) & (vector <= most)
    return vector.ndim == 1 and bool(vector.size and within.all())


def _covariates_width(node: Node) -> int:
    if not _whole(node.tensors["classes"], 0, MAX_CLASSES):
        raise ValueError(f"each covariate must have from 0 to {MAX_CLASSES:,} classes")
    shift, scale = (node.tensors.get(key, default) for key, default in _UNSCALED.items())
    width = _same_width(node, len(node.tensors["classes"]))
    if np.any(scale <= 0) or np.any(node.tensors["classes"] * ((shift != 0) | (scale != 1))):
        raise ValueError("a covariate's scale must be positive, and a label has none")
    return width


def _clip_width(node: Node, width: int) -> int:
    if not node.attributes["low"] < node.attributes["high"]:
        raise ValueError(f"{node.name} must be (low, high) with low < high")
    return width


def _dense_width(node: Node, width: int = 0) -> int:
    weight, bias = node.tensors["weight"], node.tensors["bias"]
    if weight.ndim != 2 or bias.shape != weight.shape[1:] or not bias.size:
        raise ValueError(f"{node.name} has a weight of {weight.shape} and a bias of {bias.shape}")
    if len(weight) != width:
        raise ValueError(
            f"{node.name} takes {len(weight)} inputs, but {' '.join(node.inputs) or 'nothing'} "
            f"gives {width}; check the order of the layers and their layout"
        )
    return len(bias)


def _select_width(node: Node, *widths: int) -> int:
    if not _whole(node.tensors["columns"], -1, sum(widths) - 1):
        raise ValueError(f"{node.name} must select some of the {sum(widths)} outputs before it")
    return len(node.tensors["columns"])


def _select(node: Node, *inputs: Array) -> Array:
    joined = np.hstack([*inputs, np.zeros_like(inputs[0][:, :1])])
    return joined[:, node.tensors["columns"].astype(np.intp)]


def _select_back(node: Node, delta: Array, *inputs: Array) -> list[Array]:
    ends = np.cumsum([part.shape[1] for part in inputs])
    joined = np.zeros((len(delta), ends[-1] + 1), delta.dtype)
    np.add.at(joined.T, node.tensors["columns"].astype(np.intp), delta.T)
    return np.split(joined, ends, axis=1)[:-1]


def _call_width(node: Node, *widths: int) -> int:
    if not callable(node.attributes["function"]):
        raise ValueError(f"{node.name} needs a function")
    size_of(node, "rows")
    return size_of(node, "width")


def _prelu_slope(node: Node, u: Array) -> Array:
    return np.where(u > 0, 1, node.tensors["slope"]).astype(u.dtype)


def _elementwise(function: Callable[..., Dual]) -> Op:
    return Op(
        _clip_width if function is ELEMENTWISE["clip"] else _same_width,
        attributes=list(inspect.signature(function).parameters)[1:],
        forward=lambda node, u: function(u, **node.attributes)[0],
        backward=lambda node, delta, u: [delta * function(u, **node.attributes)[1]],
    )


OPS = {
    "input": Op(_stated_width, [0], ["width"], optional=["shape"]),
    "divide": Op(_same_width, attributes=["scale"]),
    "binarize": Op(_same_width, attributes=["binarize"]),
    "columns": Op(
        lambda n, width: ColumnSteps(**n.tensors).check(width), constants=ColumnSteps._fields
    ),
    "standardize": Op(_same_width, constants=["shift", "scale"]),
    # A covariate with classes is a label from 0 up; one with none is any number, and may be
    # standardised as x is.
    "covariates": Op(_covariates_width, [0], constants=["classes"], optional=["shift", "scale"]),
    "total": Op(lambda node: 1, [0]),
    # For each column of x, 1 in a gap and else 0. A model that has it takes gaps by default.
    "missing": Op(_stated_width, [0], ["width"]),
    "latent": Op(_stated_width, [0, 2], ["width"], constants=["mean", "sigma", "weights"]),
    "dense": Op(
        _dense_width,
        [0, 1],
        parameters=["weight", "bias"],
        forward=lambda node, u: u @ node.tensors["weight"] + node.tensors["bias"],
        backward=lambda node, d, u: [d @ node.tensors["weight"].T, u.T @ d, d.sum(axis=0)],
    ),
    "affine": Op(
        _same_width,
        constants=["gain", "shift"],
        forward=lambda node, u: (u * node.tensors["gain"] + node.tensors["shift"]).astype(u.dtype),
        backward=lambda node, delta, u: [(delta * node.tensors["gain"]).astype(u.dtype)],
    ),
    "floor": Op(
        _same_width,
        constants=["low"],
        forward=lambda node, u: np.maximum(u, node.tensors["low"].astype(u.dtype)),
        backward=lambda node, delta, u: [delta * (u >= node.tensors["low"].astype(u.dtype))],
    ),
    "prelu": Op(
        _same_width,
        constants=["slope"],
        forward=lambda node, u: u * _prelu_slope(node, u),
        backward=lambda node, delta, u: [delta * _prelu_slope(node, u)],
    ),
    "add": Op(_same_width, [2], forward=lambda _, u, v: u + v, backward=lambda _, d, u, v: [d, d]),
    "multiply": Op(
        _same_width, [2], forward=lambda _, u, v: u * v, backward=lambda _, d, u, v: [d * v, d * u]
    ),
    # Columns of the inputs side by side, where -1 gives a zero.
    "select": Op(_select_width, [1, 2], (), (), ["columns"], _select, _select_back),
    # The caller's own network, on up to `rows` at once. Its empty parameter states the dtype.
    "call": Op(
        _call_width,
        [1, 2],
        ["function", "rows", "width"],
        ["dtype"],
        forward=lambda node, *inputs: node.attributes["function"](*inputs),
    ),
    **WINDOW_OPS,
    **GROUP_OPS,
    **{name: _elementwise(function) for name, function in ELEMENTWISE.items()},
}


def width_of(node: Node, widths: Mapping[str, int]) -> int:
    """The width of a node that may read the nodes in `widths`. Raises for any fault in it."""
    if node.op not in OPS:
        raise ValueError(f"{node.name} has the unknown op {node.op!r:.40}")
    op = OPS[node.op]
    tensors = [*op.parameters, *op.constants, *(key for key in op.optional if key in node.tensors)]
    for given, wanted in (node.attributes, op.attributes), (node.tensors, tensors):
        if set(given) != set(wanted):
            raise ValueError(f"{node.name} must have {sorted(wanted)}, not {sorted(given)!r:.80}")
    return op.width(node, *input_widths(node, op.n_inputs, widths))


def input_widths(node: Node, counts: Sequence[int], widths: Mapping[str, int]) -> list[int]:
    if len(node.inputs) not in counts:
        raise ValueError(f"{node.name} cannot take {len(node.inputs)} inputs")
    for name in (name for name in node.inputs if name not in widths):
        raise ValueError(f"{node.name} reads {name!r:.40}, which is no earlier node of its network")
    return [widths[name] for name in node.inputs]
