"""Seeded tables whose truth is known."""

from functools import cache

import numpy as np
import pandas as pd

import vaeber
from vaeber import VAE, Dense, Encoder, Gaussian, ScaleHead, Scaler

QUICK = {"epochs": 60, "learning_rate": 0.01}


def sensors(n, noise=0.2, seed=0):
    random = np.random.default_rng(seed)
    return 20 + random.normal(size=(n, 1)) * [1, 2, -1, 1.5, 3] + noise * random.normal(size=(n, 5))


def orders(n=600, seed=0):
    """A hidden size drives every feature. The families alternate, so the model reorders them."""
    random = np.random.default_rng(seed)
    size, noise = random.normal(size=n), random.normal(size=(4, n))
    return pd.DataFrame(
        {
            "id": 1000 * seed + np.arange(n),
            "placed": pd.date_range("2024-01-01", periods=30)[np.arange(n) % 30].astype(str),
            "height": (170 + 10 * size + noise[0]).round(1),
            "box": np.array(["small", "medium", "large"])[np.digitize(size, [-0.5, 0.5])],
            "price": np.exp(3 + size + 0.1 * noise[1]).round(2),
            "express": size + 0.3 * noise[2] > 0,
            "items": random.poisson(np.exp(size)),
            "floor": np.digitize(size + 0.3 * noise[3], [-1, 0.5]) + 1,
            "weight": (70 + 5 * size + 0.5 * noise[3]).round(1),
            "note": [f"call {k}" for k in random.permutation(n)],
            "spare": np.nan,
        }
    )


def holed(rows, share, seed=0):
    gaps = np.random.default_rng(seed).random(rows.shape) < share
    return rows.mask(gaps) if hasattr(rows, "mask") else np.where(gaps, np.nan, rows)


@cache
def orders_model(gaps=0.0):
    return vaeber.fit(holed(orders(), gaps), validation=0.2, **QUICK).model


def linear_model(d=6, m=2, dtype=np.float64):
    """With the mean and covariance of its rows. Its encoder is useless, and its units differ."""
    random = np.random.default_rng(d)
    weight, bias, sigma = (
        random.normal(size=(m, d)),
        random.normal(size=d),
        random.uniform(0.2, 1, d),
    )
    units, blind = 10.0 ** random.integers(-2, 3, d), Dense(np.zeros((d, m), dtype))
    encoder = Encoder([], blind, ScaleHead(blind, "logvar"))
    model = VAE(
        encoder, [Dense(weight.astype(dtype), bias)], Gaussian(sigma), scaler=Scaler(3, units)
    )
    return model, 3 + bias * units, (weight.T @ weight + np.diag(sigma**2)) * np.outer(units, units)


def conditional(row, mean, covariance):
    """The mean and covariance of a normal row's NaN cells, given the others."""
    lost = np.isnan(row)
    gain = np.linalg.solve(covariance[~lost][:, ~lost], covariance[~lost][:, lost]).T
    spread = covariance[lost][:, lost] - gain @ covariance[~lost][:, lost]
    return mean[lost] + gain @ (row - mean)[~lost], spread
