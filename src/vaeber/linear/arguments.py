"""Checks the arguments of `Vaeber`. Callers of morie match on the texts of these errors."""

from typing import Any

import numpy as np

from vaeber.backends import sobol
from vaeber.backends.protocol import LinearModel
from vaeber.data import Floats, NanPolicy, Stream, checks
from vaeber.data.arrays import real_array, require_finite, widen
from vaeber.data.tables import Table, as_table

_MAX_WEIGHTS = 2**40


def linear_model(
    d: int,
    posterior: list[Table],
    decoder: Any,
    latent_dim: Any,
    n_samples: Any,
    decoder_scale: Any,
    skip: Any,
    stream: Stream,
) -> LinearModel:
    """The model for rows of d columns. `posterior` is empty under the default encoder."""
    m = checks.count(latent_dim, "latent_dim")
    m = posterior[0].d if posterior else m
    if checks.choice(stream, "stream", ("sobol", "interleaved")) == "sobol":
        if m > sobol.MAX_DIMENSIONS:
            raise ValueError(
                f"latent_dim must be at most {sobol.MAX_DIMENSIONS:,} on the Sobol' stream, got {m}"
            )
    elif m * max(m, d) > _MAX_WEIGHTS:
        raise ValueError(f"latent_dim is too large: {m}")
    weights, bias = (None, None) if decoder is None else _decoder(decoder, m, d)
    count = checks.count(n_samples, "n_samples", 1, checks.MAX_DRAWS)
    scale = checks.positive(decoder_scale, "decoder_scale")
    start = checks.count(skip, "skip", 0, checks.MAX_SKIP)
    return LinearModel(d, m, count, scale, start, stream, not posterior, weights, bias)


def posterior_tables(encoder: Any) -> list[Table]:
    """The encoder's mu and logvar."""
    rule = "encoder mu/logvar must be n-by-m"
    mu, logvar = (_matrix(encoder, "encoder", key, rule) for key in ("mu", "logvar"))
    if mu.shape != logvar.shape or not mu.d:
        rule = rule if mu.n == logvar.n else "encoder mu/logvar must have one row per observation"
        raise ValueError(f"{rule}: mu is {mu.n}-by-{mu.d} and logvar is {logvar.n}-by-{logvar.d}")
    return [mu, logvar]


def decoder_is_undefined(model: LinearModel, nan_policy: NanPolicy) -> bool:
    """Whether a non-finite weight spoils every row, which only "propagate" allows."""
    for name, values in (("decoder W", model.weights), ("decoder b", model.bias)):
        if values is not None and not np.isfinite(values).all():
            if nan_policy == "propagate":
                return True
            require_finite(values, name)
    return False


def _decoder(decoder: Any, m: int, d: int) -> tuple[Floats, Floats]:
    weights = _matrix(decoder, "decoder", "W", rule := "decoder W must be m-by-d")
    if weights.shape != (m, d):
        raise ValueError(f"{rule}, here {m}-by-{d}; got {weights.n}-by-{weights.d}")
    bias = widen(real_array(_entry(decoder, "decoder", "b"), "decoder b")).flatten()
    if len(bias) != d:
        raise ValueError(f"decoder b must have length d, here {d}; got {len(bias)}")
    matrix = np.ascontiguousarray(weights.whole(), np.float64)
    return matrix if matrix.flags.aligned else matrix.copy(), bias


def _matrix(holder: Any, name: str, key: str, rule: str) -> Table:
    value = _entry(holder, name, key)
    try:
        return as_table(value, f"{name} {key}")
    except ValueError as error:
        raise ValueError(f"{rule}: {error}") from None


def _entry(holder: Any, name: str, key: str) -> Any:
    try:
        return holder[key]
    except (KeyError, ValueError):
        raise ValueError(f"{name} has no {key!r} entry") from None
    except (TypeError, IndexError):
        kind = type(holder).__name__
        raise TypeError(f"{name} must be a mapping with a {key!r} entry, not {kind}") from None
