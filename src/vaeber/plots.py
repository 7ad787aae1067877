"""Pictures of models and results (extra `plot`).

Each function draws on `ax`, or on a new figure unknown to pyplot, and returns the figure.
Those that show rows as images take their `shape`: (height, width), with any 1 or 3 channels before
or after. By default it is the model's own, or else square. `covariates` is as in `VAE.decode`,
or beside x as in `VAE.reconstruct`.
"""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from vaeber.data import Array, checks
from vaeber.data.extras import require
from vaeber.data.images import flattened
from vaeber.data.tables import tables
from vaeber.estimate.driver import given_covariates
from vaeber.estimate.results import ACTIVE_VARIANCE, Estimate, LogLikelihoodResult
from vaeber.linear.normal import ndtri
from vaeber.model.frozen import require_type
from vaeber.training.run import Run
from vaeber.vae import VAE

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

__all__ = [
    "convergence",
    "kl_per_latent",
    "manifold",
    "reconstructions",
    "samples",
    "training_curves",
]

Where: TypeAlias = "Axes | None"
_MAX_SIDE = 100  # images along one side of a picture
_CHART_INCHES = (6.4, 4.0)
_MOSAIC_INCHES = 7.0


def training_curves(runs: Run | Mapping[str, Run], *, ax: Where = None) -> "Figure":
    """The training and validation bounds against rows seen, of one run or of several by name."""
    named = runs if isinstance(runs, Mapping) else {"": runs}
    curves = []
    for index, (name, run) in enumerate(named.items()):
        require_type(run, "each run", Run)
        for part, style in (("train", "-"), ("validation", "--")):
            points = np.array([(r.rows_seen, getattr(r, f"{part}_bound")) for r in run.history])
            points = points.reshape(-1, 2)  # a run that diverged at once has no history
            points = points[(points[:, 0] > 0) & np.isfinite(points[:, 1])]
            if len(points):
                curves.append((points, style, f"C{index}", f"{name} {part}".strip()))
    if not curves:
        raise ValueError(
            "runs holds no bound to draw: training ended before its first record, or it was "
            "Monte Carlo EM without validation"
        )
    ax = _axes(ax)
    for points, style, colour, label in curves:
        ax.plot(*points.T, style, marker="." if len(points) < 30 else "", color=colour, label=label)
    ax.set(xscale="log", xlabel="training rows seen", ylabel="lower bound (nats per row)")
    ax.tick_params("x", which="minor", labelsize="x-small")
    for text in ax.legend().get_texts():
        text.set_parse_math(False)
    return _figure(ax)


def manifold(
    model: VAE, n: int = 20, *, covariates: Any = None, shape: Any = None, ax: Where = None
) -> "Figure":
    """A 2-latent decoder's means on an n x n grid of the prior's quantiles (the paper's Fig. 4).

    A mixture prior is stood in for by the normal with its mean and variance.
    """
    require_type(model, "model", VAE)
    if model.latent_dim != 2:
        raise ValueError(f"the manifold needs 2 latents, and the model has {model.latent_dim}")
    n = checks.count(n, "n", 1, _MAX_SIDE)
    means, logvars, _ = model.prior.tables(2, np.float64)
    mean = np.average(means, axis=0, weights=model.prior.weights)
    variance = np.average(np.exp(logvars) + (means - mean) ** 2, 0, model.prior.weights)
    across, up = mean[:, None] + np.sqrt(variance)[:, None] * ndtri((np.arange(n) + 0.5) / n)
    z = np.stack(np.meshgrid(across, up[::-1]), axis=-1).reshape(-1, 2)
    ax = _mosaic(model, model.decode(z, covariates=covariates), n, shape, ax)
    ticks = np.unique(np.linspace(0, n - 1, 5).round().astype(int))
    ax.set_xticks(ticks + 0.5, [f"{value:.2f}" for value in across[ticks]])
    ax.set_yticks(ticks + 0.5, [f"{value:.2f}" for value in up[ticks]])
    ax.set(xlabel="latent 0", ylabel="latent 1")
    return _figure(ax)


def samples(
    model: VAE,
    n: int = 100,
    seed: int = 0,
    *,
    mean: bool = True,
    covariates: Any = None,
    shape: Any = None,
    ax: Where = None,
) -> "Figure":
    """The decoder's means at n draws from the prior (Fig. 5), or without `mean`, draws of x."""
    require_type(model, "model", VAE)
    n = checks.count(n, "n", 1, _MAX_SIDE**2)
    rows = model.sample(n, seed, mean=mean, covariates=covariates)
    return _figure(_mosaic(model, rows, math.ceil(math.sqrt(n)), shape, ax))


def reconstructions(
    model: VAE, x: Any, n: int = 10, *, covariates: Any = None, shape: Any = None, ax: Where = None
) -> "Figure":
    """The first n rows of x, each above its reconstruction."""
    require_type(model, "model", VAE)
    n = checks.count(n, "n", 1, _MAX_SIDE)
    rows: Array = np.empty((0, model.n_features), bool)  # takes the type of what is added
    for _, table in tables(
        flattened(x, "x", model.row_shape), "x", model.n_features, model.feature_names, model.coding
    ):
        rows = np.vstack([rows, table.take(slice(0, min(table.n, n - len(rows))))])
        if len(rows) == n:
            break
    given = given_covariates(model, covariates)
    decoded = model.reconstruct(rows, covariates=given and given.whole()[: len(rows)])
    shown = model.input_steps.apply(rows) if model.input_steps else rows
    ax = _mosaic(model, np.vstack([shown, decoded]), len(rows), shape, ax)
    ax.set_yticks([1.5, 0.5], ["x", "decoded"])
    return _figure(ax)


