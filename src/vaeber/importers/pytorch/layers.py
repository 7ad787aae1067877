"""The rules of the operators that join cells: layers, norms, sums and pooling."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from vaeber.data import Array
from vaeber.importers.paths import batch_norm
from vaeber.importers.pytorch.sheet import Cells, Sheet, UnsupportedError
from vaeber.model.ops import Node
from vaeber.model.ops.windows import AXES, taps


class Layers:
    call: Any
    output: Any
    """The operator that is being read, and its first result."""

    def __init__(self, sheet: Sheet, cells: Callable[..., Cells], numbers: Callable[..., Array]):
        self.sheet, self._traced, self.numbers = sheet, cells, numbers

    def _cells(self, value: Any) -> Cells:
        return value if isinstance(value, Cells) else self._traced(value)

    def _dense(self, cells: Cells, weight: Array, bias: Array | None = None) -> Cells:
        """On the last axis. Where a row has several runs of that, it is a 1 x 1 convolution."""
        tensors = {"weight": weight, "bias": np.zeros(weight.shape[1]) if bias is None else bias}

        def make(runs: int) -> Any:
            if runs == 1:
                return "dense", {}, tensors
            return "conv", _window((1, runs), (1, runs)), tensors | {"weight": weight[None, None]}

        return self.sheet.layer(cells, weight.shape[1], make)

    def _rule_addmm(self, a: Any) -> Cells:
        left, right = a.get("mat1", a["self"]), a["mat2"]
        if self.sheet.is_constant(cells := self._cells(left)):
            product = self._dense(self._cells(right.T), a.get("alpha", 1) * self.numbers(left).T)
            product = product.moved(np.transpose)
        elif "mat1" in a and a["self"].shape == right.shape[1:] and a["alpha"] == a["beta"] == 1:
            return self._dense(cells, self.numbers(right), self.numbers(a["self"]))
        else:
            product = self._dense(cells, a.get("alpha", 1) * self.numbers(right))
        if "mat1" not in a:
            return product
        return self.sheet.binary(
            "add", product, self.sheet.affine(self._cells(a["self"]), a["beta"])
        )

    def _rule_bmm(self, a: Any) -> Cells:
        weights = self.numbers(a["mat2"])
        if (weights != weights[0]).any():
            raise UnsupportedError("with several matrices")
        return self._dense(self._cells(a["self"]), weights[0])

    def _rule_convolution(self, a: Any) -> Cells:
        weight, groups = self.numbers(a["weight"]), a["groups"]
        if weight.ndim > 4:
            raise UnsupportedError("in three dimensions")
        weight = weight.reshape(groups, -1, weight.shape[1], *_pair(weight.shape[2:], 1))
        weight = weight.transpose(0, 3, 4, *((1, 2) if a["transposed"] else (2, 1)))
        # Groups are the blocks on the diagonal of one weight.
        whole = np.einsum("gyxio,gh->yxgiho", weight, np.eye(groups))
        whole = whole.reshape(*weight.shape[1:3], groups * weight.shape[3], -1)
        bias = np.zeros(whole.shape[3]) if a["bias"] is None else self.numbers(a["bias"])
        op, axes = "conv_transpose" if a["transposed"] else "conv", a["weight"].ndim - 2
        return self._windows(op, a["input"], a, axes, weight=whole, bias=bias)

    def _rule_max_pool(self, a: Any) -> Cells:
        return self._windows("max_pool", a["self"], a, 2)

    def _rule_avg_pool2d(self, a: Any) -> Cells:
        """The divisor varies near the edges, so it is read off an image of ones."""
        sums = self._windows("sum_pool", a["self"], a, 2)
        value, ones = self.sheet.values[-1], a["self"].new_ones(1, *a["self"].shape[-2:]).double()
        others = a.get("options", [value for key, value in a.items() if key != "self"])
        counts = (taps(Node("", "sum_pool", (), value.attributes)) >= 0).sum(axis=1)
        means = self.numbers(self.call(ones, *others))[0]
        return self.sheet.affine(sums, means / counts.reshape(means.shape))

    def _rule_adaptive_avg_pool2d(self, a: Any) -> Cells:
        kernel, rest = np.divmod(a["self"].shape[-2:], a["output_size"])
        if rest.any():
            raise UnsupportedError("with uneven windows")
        return self._rule_avg_pool2d(
            a | {"kernel_size": kernel.tolist(), "options": [a["output_size"]]}
        )

    def _windows(self, op: str, images: Any, a: Any, axes: int, **tensors: Array) -> Cells:
        before, after = (_pair(tensor.shape[-axes:], 1) for tensor in (images, self.output))

        def both(key: str, default: Sequence[int], flat: int = 1) -> tuple[int, ...]:
            return _pair(np.broadcast_to(a.get(key) or default, axes).tolist(), flat)

        stride = both("stride", a.get("kernel_size", [1]))
        attributes = _window(before, after, stride, both("dilation", [1]), both("padding", [0], 0))
        if not tensors:
            attributes |= {
                f"kernel_{x}": n for x, n in zip(AXES, both("kernel_size", [1]), strict=True)
            }

        def make(runs: int) -> Any:
            if runs > 1:
                raise UnsupportedError("on several images of a row")
            return op, attributes, tensors

        cells = self._cells(images).moved(lambda part: np.moveaxis(part, -axes - 1, -1))
        outer, (channels, *sides) = images.shape[: -axes - 1], self.output.shape[-axes - 1 :]
        cells = cells.moved(lambda part: part.reshape(*outer, -1))
        result = self.sheet.layer(cells, channels * math.prod(sides), make)
        return result.moved(
            lambda part: np.moveaxis(part.reshape(*outer, *sides, channels), -1, -axes - 1)
        )

    def _rule_batch_norm(self, a: Any) -> Cells:
        cells, shape = self._cells(a["input"]), (-1, *[1] * (a["input"].ndim - 2))
        epsilon = a.get("eps", a.get("epsilon"))
        if a.get("training"):  # instance norm, whose rows lie along the channels
            try:
                cells = self.sheet.grouped(
                    "normalize", cells, [0, *range(2, len(shape) + 1)], epsilon=epsilon
                )
            except UnsupportedError:
                raise UnsupportedError("that uses its batch's statistics") from None
            return self._scaled(cells, a, shape)
        mean, variance = self.numbers(a["running_mean"]), self.numbers(a["running_var"])
        gain, shift = (None if a[k] is None else self.numbers(a[k]) for k in ("weight", "bias"))
        norm = batch_norm(self.sheet.label, mean, variance, gain, shift, epsilon)
        return self.sheet.affine(
            cells, *(vector.reshape(shape) for vector in norm.tensors.values())
        )

    def _rule_layer_norm(self, a: Any) -> Cells:
        axes = range(-len(a["normalized_shape"]), 0)
        cells = self.sheet.grouped("normalize", self._cells(a["input"]), axes, epsilon=a["eps"])
        return self._scaled(cells, a, a["normalized_shape"])

    def _rule_group_norm(self, a: Any) -> Cells:
        cells = self._cells(a["input"]).moved(lambda part: part.reshape(a["N"], a["group"], -1))
        cells = self.sheet.grouped("normalize", cells, [2], epsilon=a["eps"])
        return self._scaled(cells.moved(lambda part: part.reshape(a["N"], a["C"], -1)), a, (-1, 1))

    def _scaled(self, cells: Cells, a: Any, shape: Sequence[int]) -> Cells:
        gain, shift = (
            none if a[key] is None else self.numbers(a[key]).reshape(shape)
            for key, none in (("weight", 1), ("bias", 0))
        )
        return self.sheet.affine(cells, gain, shift)

    def _axes(self, a: Any) -> list[int]:
        given = [a["dim"]] if isinstance(a.get("dim"), int) else a.get("dim")
        return list(given or range(a["self"].ndim))

    def _rule_sum(self, a: Any, cells: Cells | None = None) -> Cells:
        return self.sheet.grouped("sum", cells or self._cells(a["self"]), self._axes(a))

    def _rule_mean(self, a: Any, cells: Cells | None = None) -> Cells:
        return self.sheet.affine(self._rule_sum(a, cells), self.output.numel() / a["self"].numel())

    def _rule_var(self, a: Any) -> Cells:
        offsets = self.sheet.binary(
            "add", self._cells(a["self"]), self.sheet.affine(self._rule_mean(a), -1)
        )
        count = a["self"].numel() / self.output.numel()
        count -= 1 if a.get("correction") is None else a["correction"]
        return self.sheet.affine(
            self._rule_sum(a, self.sheet.function("square", offsets)), 1 / count
        )

    def _rule_std(self, a: Any) -> Cells:
        return self.sheet.function("sqrt", self._rule_var(a))

    def _rule_norm(self, a: Any) -> Cells:
        order = a.get("ord", a.get("p"))
        if order not in (1, 2, None):
            raise UnsupportedError(f"of order {order}")
        sizes = self.sheet.function("abs" if order == 1 else "square", self._cells(a["self"]))
        total = self._rule_sum(a, sizes)
        return total if order == 1 else self.sheet.function("sqrt", total)

    def _rule_log_softmax(self, a: Any) -> Cells:
        return self.sheet.grouped("log_softmax", self._cells(a["self"]), self._axes(a))

    def _rule_softmax(self, a: Any) -> Cells:
        return self.sheet.function("exp", self._rule_log_softmax(a))

    def _rule_logsumexp(self, a: Any) -> Cells:
        axes = [axis % a["self"].ndim for axis in self._axes(a)]
        first = tuple(slice(1 if axis in axes else None) for axis in range(a["self"].ndim))
        lowered = self.sheet.affine(self._rule_log_softmax(a)[first], -1)
        return self.sheet.binary("add", self._cells(a["self"])[first], lowered)


def _pair(values: Sequence[int], flat: int) -> tuple[int, ...]:
    """A sequence is an image of height 1."""
    return tuple(map(int, (flat, *values)[-2:]))


def _window(*pairs: Sequence[int]) -> dict[str, int]:
    keys, given = (
        ("in", "out", "stride", "dilation", "pad"),
        (*pairs, *[(1, 1), (1, 1), (0, 0)][len(pairs) - 2 :]),
    )
    return {
        f"{key}_{axis}": n
        for key, pair in zip(keys, given, strict=True)
        for axis, n in zip(AXES, pair, strict=True)
    }
