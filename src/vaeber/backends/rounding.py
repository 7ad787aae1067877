"""Chooses the decoder's layers that run in int16, and rounds their weights.

csrc/ops/offsets.h runs them, and csrc/neural/doubts.h decides when a draw needs floats after all.
"""

import math
from typing import NamedTuple

import numpy as np

from vaeber.backends import tables
from vaeber.backends.protocol import reached
from vaeber.data import Array
from vaeber.model.graph import Graph, cost_of
from vaeber.model.ops import OPS, Node
from vaeber.model.ops.windows import CONVOLUTIONS, is_depthwise

_TAP_NORMS, _LARGEST_CELL = 2**16, 2**15 - 1
_MOST_DEPTH = 2**16
_FEWEST_CHANNELS = 16
# Rounding an input costs about as much as integers save on this many of its uses.
_USES_TO_BREAK_EVEN = 24
_PAIR_COST = 1500  # multiply-adds: what measuring and doubting a pair costs, in the same terms
_LEAST_SHARE = 0.25  # of the decoder's work, for the gain to repay the centre's passes
_SAFE_SCALE = 1e30


class Rounded(NamedTuple):
    couples: Array
    """Of int16, with the bits of float32: half of the taps times channels, by the outputs."""
    steps: Array
    """For each output."""
    balance: Array
    """For each input channel, and then its inverse. A weight is balance x integer x step."""
    table: Array


def chosen_layers(graph: Graph) -> set[str]:
    """Those that are faster in integers. A backward pass must reach their inputs."""
    nodes, widths = graph.decoder_nodes, graph.widths
    varying, cut_off, gains = reached(nodes, {"z"}), set[str](), dict[str, int]()
    for node in reversed(nodes):
        if node.name in cut_off or OPS[node.op].backward is None:
            cut_off.update(node.inputs)
    for node in nodes:
        if _suits(node) and node.inputs[0] in varying - cut_off:
            spent = _USES_TO_BREAK_EVEN * widths[node.inputs[0]] + _PAIR_COST
            if (gain := cost_of(node, widths[node.name]) - spent) > spent:
                gains[node.name] = gain
    whole = sum(cost_of(node, widths[node.name]) for node in nodes)
    return set(gains) if sum(gains.values()) >= _LEAST_SHARE * whole else set()


def _suits(node: Node) -> bool:
    if node.op != "dense" and node.op not in CONVOLUTIONS:
        return False
    *_, channels, outputs = (weight := node.tensors["weight"]).shape
    if node.op != "dense" and (channels % 2 or is_depthwise(weight.reshape(-1, channels, outputs))):
        return False
    return min(channels, outputs) >= _FEWEST_CHANNELS and weight.size <= _MOST_DEPTH * outputs


def rounded(weight: Array, links: Array) -> Rounded | None:
    """For weights of taps x channels x outputs, and each output pixel's taps. None where their
    sizes are too extreme for float32 to scale."""
    taps, channels, outputs = weight.shape
    balance = _balance(np.abs(weight).sum(axis=0, dtype=np.float64))
    balance *= np.random.default_rng(0).choice([-1, 1], channels)  # for the offsets' sketch
    balanced = weight * _inverse(balance)[:, None]
    norms = np.sqrt(np.einsum("tco,tco->to", balanced, balanced))
    reach = (np.unique(links >= 0, axis=0) @ norms).max(axis=0)
    room = _TAP_NORMS - taps * math.sqrt(channels) / 2 - 1  # rounding can lengthen each tap
    steps = np.maximum(reach / room, np.abs(balanced).max(axis=(0, 1)) / _LARGEST_CELL)
    scales = np.concatenate([abs(balance[balance != 0]), steps[steps > 0]])
    if not ((scales < _SAFE_SCALE) & (scales > 1 / _SAFE_SCALE)).all():
        return None
    half = -(-channels // 2)
    whole = np.zeros((taps, 2 * half, outputs), np.int16)
    whole[:, :channels] = np.rint(balanced * _inverse(steps))
    couples = np.ascontiguousarray(whole.reshape(-1, 2, outputs).mT).view(np.float32)[..., 0]
    balances = np.stack([balance, _inverse(balance)])
    return Rounded(couples, steps, balances, tables.convolution_table(links, half, half))


def _balance(sizes: Array) -> Array:
    """Scales for the rows that even them out, as scales for the columns do those (Sinkhorn). So a
    unit whose values are tiny and whose weights are huge is rounded as finely as any other."""
    balance = sizes.mean(axis=1)
    for _ in range(4):
        balance = sizes @ _inverse(_inverse(balance) @ sizes)
    return balance


def _inverse(scales: Array) -> Array:
    return np.divide(1, scales, out=np.zeros_like(scales), where=scales != 0)
