"""Chooses the decoder's layers that run in int16, and rounds their weights.

csrc/ops/offsets.h runs them, and csrc/neural/doubts.h decides when a draw needs floats after all.
"""

import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from vaeber.backends import tables
from vaeber.backends.reach import reached
from vaeber.data import Array
from vaeber.model.graph import Graph, cost_of
from vaeber.model.ops import OPS, Node
from vaeber.model.ops.windows import CONVOLUTIONS, is_depthwise, pixels

_TAP_NORMS, _LARGEST_CELL = 2**16, 2**15 - 1
_MOST_DEPTH = 2**16
_FEWEST_CHANNELS, _FEWEST_DIRECTIONS, _LEAST_RANK = 16, 12, 2
# Rounding an input costs about as much as integers save on this many of its uses.
_USES_TO_BREAK_EVEN = 24
_PAIR_COST = 1500  # multiply-adds: what measuring and doubting a pair costs, in the same terms
_LEAST_SHARE = 0.25  # of the decoder's work, for the gain to repay the centre's passes
_SAFE_SCALE = 1e30


class Rounded(NamedTuple):
    couples: Array
    """Of int16, with the bits of float32: taps x padded channels / 2, by the outputs."""
    steps: Array
    """For each output."""
    balance: Array
    """For each input channel, and then its inverse. A weight is balance x integer x step."""
    table: Array


def chosen_layers(graph: Graph) -> set[str]:
    """Those that are faster in integers, and whose errors a backward pass can be trusted to weigh.

    Where a layer or those after it pass on few directions, one pass is too small a sample.
    """
    nodes, widths = graph.decoder_nodes, graph.widths
    varying, gains = reached(nodes, {"z"}), dict[str, int]()
    narrowness = defaultdict[str, float](float)  # 1 / the directions from a value to the outputs
    if graph.calls or not any(map(_suits, nodes)):
        return set()
    own = {n.name: np.inf if OPS[n.op].backward is None else _narrowness(n) for n in nodes}
    for node in reversed(nodes):
        for name in node.inputs:
            narrowness[name] = max(narrowness[name], narrowness[node.name] + own[node.name])
    for node in filter(_suits, nodes):
        source, wide = node.inputs[0], narrowness[node.name] * _FEWEST_DIRECTIONS <= 1
        spent = _USES_TO_BREAK_EVEN * widths[source] + _PAIR_COST
        gain = cost_of(node, widths[node.name]) - spent
        wide &= narrowness[source] < np.inf and own[node.name] * _LEAST_RANK <= 1
        if gain > spent and wide and source in varying:
            gains[node.name] = gain
    whole = sum(cost_of(node, widths[node.name]) for node in nodes)
    return set(gains) if sum(gains.values()) >= _LEAST_SHARE * whole else set()


def _narrowness(node: Node) -> float:
    """1 / the stable rank of a layer's balanced weights, which a convolution has in each window."""
    if not node.inputs or (node.op != "dense" and node.op not in CONVOLUTIONS):
        return 0
    *_, channels, outputs = (weight := node.tensors["weight"]).shape
    matrix = np.hstack(list(weight.reshape(-1, channels, outputs)), dtype=np.float64)
    matrix *= _inverse(_balance(np.abs(matrix)))[:, None]
    matrix *= _inverse(np.abs(matrix).sum(axis=0))
    top: Array = np.random.default_rng(0).standard_normal(len(matrix))
    for _ in range(8):  # the power method
        top = matrix @ (top / (np.linalg.norm(top) or 1) @ matrix)
    windows = 1 if node.op == "dense" else max(1, pixels(node, "in") * outputs / matrix.shape[1])
    return float(np.linalg.norm(top) / (np.vdot(matrix, matrix) or 1) / windows)


def _suits(node: Node) -> bool:
    if node.op != "dense" and node.op not in CONVOLUTIONS:
        return False
    *_, channels, outputs = (weight := node.tensors["weight"]).shape
    if node.op != "dense" and is_depthwise(weight.reshape(-1, channels, outputs)):
        return False
    return bool(min(channels, outputs) >= _FEWEST_CHANNELS and weight.size <= _MOST_DEPTH * outputs)


def rounded(weight: Array, links: Array, lanes: int) -> Rounded | None:
    """For weights of taps x channels x outputs, and each output pixel's taps. None where their
    sizes are too extreme for float32 to scale."""
    taps, channels, outputs = weight.shape
    balance = _balance(np.abs(weight).sum(axis=0, dtype=np.float64))
    # Arbitrary signs and sizes keep equal weights, or equal offsets, from erring alike.
    random = np.random.default_rng(0)
    balance *= random.choice([-1, 1], channels) * random.uniform(1, 1.05, channels)
    balanced = weight * _inverse(balance)[:, None]
    norms = np.sqrt(np.einsum("tco,tco->to", balanced, balanced))
    reach = (np.unique(links >= 0, axis=0) @ norms).max(axis=0)
    room = _TAP_NORMS - taps * math.sqrt(channels) / 2 - 1  # rounding can lengthen each tap
    steps = np.maximum(reach / room, np.abs(balanced).max(axis=(0, 1)) / _LARGEST_CELL)
    steps *= random.uniform(1, 1.005, outputs)
    scales = np.concatenate([abs(balance[balance != 0]), steps[steps > 0]])
    if not ((scales < _SAFE_SCALE) & (scales > 1 / _SAFE_SCALE)).all():
        return None
    half = tables.padded(channels, lanes) // 2
    whole = np.zeros((taps, 2 * half, outputs), np.int16)
    whole[:, :channels] = np.rint(balanced * _inverse(steps))
    couples = np.ascontiguousarray(whole.reshape(-1, 2, outputs).mT).view(np.float32)[..., 0]
    balances = np.pad([balance, _inverse(balance)], ((0, 0), (0, 2 * half - channels)))
    return Rounded(couples, steps, balances, tables.convolution_table(links, half, half))


def _balance(sizes: Array) -> Array:
    """Scales for the rows that even them out, as scales for the columns do those (Sinkhorn). So a
    unit whose values are tiny and whose weights are huge is rounded as finely as any other."""
    balance: Array = sizes.mean(axis=1)
    for _ in range(4):
        balance = sizes @ _inverse(_inverse(balance) @ sizes)
    return balance


def _inverse(scales: Array) -> Array:
    return np.divide(1, scales, out=np.zeros_like(scales), where=scales != 0)
