"""Closed forms for a linear-Gaussian model, where log p(x) = ELBO + gap can be shown exactly."""

import math
from typing import Any

import numpy as np

from vaeber import backends
from vaeber.backends.protocol import Draws, Flag
from vaeber.backends.python.functions import exp_excess
from vaeber.backends.python.linear import default_matrix
from vaeber.data import checks
from vaeber.data.nonfinite import warn_overflow
from vaeber.data.result import Result
from vaeber.data.types import Array, BackendName, Floats, NanPolicy
from vaeber.estimate.scoring import model_tables
from vaeber.linear.arguments import decoder_is_undefined, linear_model
from vaeber.model import Dense, Encoder, Gaussian, ScaleHead
from vaeber.model.frozen import require_type
from vaeber.vae import VAE

_BLOCK_CELLS = 2**18
_NEEDS_Q = ("elbo", "gap", "recon", "kl")


class ExactResult(Result):
    """Nats per row, with no sampling. What needs q(z | x) is None for a model without one."""

    log_likelihood: float
    elbo: float | None
    gap: float | None
    """KL(q(z | x) || p(z | x)), never negative."""
    recon: float | None
    kl: float | None
    log_likelihood_per_point: Floats
    elbo_per_point: Floats | None
    gap_per_point: Floats | None
    recon_per_point: Floats | None
    kl_per_point: Floats | None
    posterior_mean: Floats
    posterior_covariance: Floats
    """m x m, the same for every row."""
    n: int
    n_missing: int

    def __repr__(self) -> str:
        bound = "" if self.elbo is None else f"elbo={self.elbo:.7g}, gap={self.gap:.7g}, "
        return f"ExactResult(log_likelihood={self.log_likelihood:.7g}, {bound}n={self.n})"


