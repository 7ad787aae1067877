"""Convolutions and pooling. A row is an image, channels last; a sequence is an image of height 1.

Tap k of a window joins input i and output o where i = o stride + k dilation - padding, or for a
transposed convolution where o = i stride + k dilation - padding. A tap outside the image is none.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from vaeber.data import Array
from vaeber.model.ops.node import MAX_CELLS, Node, Op, size_of

AXES = ("height", "width")
_WINDOW = [f"{key}_{axis}" for key in ("in", "out", "stride", "dilation", "pad") for axis in AXES]
_MOST_TAPS = 2**26  # of all of a node's output pixels together


def pixels(node: Node, side: str) -> int:
    """Of the "in" or the "out" image."""
    return math.prod(size_of(node, f"{side}_{axis}") for axis in AXES)


def kernel_shape(node: Node) -> Sequence[int]:
    if node.tensors:
        return node.tensors["weight"].shape[:2]
    return [size_of(node, f"kernel_{axis}") for axis in AXES]


def taps(node: Node) -> Array:
    """For each output pixel and each tap of the kernel, the input pixel, or -1."""
    along = []
    for axis, length in zip(AXES, kernel_shape(node), strict=True):
        size, count, stride, dilation, pad = (
            int(node.attributes[key]) for key in _WINDOW if key.endswith(axis)
        )
        outputs, reach = np.arange(count)[:, None], np.arange(length) * dilation - pad
        if node.op == "conv_transpose":
            inputs, rest = np.divmod(outputs - reach, stride)
        else:
            inputs, rest = outputs * stride + reach, np.zeros(())
        along.append(np.where((rest == 0) & (inputs >= 0) & (inputs < size), inputs, -1))
    y, x = along[0][:, None, :, None], along[1][None, :, None, :]
    both = np.where((y < 0) | (x < 0), -1, y * size + x)
    return both.reshape(pixels(node, "out"), -1)


def is_depthwise(weight: Array) -> bool:
    """Whether each channel, of taps x inputs x outputs, reads only itself."""
    square = weight.shape[1] == weight.shape[2] > 1
    return square and bool(np.count_nonzero(weight) == np.count_nonzero(weight.diagonal(0, 1, 2)))


def _width(node: Node, width: int) -> int:
    for key in node.attributes:
        size_of(node, key, -MAX_CELLS if key.startswith("pad") else 1)
    channels, rest = divmod(width, pixels(node, "in"))
    if rest:
        raise ValueError(f"{node.name} takes {pixels(node, 'in')} pixels, but gets {width} values")
    if node.tensors:
        weight, bias = node.tensors["weight"], node.tensors["bias"]
        if weight.shape[2:] != (channels, *bias.shape) or bias.ndim != 1 or not weight.size:
            raise ValueError(
                f"{node.name} gets {channels} channels, but has a weight of {weight.shape} and a "
                f"bias of {bias.shape}"
            )
        channels = len(bias)
    if pixels(node, "out") * math.prod(kernel_shape(node)) > _MOST_TAPS:
        raise ValueError(f"{node.name} may have up to {_MOST_TAPS:,} output pixels times taps")
    return pixels(node, "out") * channels


def _links(node: Node) -> Iterator[tuple[Array, Array]]:
    """For each tap, the output pixels that have it, and their input pixels."""
    for inputs in taps(node).T:
        yield np.flatnonzero(inputs >= 0), inputs[inputs >= 0]


def _matrices(node: Node) -> Array:
    weight = node.tensors["weight"]
    return weight.reshape(-1, *weight.shape[2:])


def _convolve(node: Node, u: Array) -> Array:
    image = u.reshape(len(u), pixels(node, "in"), -1)
    result = np.tile(node.tensors["bias"], (len(u), pixels(node, "out"), 1))
    for (outputs, inputs), matrix in zip(_links(node), _matrices(node), strict=True):
        result[:, outputs] += image[:, inputs] @ matrix
    return result.reshape(len(u), -1)


def _convolve_back(node: Node, delta: Array, u: Array) -> list[Array]:
    image = delta.reshape(len(u), pixels(node, "out"), -1)
    result = np.zeros_like(u, order="C").reshape(len(u), pixels(node, "in"), -1)
    for (outputs, inputs), matrix in zip(_links(node), _matrices(node), strict=True):
        result[:, inputs] += image[:, outputs] @ matrix.T
    return [result.reshape(u.shape)]


def _pooling(join: np.ufunc, empty: float) -> Op:
    def forward(node: Node, u: Array) -> Array:
        image = u.reshape(len(u), pixels(node, "in"), -1)
        result = np.full((len(u), pixels(node, "out"), image.shape[2]), empty, u.dtype)
        for outputs, inputs in _links(node):
            result[:, outputs] = join(result[:, outputs], image[:, inputs])
        return result.reshape(len(u), -1)

    return Op(_width, attributes=[*_WINDOW, "kernel_height", "kernel_width"], forward=forward)


CONVOLUTIONS = ("conv", "conv_transpose")
"""Their weight is kernel height x kernel width x input channels x output channels."""

WINDOW_OPS = {
    **dict.fromkeys(
        CONVOLUTIONS, Op(_width, (1,), _WINDOW, ["weight", "bias"], (), _convolve, _convolve_back)
    ),
    "sum_pool": _pooling(np.add, 0),
    "max_pool": _pooling(np.maximum, -np.inf),
}
