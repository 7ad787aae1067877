"""The paired difference of two models on the same rows and the same noise."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from vaeber.backends.protocol import Estimator, Flag
from vaeber.data import checks
from vaeber.data.nonfinite import warn_overflow
from vaeber.data.progress import progress_bar
from vaeber.data.result import Result
from vaeber.data.tables import Table
from vaeber.data.types import Array, BackendName, Floats, NanPolicy, Noise
from vaeber.estimate.rule import plan_draws
from vaeber.estimate.scoring import block_rows, model_tables
from vaeber.estimate.summary import Moments, monte_carlo_error, student_t
from vaeber.model import Gaussian, Scaler
from vaeber.model.frozen import require_type
from vaeber.vae import VAE

_DEFAULT_DRAWS = {"elbo": 64, "log_likelihood": 5000}


class Comparison(Result):
    """Nats per row. A positive difference favours `a`."""

    difference: float
    interval: tuple[float, float]
    """At least 95%, for the population that the rows come from. NaN for one row or one draw."""
    mc_error: float
    """Half the width of a 95% interval for these very rows, from the draws' noise alone."""
    standard_error: float
    a: float
    b: float
    difference_per_point: Floats
    binary: bool | None
    """Whether Bernoulli data held only 0 and 1. If not, the values are no log-probabilities."""
    metric: str
    estimator: str
    n: int
    n_missing: int
    n_samples: int

    def __repr__(self) -> str:
        low, high = self.interval
        return (
            f"Comparison(difference={self.difference:.7g}, interval=({low:.7g}, {high:.7g}), "
            f"a={self.a:.7g}, b={self.b:.7g}, metric={self.metric!r}, n={self.n})"
        )


def compare(
    a: VAE,
    b: VAE,
    x: Any,
    n_samples: int | None = None,
    seed: int = 0,
    *,
    metric: Literal["elbo", "log_likelihood"] = "elbo",
    noise: Noise = "sobol",
    replicates: int | None = None,
    nan_policy: NanPolicy = "raise",
    backend: BackendName = "auto",
    n_threads: int | None = None,
    check: bool = False,
    progress: bool = False,
) -> Comparison:
    """The mean of a's score less b's, in one pass over x. Arguments are as in `VAE.elbo`.

    `n_samples` defaults as in the method that `metric` names. Each model reads the columns that
    its own method would. Where the two would then disagree about a column, the call is refused.
    """
    default = _DEFAULT_DRAWS[checks.choice(metric, "metric", _DEFAULT_DRAWS)]
    _require_comparable(a, b)
    tables, b = _shared_tables(a, b, x), in_order_of(a, b)
    estimator: Estimator = "A" if max(a.prior.components, b.prior.components) > 1 else "B"
    estimator = estimator if metric == "elbo" else "importance"
    count = default if n_samples is None else n_samples
    wider = max(a, b, key=lambda model: model.latent_dim)
    draws = plan_draws(wider, estimator, count, seed, noise, replicates)
    scorings = [model._scoring(draws, nan_policy, backend, n_threads, check) for model in (a, b)]
    size = min(block_rows(model, draws.n_samples) for model in (a, b))

    parts, overflowed, binary = [], [], True
    totals, moments, buckets = np.zeros(2), Moments(0, 0.0, 0.0), np.zeros(())
    with progress_bar(progress, getattr(x, "shape", [None])[0], "rows") as advance:
        for first_row, table in tables:
            for start, block in table.blocks(size):
                left, right = (scoring.score(block, first_row + start) for scoring in scorings)
                flags = left.flags | right.flags
                kept = flags & int(Flag.MISSING) == 0
                overflowed.append(flags & int(Flag.OVERFLOW) != 0)
                binary = binary and not (flags[kept] & int(Flag.NOT_BINARY)).any()
                with np.errstate(all="ignore"):
                    parts.append(left.value - right.value)
                    totals += [left.value[kept].sum(), right.value[kept].sum()]
                    moments += Moments.of(parts[-1][kept])
                    buckets = buckets + (left.buckets - right.buckets)
                advance(len(block))
    lost = np.concatenate(overflowed)
    if lost.any():
        warn_overflow(int(lost.argmax()), int(lost.sum()))

    n, scored = len(lost), moments.count
    rows = scored if scored and (nan_policy == "omit" or scored == n) else math.nan
    difference, mc_error = moments.total / rows, monte_carlo_error(buckets, rows, estimator)
    standard_error = moments.standard_error if rows == scored else math.nan
    # The spread of rows misses the noise that equal rows share, so both errors count.
    half = math.hypot(student_t(scored - 1) * standard_error, mc_error)
    return Comparison(
        difference=difference,
        interval=(difference - half, difference + half),
        mc_error=mc_error,
        standard_error=standard_error,
        a=float(totals[0]) / rows,
        b=float(totals[1]) / rows,
        difference_per_point=np.concatenate(parts),
        binary=binary if a.is_bernoulli else None,
        metric=metric,
        estimator=estimator,
        n=n,
        n_missing=n - scored,
        n_samples=draws.n_samples,
    )


