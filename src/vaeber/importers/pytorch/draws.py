"""Follows standard normal noise until it makes z = mu + sigma * noise.

Noise has a column for each cell, whose operand is the sigma that it has been multiplied by.
"""

import numpy as np

from vaeber.data import Array
from vaeber.importers.pytorch.sheet import Cells, Sheet, UnsupportedError, broadcast


def fresh_noise(sheet: Sheet, shape: tuple[int, ...]) -> Cells:
    ones = np.ones(shape)
    return _noise(sheet, sheet.constant(ones), ones, sheet.firsts[-1] + np.arange(ones.size))


def is_noise(sheet: Sheet, cells: Cells) -> bool:
    return any(value.op == "noise" for value in sheet.owners(cells.columns))


def with_noise(
    sheet: Sheet, op: str, noise: Cells, other: Cells, numbers: Array, z: Array
) -> Cells:
    """The sum or product of noise and another tensor, which holds these numbers. A sum gives z."""
    noise, other = broadcast(noise, other)
    value, *more = sheet.owners(noise.columns)
    if more or is_noise(sheet, other):
        raise UnsupportedError("of several noises")
    if any("z" in source.reads for source in sheet.owners(other.columns)):
        raise UnsupportedError("that draws a second layer of latents")
    places = noise.columns - value.first
    sigma, sizes, draws = (v[places] for v in (value.operands[0], *value.tensors.values()))
    if op == "multiply":
        product = sheet.binary(op, Cells(sigma, noise.rows), other)
        return _noise(sheet, product, sizes * numbers, draws)
    if sheet.is_constant(other):
        if numbers.any():
            raise UnsupportedError("of noise, other than in mu + sigma * noise")
        return noise
    if ((noise.rows >= 0) & (noise.rows != other.rows)).any() or other.rows.min() < 0:
        raise UnsupportedError("across rows")
    values = [np.broadcast_to(each, places.shape).ravel() for each in (numbers, sizes, z)]
    return _draw(sheet, other.moved(np.ravel), sigma.ravel(), draws.ravel(), values).moved(
        lambda part: part.reshape(places.shape)
    )


def _noise(sheet: Sheet, sigma: Cells, sizes: Array, draws: Array) -> Cells:
    operands, shape = [sigma.columns.ravel()], sigma.columns.shape
    value = sheet.add("noise", sizes.size, operands, sizes=sizes.ravel(), draws=draws.ravel())
    return Cells(value.first + np.arange(sizes.size).reshape(shape), sigma.rows)


def _draw(sheet: Sheet, mu: Cells, sigma: Array, draws: Array, values: list[Array]) -> Cells:
    """A row may have several copies of each latent, as for an importance-weighted bound."""
    _, firsts, latent = np.unique(mu.columns, return_index=True, return_inverse=True)
    latent, firsts = np.argsort(np.argsort(firsts))[latent], np.sort(firsts)
    m, order = len(firsts), np.lexsort([latent, mu.rows])
    copies = len(order) // (sheet.n * m)
    even = np.arange(len(order)) // max(1, copies)
    if (
        not np.array_equal((mu.rows * m + latent)[order], even)
        or (sigma != sigma[firsts][latent]).any()
    ):
        raise UnsupportedError("of a mean that is computed otherwise in each row, as in a loop")
    cells = order.reshape(sheet.n, m, copies)
    if (np.diff(np.sort(draws[cells], axis=1), axis=1) == 0).any():
        raise UnsupportedError("of noise that latents share")
    rows = np.empty_like(mu.rows)
    rows[cells] = mu.rows[cells] + sheet.n * np.arange(copies)
    seen = dict(zip(("mu", "sigma", "z"), (each[cells[..., 0]] for each in values), strict=True))
    value = sheet.add("z", m, [mu.columns[firsts], sigma[firsts]], **seen)
    return Cells(value.first + latent, rows)