def kl_per_latent(result: Estimate, *, ax: Where = None) -> "Figure":
    """Each latent's mean KL, largest first, from a result of `VAE.elbo`."""
    require_type(result, "result", Estimate)
    if result.kl_per_latent is None:
        raise ValueError("a mixture prior has no KL per latent")
    return latent_bars(result.kl_per_latent, result.mu_variance, "KL (nats per row)", ax)


def latent_bars(heights: Array, mu_variance: Array, label: str, ax: Where) -> "Figure":
    """Shared with the report, as `histogram` is."""
    order = np.argsort(-heights, kind="stable")
    active, ax = mu_variance[order] > ACTIVE_VARIANCE, _axes(ax)
    for chosen, name, colour in ((active, "active", "C0"), (~active, "collapsed", "C3")):
        bars = np.flatnonzero(chosen), heights[order][chosen]
        ax.bar(*bars, color=colour)
        # A collapsed latent's bar has no height to see, so every bar gets a marker.
        ax.plot(*bars, ".", color=colour, label=f"{name} ({chosen.sum()})", clip_on=False)
    ticks = np.arange(0, len(order), math.ceil(len(order) / 20))
    ax.set_xticks(ticks, order[ticks].astype(str), fontsize="small")
    ax.set(xlabel="latent, largest first", ylabel=label)
    ax.legend()
    return _figure(ax)


def histogram(edges: Array, counts: Array, ax: Where) -> "Figure":
    """The count's axis is logarithmic above 10, so that a single odd row shows."""
    ax = _axes(ax)
    ax.stairs(counts, edges, fill=True)
    ax.set_yscale("symlog", linthresh=10)
    ax.set(xlabel="ELBO of a row (nats)", ylabel="rows")
    return _figure(ax)


def convergence(result: LogLikelihoodResult, *, ax: Where = None) -> "Figure":
    """The estimate of `VAE.log_likelihood` against the number of draws, above the ELBO."""
    require_type(result, "result", LogLikelihoodResult)
    ax = _axes(ax)
    ax.plot(result.curve_draws, result.curve, "o-", color="C0", label="importance-weighted")
    ax.errorbar(result.n_samples, result.log_likelihood, result.mc_error, color="C0", capsize=4)
    ax.axhline(result.elbo, color="C1", linestyle="--", label="ELBO")
    ax.set_xlim(0.8, 1.25 * result.n_samples)  # which a curve at -inf would not set
    ax.set(xscale="log", xlabel="draws per row", ylabel="estimate of log p(x) (nats per row)")
    ax.legend()
    return _figure(ax)


def _axes(ax: Where, inches: tuple[float, float] = _CHART_INCHES) -> "Axes":
    if ax is not None:
        return ax
    figure: Figure = require("matplotlib.figure", "plot").Figure(inches, layout="constrained")
    return figure.add_subplot()


def _figure(ax: "Axes") -> "Figure":
    return ax.figure.figure  # the whole figure, also from within a subfigure


def _images(rows: Array, shape: Any) -> Array:
    """Rows x height x width x channels."""
    d = rows.shape[1]
    if shape is None and math.isqrt(d) ** 2 != d:
        raise ValueError(f"{d} features are no square image: pass shape=(height, width)")
    given = [math.isqrt(d)] * 2 if shape is None else np.ravel(shape)
    sides = [checks.count(side, "each side of shape") for side in given]
    sides += [1] * (len(sides) == 2)
    if len(sides) != 3 or math.prod(sides) != d or not {1, 3} & {sides[0], sides[2]}:
        raise ValueError(f"shape must be (height, width) of {d} pixels, got {shape}")
    images = rows.reshape(-1, *sides)
    return images if sides[2] in (1, 3) else np.moveaxis(images, 1, -1)


def _mosaic(model: VAE, rows: Array, columns: int, shape: Any, ax: Where) -> "Axes":
    """Shows rows as images, in reading order. Each is one unit of the axes wide and high."""
    lines = math.ceil(len(rows) / columns)
    tiles = np.full((lines * columns, model.n_features), np.nan)
    tiles[: len(rows)] = rows
    images = _images(tiles, model.row_shape if shape is None else shape)
    _, height, width, channels = images.shape
    grid = images.reshape(lines, columns, height, width, channels).swapaxes(1, 2)
    picture = grid.reshape(lines * height, columns * width, channels)
    if channels == 3:
        low, high = min(0, np.nanmin(picture)), max(1, np.nanmax(picture))
        picture = np.nan_to_num((picture - low) / (high - low), nan=1)
    picture = picture if channels == 3 else picture[..., 0]
    inch = _MOSAIC_INCHES / max(picture.shape)
    ax = _axes(ax, (inch * picture.shape[1] + 0.5, inch * picture.shape[0] + 0.5))
    image = ax.imshow(picture, "gray", aspect=height / width, extent=(0, columns, 0, lines))
    if model.terms.binary and model.scaler is None:
        image.set_clim(0, 1)
    ax.set(xticks=[], yticks=[])
    return ax
