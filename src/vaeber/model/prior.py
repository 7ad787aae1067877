"""The prior over z, and the densities of diagonal normals."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from vaeber.data import Array, Floats, Random
from vaeber.model.frozen import Frozen, frozen_array, positive_array
from vaeber.model.functions import LOG_2PI, dot, exp_excess, log_sum_exp

Density: TypeAlias = Callable[[Array], tuple[Floats, Array]]
"""For z of rows x draws x latents, a log-density with its constants, and its gradient in z."""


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
        mean, logvar = np.empty((2, self.components, m), dtype)
        mean[:], logvar[:] = self.mean, 2 * np.log(self.sigma)
        log_weights = np.log(self.weights / self.weights.sum())
        return mean, logvar, log_weights - logvar.sum(axis=1, dtype=np.float64) / 2

    def sample(self, n: int, m: int, random: Random) -> Floats:
        """n draws of z."""
        quantiles, eps = random.random(n), random.standard_normal((n, m))
        if self.components == 1:
            return np.asarray(self.mean + self.sigma * eps)
        picked = np.searchsorted(
            self.weights.cumsum()[:-1], quantiles * self.weights.sum(), "right"
        )
        mean, sigma = (np.broadcast_to(a, (self.components, m)) for a in (self.mean, self.sigma))
        return np.asarray(mean[picked] + sigma[picked] * eps)

    def density(self, m: int, dtype: DTypeLike) -> Density:
        components = normal_density(*self.tables(m, dtype)[:2])
        log_weights = np.log(self.weights / self.weights.sum())

        def mixture(z: Array) -> tuple[Floats, Array]:
            log_each, gradients = components(z[:, :, None])
            log_p = log_sum_exp(log_each := log_each + log_weights)
            shares = np.exp(log_each - log_p[..., None]).astype(z.dtype)
            return log_p, np.einsum("nck,nckm->ncm", shares, gradients)

        return components if self.components == 1 else mixture

    def precision(self, z: Array) -> Floats:
        """For rows of z, the components' precisions, weighted by their shares of p(z)."""
        mean, logvar, _ = self.tables(z.shape[-1], z.dtype)
        log_each = normal_density(mean, logvar)(z[:, None])[0] + np.log(self.weights)
        return np.asarray(np.exp(log_each - log_sum_exp(log_each)[:, None]) @ np.exp(-logvar))

    def log_ratio(self, z: Array, eps: Array, logvar: Array) -> tuple[Floats, Array]:
        """log q(z | x) - log p(z) for the z that eps gave, and the gradient of log p in z."""
        log_p, gradient = self.density(z.shape[-1], z.dtype)(z)
        log_q = -(eps**2 + logvar[:, None] + LOG_2PI).sum(axis=-1, dtype=np.float64) / 2
        return log_q - log_p, gradient

    def closed_kl(self, mu: Array, logvar: Array) -> tuple[Array, Array, Array]:
        """KL(q || prior) for each latent, and its gradients in mu and logvar. Not for a mixture."""
        mean, prior_logvar, _ = self.tables(mu.shape[1], mu.dtype)
        pull, excess = (mu - mean) * np.exp(-prior_logvar), logvar - prior_logvar
        return (pull * (mu - mean) + exp_excess(excess)) / 2, pull, np.expm1(excess) / 2


STANDARD = Prior()


def normal_density(mean: Array, logvar: Array) -> Density:
    """Its parameters broadcast against z."""
    precision = np.exp(-logvar)
    constant = -(logvar.sum(axis=-1, dtype=np.float64) + logvar.shape[-1] * LOG_2PI) / 2

    def density(z: Array) -> tuple[Floats, Array]:
        offset = mean - z
        gradient = offset * precision
        return constant - dot(gradient, offset) / 2, gradient

    return density
