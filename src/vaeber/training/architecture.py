"""The model that training starts from: its shape, chosen to suit the data, and its weights."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from vaeber.data import Array, checks
from vaeber.model.families import FAMILIES, Bernoulli, Family, ScaleFamily
from vaeber.model.graph import require_model
from vaeber.model.layers import Dense, Encoder, ScaleHead, Scaler
from vaeber.model.prior import Prior
from vaeber.training.columns import Columns
from vaeber.training.recipe import Purpose, generator
from vaeber.vae import VAE

MIN_SCALE = 0.1
MAX_PARAMETERS = 2**31 - 1
_LEAKY_SLOPE = 0.01


class Architecture(NamedTuple):
    """The options of `fit` that describe a new model. None and "auto" leave the choice open."""

    latent_dim: Any
    hidden: Any
    likelihood: Any
    activation: Any
    output: Any
    scale: Any
    min_scale: Any
    init_std: Any
    scaler: Any
    prior: Any
    dtype: Any
    feature_names: Any

    def chosen(self) -> list[str]:
        """The names of the options that the caller set."""
        return [name for name, value in self._asdict().items() if not _is_open(value)]

    def completed(self, columns: Columns, paper: bool, binarize: bool) -> "Architecture":
        """Checked, and with every open choice made."""
        likelihood = checks.choice(self.likelihood, "likelihood", ("auto", *FAMILIES))
        scale_options = [key for key in self.chosen() if key in ("output", "scale", "min_scale")]
        if likelihood == "auto":
            likelihood = "bernoulli" if columns.binary or binarize else "gaussian"
        has_scale = issubclass(FAMILIES[likelihood], ScaleFamily)
        if scale_options and not has_scale:
            raise ValueError(f"{scale_options[0]} applies only with a likelihood like 'gaussian'")
        if self.min_scale is not None and not isinstance(self.scale, (str, type(None))):
            raise ValueError("min_scale is the floor of a learned scale, and this scale is fixed")
        defaults = _defaults(columns.rows.d, has_scale, paper)
        defaults["feature_names"] = columns.rows.names
        filled = self._replace(
            likelihood=likelihood,
            **{key: value for key, value in defaults.items() if getattr(self, key) is None},
        )
        widths = filled.hidden if np.iterable(filled.hidden) else [filled.hidden]
        if np.dtype(filled.dtype) not in (np.float32, np.float64):
            raise ValueError(f"dtype must be float32 or float64, got {np.dtype(filled.dtype)}")
        if filled.init_std is not None:
            checks.positive(filled.init_std, "init_std")
        return filled._replace(
            latent_dim=checks.count(filled.latent_dim, "latent_dim"),
            hidden=tuple(checks.count(width, "each width in hidden") for width in widths),
            scaler=filled._scaler(columns),
            dtype=np.dtype(filled.dtype).name,
        )

    def build(self, columns: Columns, paper: bool, seed: int) -> VAE:
        """A completed architecture with random weights."""
        d, m = columns.rows.d, self.latent_dim
        down, up = (d, *self.hidden), (m, *self.hidden[::-1])
        if 2 * sum(a * b for a, b in pairwise((*down, m))) > MAX_PARAMETERS:
            raise ValueError(f"hidden and latent_dim give over {MAX_PARAMETERS:,} parameters")
        random = generator(seed, Purpose.WEIGHTS)

        def dense(inputs: int, outputs: int, then: Any = "identity", gain: float = 1) -> Dense:
            sigma = self.init_std or gain * math.sqrt(2 / (inputs + outputs))
            weight = random.normal(0, sigma, (inputs, outputs)).astype(self.dtype)
            bias = random.normal(0, sigma, outputs) if paper else None
            return Dense(weight, bias, then, _LEAKY_SLOPE if then == "leaky_relu" else None)

        def stack(widths: Sequence[int]) -> list[Dense]:
            return [dense(a, b, self.activation) for a, b in pairwise(widths)]

        # Scale heads start almost flat, or one far-out row would overflow their exponential.
        spread = ScaleHead(dense(down[-1], m, gain=0.01), "logvar")
        encoder = Encoder(stack(down), dense(down[-1], m), spread)
        decoder = [*stack(up), dense(up[-1], d, self.output or "identity")]
        family: Any = FAMILIES[self.likelihood]
        scale = self.scale
        if isinstance(self.scale, str):
            kind = checks.choice(self.scale, "scale", ("feature", "head"))
            floor = checks.non_negative(self.min_scale, "min_scale")
            clip = (2 * math.log(floor) if floor else -math.inf, math.inf)
            layer = dense(up[-1] if kind == "head" else 0, d, gain=0.01)
            scale = ScaleHead(layer, "logvar", clip)
        likelihood = family() if scale is None else family(scale)
        model = VAE(encoder, decoder, likelihood, self.prior, self.scaler, self.feature_names)
        if self.output == "sigmoid" and not columns.within(model, 0, 1):
            raise ValueError(
                "a sigmoid mean needs x in [0, 1]: scale pixels first, as in x / 255, "
                "or pass output='identity'"
            )
        return model if paper else _centred(model, columns)

    def _scaler(self, columns: Columns) -> Scaler | None:
        if not isinstance(self.scaler, str):
            return self.scaler  # type: ignore[no-any-return]
        checks.choice(self.scaler, "scaler", ("auto",))
        unbounded = FAMILIES[self.likelihood].support == Family.support and self.output != "sigmoid"
        return Scaler(columns.mean, columns.spread) if unbounded else None


def _is_open(value: object) -> bool:
    return value is None or (isinstance(value, str) and value == "auto")


def _defaults(d: int, has_scale: bool, paper: bool) -> dict[str, Any]:
    defaults: dict[str, Any] = {
        "latent_dim": min(20, max(2, math.ceil(d / 2))),
        "hidden": min(500, max(64, 4 * d)),
        "activation": "tanh",
        "prior": Prior(),
        "dtype": "float32",
    }
    if has_scale:
        defaults |= {"output": "identity", "scale": "head", "min_scale": MIN_SCALE}
    if paper:
        defaults |= {"hidden": 500, "init_std": 0.01}
    if paper and has_scale:
        defaults |= {"hidden": 200, "output": "sigmoid", "scale": "head", "min_scale": 0.0}
    return defaults


def _centred(model: VAE, columns: Columns) -> VAE:
    """With output biases that already fit each column on its own."""
    scaler = model.scaler or Scaler()
    # A sigmoid mean takes a logit, as a Bernoulli does.
    family = Bernoulli if model.decoder[-1].activation == "sigmoid" else model.likelihood
    bias = family.first_bias(scaler.apply(columns.mean), columns.rows.n)
    biases: dict[str, Array] = {f"decoder.{len(model.decoder) - 1}.bias": bias}
    if isinstance(head := getattr(model.likelihood, "scale", None), ScaleHead):
        # A clipped output has no gradient, so it starts above the floor.
        logvar = 2 * np.log(columns.spread / scaler.scale)
        biases["decoder.scale.bias"] = np.maximum(logvar, head.clip[0] + 1)
    return model.with_parameters(biases)


def going_on_from(model: VAE, architecture: Architecture) -> VAE:
    """The model, once it is clear that no option asks for another one."""
    require_model(model, "model")
    same: dict[str, Any] = {"latent_dim": model.latent_dim, "likelihood": model.terms.name}
    if architecture.hidden is not None:
        same["hidden"] = [layer.outputs for layer in model.decoder[-2::-1]]
    for name in architecture.chosen():
        value = getattr(architecture, name)
        if name == "dtype":
            model = model.astype(value)
        elif name == "feature_names":
            model = model.changed(feature_names=value)
        elif name not in same or not np.array_equal(np.ravel(value), np.ravel(same[name])):
            raise ValueError(f"{name} describes a new model, so it cannot be set beside model=")
    return model
