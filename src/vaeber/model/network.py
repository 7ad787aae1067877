"""A whole model's parts, checked to fit together, and the flat order of its parameters."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from types import MappingProxyType
from typing import Any, Self

import numpy as np

from vaeber.data.bad_rows import Flag
from vaeber.data.types import Array
from vaeber.model.distributions import Bernoulli, Gaussian, Prior, Scaler
from vaeber.model.frozen import Frozen, frozen_array, require_type
from vaeber.model.layers import Dense, Encoder, ScaleHead, as_layers


@dataclass(frozen=True, eq=False, repr=False)
class Network(Frozen):
    """The fields of a `VAE`."""

    encoder: Encoder | None
    decoder: Sequence[Dense]
    likelihood: Bernoulli | Gaussian
    prior: Prior = field(default_factory=Prior)
    scaler: Scaler | None = None
    feature_names: Sequence[str] | None = None
    weight_logvar: Array | None = None
    """Under full variational Bayes, the posterior logvar of each decoder parameter, flat."""

    def __post_init__(self) -> None:
        require_type(self.encoder, "encoder", Encoder, type(None))
        require_type(self.likelihood, "likelihood", Bernoulli, Gaussian)
        require_type(self.prior, "prior", Prior)
        require_type(self.scaler, "scaler", Scaler, type(None))
        self._set(decoder=as_layers(self.decoder, "the decoder's layers"))
        if not self.decoder or not self.latent_dim:
            raise ValueError("decoder needs at least one layer, and at least one latent")
        if self.is_bernoulli and self.decoder[-1].activation != "identity":
            raise ValueError("a Bernoulli decoder must end in logits: drop its last activation")
        self._check_layers()
        self._check_vectors()
        if self.feature_names is not None:
            self._set(feature_names=self._clean_names(self.feature_names))
        if self.weight_logvar is not None:
            logvar = frozen_array(self.weight_logvar, "weight_logvar", self.dtype)
            size = self.n_parameters - self.n_encoder_parameters
            if logvar.shape != (size,):
                raise ValueError(f"weight_logvar must have shape ({size},), got {logvar.shape}")
            self._set(weight_logvar=logvar)

    @property
    def latent_dim(self) -> int:
        return self.decoder[0].inputs

    @property
    def n_features(self) -> int:
        return self.decoder[-1].outputs

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self.decoder[0].weight.dtype)

    @property
    def is_bernoulli(self) -> bool:
        return isinstance(self.likelihood, Bernoulli)

    @property
    def decoder_scale_head(self) -> ScaleHead | None:
        scale = getattr(self.likelihood, "scale", None)
        return scale if isinstance(scale, ScaleHead) else None

    @cached_property
    def fixed_logvar(self) -> Array | None:
        """The logvar of each feature under a Gaussian likelihood without a scale head."""
        scale = getattr(self.likelihood, "scale", None)
        if not isinstance(scale, np.ndarray):
            return None
        return np.broadcast_to(2 * np.log(scale), self.n_features).astype(self.dtype)

    @cached_property
    def log_constant(self) -> float:
        """The part of log p(x | z) that is the same for all rows, with the scaler's Jacobian."""
        if self.is_bernoulli:
            return 0.0
        scale = np.broadcast_to(self.scaler.scale if self.scaler else 1.0, self.n_features)
        return float(-np.log(scale).sum()) - self.n_features * math.log(2 * math.pi) / 2

    @cached_property
    def layers(self) -> Mapping[str, Dense]:
        """Every layer by name, in the order of the flat parameter vector."""
        layers: dict[str, Dense] = {}
        if self.encoder is not None:
            layers |= {f"encoder.{i}": layer for i, layer in enumerate(self.encoder.hidden)}
            layers |= {"encoder.mean": self.encoder.mean, "encoder.scale": self.encoder.scale.layer}
        layers |= {f"decoder.{i}": layer for i, layer in enumerate(self.decoder)}
        if self.decoder_scale_head is not None:
            layers["decoder.scale"] = self.decoder_scale_head.layer
        return MappingProxyType(layers)

    @cached_property
    def n_parameters(self) -> int:
        return sum(layer.n_parameters for layer in self.layers.values())

    @cached_property
    def n_encoder_parameters(self) -> int:
        """Where the decoder starts in the flat vector."""
        named = self.layers.items()
        return sum(layer.n_parameters for name, layer in named if name.startswith("encoder"))

    @property
    def parameters(self) -> dict[str, Array]:
        """Read-only weights (inputs x outputs) and biases, as "decoder.0.weight" and so on."""
        return {
            f"{name}.{part}": getattr(layer, part)
            for name, layer in self.layers.items()
            for part in ("weight", "bias")
        }

    def require_encoder(self) -> Encoder:
        if self.encoder is None:
            raise ValueError(
                "this model has no encoder: pass mu and logvar, or estimate log p(x) with "
                "vaeber.annealed_log_likelihood, which needs none"
            )
        return self.encoder

    def screen(self, x: Array) -> Array:
        flags = np.zeros(len(x), np.uint8)
        if self.is_bernoulli:
            p = self._scaled(x)
            flags[((p != 0) & (p != 1)).any(axis=1)] = Flag.FRACTIONAL
            flags[((p < 0) | (p > 1)).any(axis=1)] = Flag.OUTSIDE
        flags[~np.isfinite(x).all(axis=1)] = Flag.MISSING
        return flags

    @np.errstate(over="ignore")
    def _scaled(self, x: Array) -> Array:
        return (self.scaler.apply(x) if self.scaler else x).astype(self.dtype)

    def require_support(self, x: Array, name: str, first_row: int) -> None:
        """Raises for the first cell that a Bernoulli likelihood cannot have."""
        p = self._scaled(x)
        for row, column in np.argwhere((p < 0) | (p > 1)) if self.is_bernoulli else ():
            after = " after the model's scaler" if self.scaler else ""
            raise ValueError(
                f"{name} holds {x[row, column]} at row {first_row + row}, column {column}, but a "
                f"Bernoulli likelihood needs values in [0, 1]{after}; scale pixels first, as in "
                "x / 255, or read them with `scale=255`"
            )

    @cached_property
    def cache(self) -> dict[str, Any]:
        return {}

    def flatten(self) -> Array:
        """All parameters in one new vector."""
        return np.concatenate([array.ravel() for array in self.parameters.values()])

    def unflatten(self, vector: Array) -> dict[str, Array]:
        """Views of a flat vector, named and shaped like `parameters`."""
        parameters = self.parameters
        pieces = np.split(vector, np.cumsum([array.size for array in parameters.values()])[:-1])
        return {
            name: piece.reshape(array.shape)
            for (name, array), piece in zip(parameters.items(), pieces, strict=True)
        }

    def with_parameters(self, parameters: Mapping[str, Any]) -> Self:
        """A model like this one with the named parameters replaced."""
        merged = self.parameters
        for name, values in parameters.items():
            if name not in merged:
                raise ValueError(f"this model has no parameter {name!r}")
            array = frozen_array(values, name, self.dtype)
            if array.shape != merged[name].shape:
                raise ValueError(f"{name} must have shape {merged[name].shape}, got {array.shape}")
            merged[name] = array
        return replace(self, **self._parts_holding(merged))

    def astype(self, dtype: Any) -> Self:
        """This model in float32 or float64."""
        if np.dtype(dtype) not in (np.float32, np.float64):
            raise ValueError(f"dtype must be float32 or float64, got {dtype}")
        cast = {name: frozen_array(array, name, dtype) for name, array in self.parameters.items()}
        return replace(self, **self._parts_holding(cast))

    def viewing(self, vector: Array) -> "Network":
        """A network whose parameters are live, unchecked views of a flat vector."""
        return Network(**self._fields() | self._parts_holding(self.unflatten(vector)))

    def _parts_holding(self, arrays: Mapping[str, Array]) -> dict[str, Any]:
        layers = (
            layer._unchecked_copy(weight=arrays[f"{name}.weight"], bias=arrays[f"{name}.bias"])
            for name, layer in self.layers.items()
        )
        parts: dict[str, Any] = {}
        if self.encoder is not None:
            hidden, mean = [next(layers) for _ in self.encoder.hidden], next(layers)
            parts["encoder"] = Encoder(
                hidden, mean, replace(self.encoder.scale, layer=next(layers))
            )
        parts["decoder"] = [next(layers) for _ in self.decoder]
        if self.decoder_scale_head is not None:
            parts["likelihood"] = Gaussian(replace(self.decoder_scale_head, layer=next(layers)))
        return parts

    def _check_layers(self) -> None:
        width, previous = self.n_features, self.decoder[-1]
        for name, layer in self.layers.items():
            width = self.latent_dim if name == "decoder.0" else width
            is_scale = name.endswith("scale")
            inputs = (previous.inputs if layer.inputs else 0) if is_scale else width
            outputs = previous.outputs if is_scale else layer.outputs
            outputs = self.latent_dim if name == "encoder.mean" else outputs
            if layer.weight.shape != (inputs, outputs):
                raise ValueError(
                    f"{name} must map {inputs} inputs to {outputs} outputs, "
                    f"but maps {layer.inputs} to {layer.outputs}"
                )
            if layer.weight.dtype != self.dtype:
                raise ValueError(f"{name} is {layer.weight.dtype}, but decoder.0 is {self.dtype}")
            width, previous = layer.outputs, layer

    def _check_vectors(self) -> None:
        features, latents = (self.n_features,), (self.prior.components, self.latent_dim)
        vectors: list[tuple[str, Array, tuple[int, ...]]] = [
            ("prior mean", self.prior.mean, latents),
            ("prior sigma", self.prior.sigma, latents),
        ]
        if self.scaler is not None:
            vectors.append(("scaler shift", self.scaler.shift, features))
            vectors.append(("scaler scale", self.scaler.scale, features))
        if isinstance(self.likelihood, Gaussian) and isinstance(self.likelihood.scale, np.ndarray):
            vectors.append(("the Gaussian's scale", self.likelihood.scale, features))
        for name, array, shape in vectors:
            try:
                np.broadcast_to(array, shape)
            except ValueError:
                raise ValueError(f"{name} must fit shape {shape}, got {array.shape}") from None

    def _clean_names(self, names: Sequence[str]) -> tuple[str, ...]:
        if isinstance(names, str) or not all(isinstance(name, str) for name in names):
            raise TypeError("feature_names must be a sequence of strings")
        if not len(names) == len(set(names)) == self.n_features:
            raise ValueError(
                f"feature_names must be {self.n_features} different names, "
                f"got {len(names)} with {len(set(names))} different"
            )
        return tuple(map(str, names))
