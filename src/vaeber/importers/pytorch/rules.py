"""What each of PyTorch's operators computes. A rule takes the call's arguments by their names."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from vaeber.data import Array
from vaeber.importers.pytorch import draws
from vaeber.importers.pytorch.layers import Layers
from vaeber.importers.pytorch.sheet import Cells, UnsupportedError
from vaeber.model.ops import MAX_CLASSES

_PLAIN = ("tanh", "relu", "sigmoid", "silu", "exp", "log", "log1p", "sqrt", "reciprocal", "abs")
_ALIASES = {"hardtanh": "clamp", "clamp_min": "clamp", "clamp_max": "clamp", "copy": "to_copy"}
_ALIASES |= {"true_divide": "div", "safe_softmax": "softmax", "index": "index_select"}
_ALIASES |= {"max_pool2d_with_indices": "max_pool", "mm": "addmm", "linalg_vector_norm": "norm"}
_ALIASES |= {"batch_norm_legit_no_training": "batch_norm", "batch_norm_legit": "batch_norm"}
_ALIASES |= {"cudnn_batch_norm": "batch_norm", "randn": "normal", "randn_like": "normal"}


class Rules(Layers):
    """Here are those of single cells and of labels. `a` has the call's arguments."""

    def knows(self, name: str) -> bool:
        return name in _PLAIN or hasattr(self, f"_rule_{_ALIASES.get(name, name)}")

    def apply(self, name: str, call: Any, arguments: dict[str, Any], output: Any) -> Cells:
        self.call, self.output = call, output
        if name in _PLAIN:
            return self._function(name, arguments["self"])
        rule: Callable[..., Cells] = getattr(self, f"_rule_{_ALIASES.get(name, name)}")
        return rule(arguments)

    def _rule_normal(self, a: Any) -> Cells:
        noise = draws.fresh_noise(self.sheet, tuple(self.output.shape))
        return self._join("add", self._join("multiply", noise, a.get("std", 1)), a.get("mean", 0))

    def _function(self, op: str, u: Any, **attributes: float) -> Cells:
        return self.sheet.function(op, self._cells(u), **attributes)

    def _join(self, op: str, u: Any, v: Any) -> Cells:
        """Each is a tensor, a number, or cells that a rule has made."""
        cells = self._cells(u), self._cells(v)
        for noise, other, given in (*cells, v), (*cells[::-1], u):
            if not draws.is_noise(self.sheet, noise):
                continue
            if isinstance(given, Cells) and not self.sheet.is_constant(given):
                raise UnsupportedError("of noise, other than in mu + sigma * noise")
            known = isinstance(given, Cells)
            numbers = self.sheet.numbers(given.columns) if known else self.numbers(given, False)
            return draws.with_noise(
                self.sheet, op, noise, other, numbers, self.numbers(self.output, False)
            )
        return self.sheet.binary(op, *cells)

    def _times(self, u: Any, factor: float) -> Any:
        return u if factor == 1 else self._join("multiply", u, factor)

    def _rule_add(self, a: Any) -> Cells:
        return self._join("add", a["self"], self._times(a["other"], a["alpha"]))

    def _rule_sub(self, a: Any) -> Cells:
        return self._rule_add(a | {"alpha": -a["alpha"]})

    def _rule_rsub(self, a: Any) -> Cells:
        return self._rule_sub(a | {"self": a["other"], "other": a["self"]})

    def _rule_neg(self, a: Any) -> Cells:
        return self._join("multiply", a["self"], -1)

    def _rule_mul(self, a: Any) -> Cells:
        return self._join("multiply", a["self"], a["other"])

    def _rule_div(self, a: Any) -> Cells:
        if a.get("rounding_mode"):
            raise UnsupportedError("with rounding")
        if self.sheet.is_constant(divisor := self._cells(a["other"])):
            return self._join("multiply", a["self"], 1 / self.numbers(a["other"]))
        return self._join("multiply", a["self"], self._function("reciprocal", divisor))

    def _rule_addcmul(self, a: Any) -> Cells:
        product = self._join("multiply", a["tensor1"], a["tensor2"])
        return self._join("add", a["self"], self._times(product, a["value"]))

    def _rule_pow(self, a: Any) -> Cells:
        if self.sheet.is_constant(u := self._cells(a["self"])):
            return self._function(
                "exp", self._join("multiply", a["exponent"], np.log(self.numbers(a["self"])))
            )
        power = self._number(a["exponent"])
        if power < 0:
            return self._function("reciprocal", self._rule_pow(a | {"exponent": -power}))
        if power in (0.5, 1, 2):
            return u if power == 1 else self._function("square" if power == 2 else "sqrt", u)
        if power in (3, 4):
            return self._join("multiply", u, self._rule_pow(a | {"exponent": power - 1}))
        if not power % 1:
            raise UnsupportedError(f"with the exponent {power:g}")
        return self._function("exp", self.sheet.affine(self._function("log", u), power))

    def _rule_rsqrt(self, a: Any) -> Cells:
        return self._rule_pow(a | {"exponent": -0.5})

    def _rule_leaky_relu(self, a: Any) -> Cells:
        if a["negative_slope"] < 0:
            return self._rule_prelu_kernel(a | {"weight": a["negative_slope"]})
        return self._function("leaky_relu", a["self"], alpha=float(a["negative_slope"]))

    def _rule_prelu_kernel(self, a: Any) -> Cells:
        slope = self.numbers(a["weight"])
        return self.sheet.with_constants("prelu", self._cells(a["self"]), slope=slope)

    def _rule_elu(self, a: Any) -> Cells:
        rate = a["input_scale"]
        elu = self._function("elu", self._times(a["self"], rate), alpha=float(a["alpha"] * rate))
        return self.sheet.affine(elu, a["scale"] / rate)

    def _rule_celu(self, a: Any) -> Cells:
        return self._rule_elu(a | {"scale": 1, "input_scale": 1 / a["alpha"]})

    def _rule_gelu(self, a: Any) -> Cells:
        return self._function("gelu_tanh" if a["approximate"] == "tanh" else "gelu", a["self"])

    def _rule_softplus(self, a: Any) -> Cells:
        if a["threshold"] < 15:
            raise UnsupportedError("with a threshold of its own")
        return self.sheet.affine(
            self._function("softplus", self._times(a["self"], a["beta"])), 1 / a["beta"]
        )

    def _rule_log_sigmoid_forward(self, a: Any) -> Cells:
        return self._rule_softplus(a | {"beta": -1, "threshold": math.inf})

    def _rule_mish(self, a: Any) -> Cells:
        gate = self._function("tanh", self._function("softplus", a["self"]))
        return self._join("multiply", a["self"], gate)

    def _rule_hardsigmoid(self, a: Any) -> Cells:
        return self._function(
            "clip", self.sheet.affine(self._cells(a["self"]), 1 / 6, 0.5), low=0.0, high=1.0
        )

    def _rule_hardswish(self, a: Any) -> Cells:
        return self._join("multiply", a["self"], self._rule_hardsigmoid(a))

    def _rule_glu(self, a: Any) -> Cells:
        value, gate = a["self"].chunk(2, a["dim"])
        return self._join("multiply", value, self._function("sigmoid", gate))

    def _rule_clamp(self, a: Any) -> Cells:
        low, high = (a.get(key, a.get(f"{key}_val")) for key in ("min", "max"))
        low = -math.inf if low is None else self._number(low)
        high = math.inf if high is None else self._number(high)
        return self._function("clip", a["self"], low=low, high=high)

    def _rule_maximum(self, a: Any, limit: str = "min") -> Cells:
        u, end = sorted(
            (a["self"], a["other"]), key=lambda v: self.sheet.is_constant(self._cells(v))
        )
        return self._rule_clamp({"self": u, limit: end})

    def _rule_minimum(self, a: Any) -> Cells:
        return self._rule_maximum(a, "max")

    def _rule_eq(self, a: Any) -> Cells:
        return self._function("is_zero", self._rule_sub(a | {"alpha": 1}))

    def _rule_to_copy(self, a: Any) -> Cells:
        """From floats to whole numbers, which labels are already."""
        if "bool" in str(self.output.dtype):
            raise UnsupportedError("to booleans")
        cells = self._labels(a.get("src", a["self"]), MAX_CLASSES)
        return cells.moved(lambda part: np.broadcast_to(part, self.output.shape))

    def _rule_scatter(self, a: Any) -> Cells:
        """A one-hot code."""
        axis, before = a["dim"], self.numbers(a["self"])
        if a["index"].shape[axis] != 1 or a.get("reduce"):
            raise UnsupportedError("of several labels")
        ones = self._one_hot(a["index"].squeeze(axis), before.shape[axis])
        ones = ones.moved(lambda part: np.moveaxis(part, -1, axis))
        return self.sheet.affine(ones, self._number(a.get("value", a.get("src"))) - before, before)

    def _rule_embedding(self, a: Any) -> Cells:
        table = self.numbers(a["weight"])
        return self._dense(self._one_hot(a["indices"], len(table)), table.reshape(len(table), -1))

    def _rule_index_select(self, a: Any) -> Cells:
        index, *others = a.get("indices") or [a["index"]]
        if others or a.get("dim") or "bool" in str(index.dtype):
            raise UnsupportedError("by computed places")
        return self._rule_embedding({"weight": a["self"], "indices": index})

    def _rule_index_put(self, a: Any) -> Cells:
        """A one-hot code, as in code[arange(n), labels] = 1."""
        rows, labels = a["indices"]
        if not np.array_equal(self.numbers(rows), np.arange(len(a["self"]))) or a["accumulate"]:
            raise UnsupportedError("by computed places")
        return self._rule_scatter(a | {"dim": 1, "index": labels[:, None], "value": a["values"]})

    def _labels(self, tensor: Any, classes: int) -> Cells:
        cells = self._cells(tensor)
        if any(value.op not in ("x", "covariates") for value in self.sheet.owners(cells.columns)):
            raise UnsupportedError("of a computed value, as a whole number")
        for column in np.unique(cells.columns).tolist():
            self.sheet.classes[column] = min(classes, self.sheet.classes.get(column, classes))
        return cells

    def _one_hot(self, labels: Any, classes: int) -> Cells:
        cells = self._labels(labels, classes)
        return self._function(
            "is_zero", self.sheet.affine(cells[..., None], 1, -np.arange(classes))
        )

    def _number(self, value: Any) -> float:
        numbers: Array = self.numbers(value)
        if numbers.min() != numbers.max():
            raise UnsupportedError("with values that differ between columns")
        return float(numbers.min())
