"""The tables of csrc/ops/convolution.h and gather.h. In a matrix of taps, -1 stands for none."""

from typing import Any

import numpy as np

from vaeber.data import Array


def padded(count: int, lanes: int) -> int:
    """Rounded up to whole vectors."""
    return -(-count // lanes) * lanes


def _joined(*parts: Any) -> Array:
    table = np.concatenate([np.ravel(part) for part in parts], dtype=np.int64)
    if table.max() >= 2**31:
        raise ValueError("a layer is too large for the native backend")
    return table.astype(np.int32)


def convolution_table(taps: Array, channels: int, depth: int) -> Array:
    """From the input pixel of each output pixel and tap. A tap has `depth` rows of weights."""
    pixel, tap = np.nonzero(taps >= 0)
    source = taps[pixel, tap]
    goes_on = (np.diff(pixel) == 0) & (np.diff(tap) == 1) & (np.diff(source) == 1)
    first = np.flatnonzero(np.r_[True, ~goes_on][: len(pixel)])
    segments = np.column_stack([source[first], tap[first], np.diff(first, append=len(pixel))])
    starts = np.searchsorted(pixel[first], np.arange(len(taps) + 1))
    return _joined(len(taps), starts, segments * [channels, depth, depth])


def reversed_taps(taps: Array, pixels: int) -> Array:
    """The output pixel of each input pixel and tap."""
    back, (pixel, tap) = np.full((pixels, taps.shape[1]), -1, np.int32), np.nonzero(taps >= 0)
    back[taps[pixel, tap], tap] = pixel
    return back


def gather_table(sources: Array, size: int = 1, second: int | None = None) -> Array:
    """From the first cells that each `size` outputs take. The second input starts at `second`."""
    none = sources < 0
    places = 2 * sources.astype(np.int64)
    if second is not None:
        places[sources >= second] += 1 - 2 * second
    steps, alike = np.diff(places, axis=0), (none[1:] == none[:-1]).all(axis=1)
    moves = alike & ((steps == 2 * size) | none[1:]).all(axis=1)
    repeats = alike & ((steps == 0) | none[1:]).all(axis=1) & (size == 1) & ~moves
    link = np.r_[0, moves + 2 * repeats]  # to the outputs before
    first = np.flatnonzero(
        (link == 0) | (np.r_[0, link[:-1]] > 0) & (np.diff(link, prepend=0) != 0)
    )
    taps = np.r_[0, (~none[first]).sum(axis=1).cumsum()]
    repeated = np.r_[np.r_[link, 0][first + 1] == 2, 0]
    runs = np.column_stack([np.r_[first, len(sources)] * size, taps, repeated])
    return _joined(len(first), runs.ravel(), places[first][~none[first]])


def scatter_table(sources: Array, size: int, first: int, count: int) -> Array:
    """A gather's backward pass, to `count` cells of its inputs from the `first` on."""
    outputs = np.arange(len(sources))[:, None, None] * size + np.arange(size)
    cells, outputs = np.broadcast_arrays(sources[..., None] + np.arange(size) - first, outputs)
    wanted = (sources[..., None] >= 0) & (cells >= 0) & (cells < count)
    order = np.argsort(cells[wanted], kind="stable")
    cells, outputs = cells[wanted][order], outputs[wanted][order]
    taps = np.searchsorted(cells, np.arange(count + 1))
    runs = np.column_stack([np.arange(count + 1), taps, np.zeros(count + 1, int)])
    if (most := np.diff(taps).max()) * count > 4 * (len(cells) + count):  # too uneven for a matrix
        return _joined(count, runs.ravel(), 2 * outputs)
    matrix = np.full((count, max(1, most)), -1)
    matrix[cells, np.arange(len(cells)) - taps[cells]] = outputs
    return gather_table(matrix)
