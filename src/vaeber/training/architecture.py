"""The model that training starts from: its shape, chosen to suit the data, and its weights."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import numpy as np

from vaeber.data import Array, Names, checks
from vaeber.model import plain
from vaeber.model.families import FAMILIES, Bernoulli, Categorical, Family, ScaleFamily
from vaeber.model.frozen import positive_array
from vaeber.model.graph import require_model
from vaeber.model.layers import Dense, Encoder, ScaleHead, Scaler
from vaeber.model.likelihood import Group, covering, groups_of
from vaeber.model.ops import MAX_CLASSES
from vaeber.model.ops.node import require_fit
from vaeber.model.prior import Prior
from vaeber.training.columns import Columns
from vaeber.training.feeds import feeds_for
from vaeber.training.recipe import Purpose, generator
from vaeber.vae import VAE

MIN_SCALE, _LEAST_FLOOR = 0.1, 0.002
_MOST_TABLE_COLUMNS = 256  # past it, a scale that depends on z gains too much to give up
MAX_PARAMETERS = 2**31 - 1
_LEAKY_SLOPE = 0.01
_FIRST_BIASES = {"df": math.log(5), "dispersion": math.log(2), "inflation": -2.0}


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

    def family(self, columns: Columns, binarize: bool) -> Any:
        """The likelihood, which by default is one family for all columns."""
        if isinstance(self.likelihood, str):
            checks.choice(self.likelihood, "likelihood", ("auto", *FAMILIES))
        if _is_open(self.likelihood):
            return "bernoulli" if columns.binary or binarize else "gaussian"
        return self.likelihood

    def completed(
        self, columns: Columns, paper: bool, binarize: bool, tabular: bool
    ) -> "Architecture":
        """Checked, and with every open choice made. A `min_scale` of None is by resolution."""
        likelihood = self.family(columns, binarize)
        groups = covering(groups_of(likelihood), columns.d)
        scale_options = [key for key in self.chosen() if key in ("output", "scale", "min_scale")]
        has_scale = any(issubclass(group.family, ScaleFamily) for group in groups)
        if scale_options and not has_scale:
            raise ValueError(f"{scale_options[0]} applies only with a likelihood like 'gaussian'")
        if self.min_scale is not None and not isinstance(self.scale, (str, type(None))):
            raise ValueError("min_scale is the floor of a learned scale, and this scale is fixed")
        fixed = all("scale" in g.given for g in groups if issubclass(g.family, ScaleFamily))
        for key in {"scale", "min_scale"}.intersection(scale_options) if fixed else ():
            raise ValueError(f"{key} cannot be set beside a likelihood that has its own scale")
        defaults = _defaults(columns.d, has_scale, paper)
        tabular &= columns.d <= _MOST_TABLE_COLUMNS
        if has_scale and tabular:
            defaults |= {"scale": "feature", "min_scale": None}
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
            scaler=filled._scaler(columns, groups, tabular),
            dtype=np.dtype(filled.dtype).name,
        )

    def build(
        self,
        columns: Columns,
        paper: bool,
        seed: int,
        shape: tuple[int, ...],
        others: Names,
        gaps: bool,
    ) -> VAE:
        """A completed architecture with random weights, for rows of this shape, and covariates
        with these names. With `gaps`, it takes them by default."""
        groups, m = list(_with_classes(self.likelihood, columns)), self.latent_dim
        feeds, inputs = feeds_for(groups, columns, m, gaps)
        outputs = sum(group.columns * group.given.get("classes", 1) for group in groups)
        down, up = (inputs, *self.hidden), (m + columns.rows.d - columns.d, *self.hidden[::-1])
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

        def head(key: str, at: slice) -> Any:
            """Heads start almost flat, or one far-out row would overflow their exponential."""
            if key == "scale" and not isinstance(self.scale, str):
                return self.scale if len(groups) == 1 else _per_feature(self.scale, columns.d)[at]
            by_row = key == "inflation" or (key == "scale" and self.scale == "head")
            layer = dense(up[-1] * by_row, at.stop - at.start, gain=0.01)
            if key != "scale":
                return _biased(layer, _FIRST_BIASES[key])
            checks.choice(self.scale, "scale", ("feature", "head"))
            low = self._lowest_logvar(columns, scaler, at)
            if not paper:  # a clipped output has no gradient, so it starts above the floor
                spread = _units(columns, self.min_scale is None) / scaler.scale
                spread = np.where(columns.constant[: columns.d], np.fmin(spread, 1), spread)
                layer = _biased(layer, np.maximum(2 * np.log(spread[at]), low + 1))
            return ScaleHead(layer, "logvar", (low, math.inf))

        spread, scaler = ScaleHead(dense(down[-1], m, gain=0.01), "logvar"), self.scaler or Scaler()
        for key, vector in scaler._fields().items():
            require_fit(vector, (columns.d,), f"scaler {key}")
        encoder = Encoder(stack(down), dense(down[-1], m), spread)
        decoder = [*stack(up), dense(up[-1], outputs, self.output or "identity")]
        likelihood, biases, at = [], [], slice(0, 0)
        for count, family, given in groups:
            at = slice(at.stop, at.stop + count)
            learned = {key: head(key, at) for key in family.extras if key not in given}
            likelihood.append((count, family(**given, **learned)))
            if not paper:
                biases.append(self._first_biases(family, given, columns, at))
        decoder[-1] = decoder[-1] if paper else _biased(decoder[-1], np.concatenate(biases))
        nodes = plain.write(encoder, decoder, likelihood, self.prior, feeds)
        if len(shape) > 1:
            nodes[0] = nodes[0]._replace(tensors={"shape": positive_array(shape, "shape")})
        model = VAE.of(
            plain.with_inputs(nodes, None, self.scaler, columns.steps),
            self.feature_names,
            None,
            others,
        )
        if self.output == "sigmoid" and not columns.within(model, 0, 1):
            raise ValueError(
                "a sigmoid mean needs x in [0, 1]: scale pixels first, as in x / 255, "
                "or pass output='identity'"
            )
        return model

    def _lowest_logvar(self, columns: Columns, scaler: Scaler, at: slice) -> Any:
        """By default that of the error of rounding to each column's resolution, within limits."""
        if self.min_scale is not None:
            floor = checks.non_negative(self.min_scale, "min_scale")
            return 2 * math.log(floor) if floor else -math.inf
        units = _units(columns, True)
        shares = (columns.resolution / math.sqrt(12) / units).clip(_LEAST_FLOOR, MIN_SCALE)
        lows = 2 * np.log(shares * (units / scaler.scale))[at]
        return lows if np.ptp(lows) else float(lows[0])

    def _first_biases(self, family: type[Family], given: Any, columns: Columns, at: slice) -> Array:
        """Those that fit each column on its own. A value outside the support is refused later."""
        mean = (self.scaler or Scaler()).apply(columns.mean[: columns.d])[at].clip(*family.support)
        if family is Categorical:
            mean = columns.class_shares(range(at.start, at.stop), given["classes"])
        # A sigmoid mean takes a logit, as a Bernoulli does.
        return (Bernoulli if self.output == "sigmoid" else family).first_bias(mean, columns.rows.n)

    def _scaler(self, columns: Columns, groups: list[Group], tabular: bool) -> Scaler | None:
        if not isinstance(self.scaler, str):
            return self.scaler  # type: ignore[no-any-return]
        checks.choice(self.scaler, "scaler", ("auto",))
        kinds = [group.family.support == Family.support for group in groups]
        if not any(kinds) or self.output == "sigmoid":
            return None
        unbounded, d = np.repeat(kinds, [group.columns for group in groups]), columns.d
        return Scaler(
            np.where(unbounded, columns.mean[:d], 0),
            np.where(unbounded, _units(columns, tabular), 1),
        )


