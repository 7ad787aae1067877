"""What a fit of the posterior gives the chains: coordinates, and a density to start from."""

from typing import NamedTuple

import numpy as np

from vaeber.backends.protocol import Fits
from vaeber.data import Array, Floats, Random
from vaeber.estimate.chains import hmc
from vaeber.estimate.proposals import shares
from vaeber.model.functions import LOG_2PI, dot, log_sum_exp, whitened


class Coordinates(NamedTuple):
    """z = origin + u @ factor, for each row or for each chain. In a fit's u, a narrow and slanted
    posterior is round, so HMC there has the fit's precision for its mass matrix."""

    origin: Array
    factor: Array | None
    """Rows x (1 or chains) x m x m, or None for the identity."""

    def z(self, u: Array) -> Array:
        return self.origin + _times(u, self.factor)

    def u(self, z: Array) -> Array:
        assert self.factor is not None
        return whitened((z - self.origin)[..., None, :], self.factor)[..., 0, :].astype(z.dtype)

    def density(self, in_z: hmc.LogDensity) -> hmc.LogDensity:
        """Without the Jacobian, which is constant."""
        transposed = None if self.factor is None else np.ascontiguousarray(self.factor.mT)

        def in_u(u: Array) -> hmc.State:
            state = in_z(self.z(u))
            return hmc.State(u, state.log_p, _times(state.gradient, transposed))

        return in_u


def _times(vectors: Array, factor: Array | None) -> Array:
    if factor is None:
        return vectors
    if factor.shape[1] == 1:
        return np.asarray(vectors @ factor[:, 0])
    return np.asarray((vectors[..., None, :] @ factor)[..., 0, :])


def stratified(weights: Floats, count: int, random: Random) -> Array:
    """`count` components for each row, each as often as its weight says, to within one."""
    u = (random.random((len(weights), 1)) + np.arange(count)) / count
    above = weights.cumsum(axis=1)
    return np.asarray((u[..., None] >= (above / above[:, -1:])[:, None]).sum(axis=2))


class Normals:
    """A mixture of each row's fits, best first, each weighted by the mass that it alone holds."""

    def __init__(self, fits: Fits) -> None:
        masses = shares(fits.bounds) ** 2
        masses[~masses.any(axis=1), -1] = 1  # where no fit serves, a start from the prior does
        order = np.argsort(-masses, kind="stable")[:, : np.count_nonzero(masses, axis=1).max()]
        rows = np.arange(len(order))[:, None]
        masses = masses[rows, order]
        order = np.where(masses > 0, order, order[:, :1])
        self.centres, self.factors = fits.centres[rows, order], fits.factors[rows, order]
        m = self.centres.shape[-1]
        identity = np.broadcast_to(np.eye(m), self.factors.shape)
        self.inverses = whitened(identity, self.factors).astype(self.factors.dtype)
        log_volumes = np.log(np.einsum("ncii->nci", self.factors)).sum(axis=-1, dtype=np.float64)
        e = self._offsets(self.centres)
        overlaps = np.exp(-dot(e, e) / (2 * np.sqrt(m)))
        masses /= 1e-300 + (overlaps * (masses > 0)[..., None]).sum(axis=1)
        self.weights = masses / masses.sum(axis=1, keepdims=True)
        self.log_norms = (np.log(self.weights) - log_volumes - m * LOG_2PI / 2)[..., None]

    @property
    def best(self) -> Coordinates:
        return Coordinates(self.centres[:, :1], self.factors[:, :1])

    def draw(self, picks: Array, random: Random) -> Array:
        """From the picked components, which are rows x draws."""
        eps = random.standard_normal((*picks.shape, self.centres.shape[-1]), self.centres.dtype)
        each = self.centres[:, :, None] + eps[:, None] @ self.factors
        return np.take_along_axis(each, picks[:, None, :, None], axis=1)[:, 0]

    def __call__(self, z: Array) -> hmc.State:
        e = self._offsets(z)
        log_each, pulls = self.log_norms - dot(e, e) / 2, e @ self.inverses.mT
        if e.shape[1] == 1:
            return hmc.State(z, log_each[:, 0], -pulls[:, 0])
        log_p = log_sum_exp(log_each, axis=1)
        parts = np.exp(log_each - log_p[:, None]).astype(z.dtype)
        return hmc.State(z, log_p, -np.einsum("nkc,nkcm->ncm", parts, pulls))

    def _offsets(self, z: Array) -> Array:
        """Rows x components x draws x latents, in each component's own units."""
        return np.asarray((z[:, None] - self.centres[:, :, None]) @ self.inverses)
