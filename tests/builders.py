"""Seeded random models and rows for the tests."""

from itertools import pairwise

import numpy as np

from vaeber import VAE, Bernoulli, Dense, Encoder, Gaussian, ScaleHead

LIKELIHOODS = ("bernoulli", "fixed", "fixed_per_feature", "learned_per_feature", "head")


def random_model(
    d=7,
    hidden=(5,),
    m=3,
    likelihood="bernoulli",
    *,
    activation="tanh",
    output="identity",
    kind="logvar",
    clip=(-np.inf, np.inf),
    dtype=np.float64,
    seed=0,
    **fields,
):
    random = np.random.default_rng(seed)

    def dense(inputs, outputs, activation="identity"):
        weight = random.normal(size=(inputs, outputs)) / np.sqrt(max(1, inputs))
        bias = 0.3 * random.normal(size=outputs)
        return Dense(weight.astype(dtype), bias, activation, alpha=0.3)

    def stack(*widths):
        return [dense(a, b, activation) for a, b in pairwise(widths)]

    top, bottom = (d, *hidden)[-1], (m, *hidden[::-1])[-1]
    encoder = Encoder(stack(d, *hidden), dense(top, m), ScaleHead(dense(top, m), kind, clip))
    decoder = [*stack(m, *hidden[::-1]), dense(bottom, d, output)]
    likelihoods = {
        "bernoulli": Bernoulli(),
        "fixed": Gaussian(0.8),
        "fixed_per_feature": Gaussian(random.uniform(0.5, 2, d)),
        "learned_per_feature": Gaussian(ScaleHead(dense(0, d), kind, clip)),
        "head": Gaussian(ScaleHead(dense(bottom, d), kind, clip)),
    }
    return VAE(encoder, decoder, likelihoods[likelihood], **fields)


def random_rows(model, n, seed=1):
    """Rows in the model's raw units: 0 and 1 under a Bernoulli likelihood, else normal."""
    rows = np.random.default_rng(seed).normal(size=(n, model.n_features))
    rows = (rows > 0).astype(float) if isinstance(model.likelihood, Bernoulli) else rows
    return model.scaler.invert(rows) if model.scaler else rows