def _require_comparable(a: VAE, b: VAE) -> None:
    for name, model in ("a", a), ("b", b):
        require_type(model, name, VAE)
        if model.encoder is None:
            raise ValueError(f"{name} has no encoder, and compare needs one for each model")
    if a.n_features != b.n_features:
        raise ValueError(f"a has {a.n_features} features, but b has {b.n_features}")
    if a.is_bernoulli != b.is_bernoulli:
        raise ValueError("a Bernoulli model's probability and a Gaussian's density do not compare")
    if a.feature_names and b.feature_names and (odd := {*a.feature_names} - {*b.feature_names}):
        raise ValueError(f"a has the feature {min(odd)!r}, but b does not")


def _shared_tables(a: VAE, b: VAE, x: Any) -> Iterator[tuple[int, Table]]:
    """The tables of x in a's order, provided that both models take each column the same way."""
    unnamed = "a" if not a.feature_names else "b" if not b.feature_names else None
    names = a.feature_names or b.feature_names
    for first_row, table in model_tables(b if unnamed == "b" else a, x):
        if unnamed and names and table.names not in (None, names):
            raise ValueError(
                f"{unnamed} has no feature names and takes x's columns as they stand, but the "
                f"other model names them otherwise: give {unnamed} its feature_names, or put x's "
                "columns in the order of the other's"
            )
        if not unnamed and table.names is None and a.feature_names != b.feature_names:
            raise ValueError(
                "a and b have their features in different orders, so x needs named columns"
            )
        yield first_row, table


def in_order_of(a: VAE, b: VAE) -> VAE:
    """b with its features in a's order. A row's noise depends on the order of its values."""
    if not (a.feature_names and b.feature_names) or a.feature_names == b.feature_names:
        return b
    position = {name: index for index, name in enumerate(b.feature_names)}
    order = [position[name] for name in a.feature_names]

    def vector(values: Array) -> Array:
        return np.broadcast_to(values, b.n_features)[order]

    encoder = b.require_encoder()
    readers = ["encoder.0"] if encoder.hidden else ["encoder.mean", "encoder.scale"]
    writers = [f"decoder.{len(b.decoder) - 1}", "decoder.scale"]
    moved: dict[str, Array] = {}
    for name, layer in b.layers.items():
        if name in readers and layer.inputs:
            moved[f"{name}.weight"] = layer.weight[order]
        elif name in writers:
            moved |= {f"{name}.weight": layer.weight[:, order], f"{name}.bias": layer.bias[order]}
    twin = b.with_parameters(moved)
    fixed = getattr(b.likelihood, "scale", None)
    return replace(
        twin,
        likelihood=Gaussian(vector(fixed)) if isinstance(fixed, np.ndarray) else twin.likelihood,
        scaler=b.scaler and Scaler(vector(b.scaler.shift), vector(b.scaler.scale)),
        feature_names=a.feature_names,
        weight_logvar=None,
    )