def _units(columns: Columns, tabular: bool) -> Array:
    """Each feature's spread. A table's constant gets a small one, so that any change stands out."""
    size = np.abs(columns.mean)
    small = np.maximum(np.where((size > 1e-300) & (size < 1), size, 1) / 100, 1e-9 * size)
    return np.where(columns.constant & tabular, small, columns.spread)[: columns.d]


def _with_classes(likelihood: Any, columns: Columns) -> Iterator[Group]:
    """The groups, where a categorical column has the classes up to its highest value."""
    first = 0
    for group in covering(groups_of(likelihood), columns.d):
        if group.family is Categorical and not group.given:
            highest = columns.ends[1, first : first + group.columns].clip(1, MAX_CLASSES - 1)
            for classes, run in groupby(highest.astype(int) + 1):
                yield Group(len(list(run)), Categorical, {"classes": int(classes)})
        else:
            yield group
        first += group.columns


def _per_feature(scale: Any, d: int) -> Array:
    require_fit(values := positive_array(scale, "scale"), (d,), "the likelihood's scale")
    return np.broadcast_to(values, d)


def _biased(layer: Dense, bias: Any) -> Dense:
    return Dense(layer.weight, np.broadcast_to(bias, layer.outputs), layer.activation, layer.alpha)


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


def going_on_from(model: VAE, architecture: Architecture) -> VAE:
    """The model, once it is clear that no option asks for another one."""
    require_model(model, "model")
    same: dict[str, Any] = {"latent_dim": model.latent_dim, "hidden": model.decoder_widths[-2::-1]}
    same["likelihood"] = [term.family.name for term in model.terms for _ in range(term.width)]
    for name in architecture.chosen():
        value = getattr(architecture, name)
        if name == "likelihood":
            groups = covering(groups_of(value), model.n_features)
            value = [not g.given and g.family.name for g in groups for _ in range(g.columns)]
        if name == "dtype":
            model = model.astype(value)
        elif name == "feature_names":
            model = model.changed(feature_names=value)
        elif name not in same or not np.array_equal(np.ravel(value), np.ravel(same[name])):
            raise ValueError(f"{name} describes a new model, so it cannot be set beside model=")
    return model