def exact(
    model: VAE,
    x: Any,
    *,
    mu: Any = None,
    logvar: Any = None,
    nan_policy: NanPolicy = "raise",
    backend: BackendName = "auto",
    n_threads: int | None = None,
) -> ExactResult:
    """log p(x), the true posterior, the ELBO and the gap between them, in float64.

    The decoder must be linear, with a Gaussian likelihood whose scale does not depend on z, and
    the prior one diagonal normal. The encoder may be anything. Arguments are as in `VAE.elbo`.
    """
    require_type(model, "model", VAE)
    model = model.astype(np.float64)
    solved = _LinearGaussian(model)
    scoring = model._scoring(Draws("B"), nan_policy, backend, n_threads)
    has_q = model.encoder is not None or mu is not None or logvar is not None
    posterior = scoring._posterior(mu, logvar) if has_q else []

    parts = []
    size = max(1, _BLOCK_CELLS // max(model.n_features, model.latent_dim))
    for first_row, table in model_tables(model, x):
        n = first_row + table.n
        if posterior and posterior[0].n < n:
            break
        for start, block in table.blocks(size):
            row = first_row + start
            given = tuple(source.read(row, row + len(block)) for source in posterior)
            missing = ~np.isfinite(np.hstack([block, *given])).all(axis=1)
            scoring._refuse_bad_rows(missing * int(Flag.MISSING), block, row, given)
            q = given or (scoring.engine.encode(block, scoring.threads) if has_q else ())
            parts.append(solved.rows(block, *q) | {"missing": missing})
    if posterior and posterior[0].n != n:
        raise ValueError(f"mu and logvar have {posterior[0].n} rows, but x has {n}")
    columns = {key: np.concatenate([part.pop(key) for part in parts]) for key in list(parts[0])}
    return ExactResult(**_fields(columns, nan_policy), posterior_covariance=solved.covariance)


def linear_vae(
    n_features: int,
    decoder: Any = None,
    latent_dim: int = 2,
    decoder_scale: float = 1,
    skip: int = 0,
) -> VAE:
    """The float64 model behind a `Vaeber` call with these arguments, on rows of `n_features`.

    Its encoder is `Vaeber`'s default one. In place of `Vaeber`'s `encoder`, pass `mu` and `logvar`
    to `exact` or `elbo`.
    """
    d = checks.count(n_features, "n_features")
    call = linear_model(d, [], decoder, latent_dim, 1, decoder_scale, skip, "interleaved")
    decoder_is_undefined(call, "raise")
    m, skip = call.m, call.skip
    to_mu, to_logvar = default_matrix(skip, d, m), default_matrix(skip + d * m, d, m, 0.1)
    weights = default_matrix(skip + 2 * d * m, m, d) if call.weights is None else call.weights
    encoder = Encoder([], Dense(to_mu), ScaleHead(Dense(to_logvar), "logvar"))
    return VAE(encoder, [Dense(weights, call.bias)], Gaussian(call.scale))


class _LinearGaussian:
    """The model in whitened units: r = u A + noise, with u and the noise standard normal.

    The posterior's precision is P = I + A A' = R'R, with R from a QR factorisation of [A'; I],
    which does not square the condition number. Every quadratic form below is a sum of squares.
    """

    @np.errstate(all="ignore")
    def __init__(self, model: VAE) -> None:
        _require_linear_gaussian(model)
        self.scaler, d, m = model.scaler, model.n_features, model.latent_dim
        means, logvars, _ = model.prior.tables(m, np.float64)
        self.prior_mean, self.prior_logvar = means[0], logvars[0]
        self.prior_sigma = np.exp(self.prior_logvar / 2)
        self.centre, logvar = backends.select("python").engine(model).decode(means, 0)
        assert logvar is not None
        self.sigma = np.exp(logvar / 2)
        loading = self.prior_sigma[:, None] * model.decoder[0].weight
        for layer in model.decoder[1:]:
            loading = loading @ layer.weight
        self.loading = loading / self.sigma
        self.strength = np.square(self.loading).sum(axis=1)
        if not np.isfinite(self.strength).all():
            raise ValueError("the decoder's weights over its scale overflow float64")

        q, self.root = np.linalg.qr(np.vstack([self.loading.T, np.eye(m)]))
        self.basis, self.inverse_root = q[:d], q[d:]  # because I = q[d:] R
        spread = self.prior_sigma[:, None] * self.inverse_root
        self.covariance = spread @ spread.T
        pivots = np.square(np.diag(self.root))
        self.constant = model.log_constant - logvar.sum() / 2
        self.log_det = np.log(pivots).sum()
        # sum log P_jj - log det P: twice the gap of the best diagonal q.
        self.coupling = np.log1p(np.square(np.triu(self.root, 1)).sum(axis=0) / pivots).sum()

    @np.errstate(all="ignore")
    def rows(self, x: Array, *q: Array) -> dict[str, Array]:
        """The per-row values of raw rows, under q = (mu, logvar) if that is given."""
        wide = x.astype(np.float64)
        r = ((self.scaler.apply(wide) if self.scaler else wide) - self.centre) / self.sigma
        # Residuals come from the projection: best @ loading would magnify best's rounding error.
        projected = r @ self.basis
        best = projected @ self.inverse_root.T
        misfit = _squares(r - projected @ self.basis.T) + _squares(best)
        values = {
            "log_likelihood": self.constant - (self.log_det + misfit) / 2,
            "posterior_mean": self.prior_mean + self.prior_sigma * best,
        }
        if not q:
            return values
        mean, logvar = (q[0] - self.prior_mean) / self.prior_sigma, q[1] - self.prior_logvar
        kl = (_squares(mean) + exp_excess(logvar).sum(axis=1)) / 2
        recon = (
            self.constant - (_squares(r - mean @ self.loading) + np.exp(logvar) @ self.strength) / 2
        )
        width = exp_excess(logvar + np.log1p(self.strength)).sum(axis=1)
        gap = (_squares(mean @ self.root.T - projected) + width + self.coupling) / 2
        return values | {"elbo": recon - kl, "gap": gap, "recon": recon, "kl": kl}


def _squares(rows: Array) -> Floats:
    return np.asarray(np.einsum("ij,ij->i", rows, rows))


def _require_linear_gaussian(model: VAE) -> None:
    head = model.decoder_scale_head
    bent = [layer.activation for layer in model.decoder if layer.activation != "identity"]
    for found, what in (
        (model.is_bernoulli, "a Bernoulli likelihood"),
        (bent, f"{bent[0] if bent else ''} in its decoder"),
        (
            head and head.layer.inputs,
            "a decoder scale that depends on z (fit's scale='feature' learns one that does not)",
        ),
        (model.prior.components > 1, "a mixture prior"),
    ):
        if found:
            raise ValueError(
                f"exact needs a linear-Gaussian model, but this one has {what}; "
                "estimate log p(x) with its log_likelihood method"
            )


@np.errstate(all="ignore")
def _fields(columns: dict[str, Array], nan_policy: NanPolicy) -> dict[str, Any]:
    missing, posterior_mean = columns.pop("missing"), columns.pop("posterior_mean")
    posterior_mean[missing] = np.nan
    overflowed = np.zeros_like(missing)
    for key, column in columns.items():
        lost = ~np.isfinite(column) & ~missing
        column[lost], column[missing] = math.inf if key in ("gap", "kl") else -math.inf, math.nan
        overflowed |= lost
    if overflowed.any():
        warn_overflow(int(overflowed.argmax()), int(overflowed.sum()))
    counted = ~missing if nan_policy == "omit" and not missing.all() else slice(None)
    keys = ("log_likelihood", *_NEEDS_Q)
    return {
        **{key: float(columns[key][counted].mean()) if key in columns else None for key in keys},
        **{f"{key}_per_point": columns.get(key) for key in keys},
        "posterior_mean": posterior_mean,
        "n": len(missing),
        "n_missing": int(missing.sum()),
    }
