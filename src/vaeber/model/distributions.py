"""Likelihoods, priors and the input scaler."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from vaeber.data.types import Array, Floats
from vaeber.model.frozen import Frozen, frozen_array, positive_array
from vaeber.model.layers import ScaleHead


@dataclass(frozen=True)
class Bernoulli:
    """The decoder's last layer gives logits."""


@dataclass(frozen=True, eq=False, init=False)
class Gaussian(Frozen):
    """The decoder's last layer gives the mean.

    `scale` is a fixed standard deviation, one for each feature, or a head on the decoder's last
    hidden layer. Under a scaler it is in scaled units.
    """

    scale: Floats | ScaleHead

    def __init__(self, scale: Any) -> None:
        self._set(scale=scale if isinstance(scale, ScaleHead) else positive_array(scale, "scale"))


@dataclass(frozen=True, eq=False, init=False)
class Prior(Frozen):
    """A diagonal normal, by default the standard one, or with `weights` a mixture of them.

    `mean` and `sigma` broadcast to components x latents. Weights are normalised.
    """

    mean: Floats
    sigma: Floats
    weights: Floats

    def __init__(self, mean: Any = 0.0, sigma: Any = 1.0, weights: Any = (1.0,)) -> None:
        weights = positive_array(weights, "prior weights")
        if weights.ndim != 1 or not weights.size:
            raise ValueError(f"prior weights must be a non-empty vector, got shape {weights.shape}")
        mean = frozen_array(mean, "prior mean", np.float64)
        self._set(mean=mean, sigma=positive_array(sigma, "prior sigma"), weights=weights)

    @property
    def components(self) -> int:
        return len(self.weights)

    def tables(self, m: int, dtype: DTypeLike) -> tuple[Array, Array, Floats]:
        """Means and logvars, components x m, and each component's log weight less sum log sigma."""
        shape = (self.components, m)
        mean = np.broadcast_to(self.mean, shape).astype(dtype, order="C")
        logvar = np.broadcast_to(2 * np.log(self.sigma), shape).astype(dtype, order="C")
        log_weights = np.log(self.weights / self.weights.sum())
        return mean, logvar, log_weights - logvar.sum(axis=1, dtype=np.float64) / 2

    def sample(self, n: int, m: int, random: "np.random.Generator") -> Floats:
        """n draws of z."""
        mean, logvar, _ = self.tables(m, np.float64)
        picked = random.choice(self.components, n, p=self.weights / self.weights.sum())
        return np.asarray(
            mean[picked] + np.exp(logvar[picked] / 2) * random.standard_normal((n, m))
        )


@dataclass(frozen=True, eq=False, init=False)
class Scaler(Frozen):
    """The networks see and model (x - shift) / scale; each is one number or one per feature."""

    shift: Floats
    scale: Floats

    def __init__(self, shift: Any = 0.0, scale: Any = 1.0) -> None:
        shift = frozen_array(shift, "scaler shift", np.float64)
        self._set(shift=shift, scale=positive_array(scale, "scaler scale"))

    def apply(self, x: Array) -> Floats:
        return np.asarray((x - self.shift) / self.scale)

    def invert(self, scaled: Array) -> Floats:
        return np.asarray(scaled * self.scale + self.shift)
