"""Closed forms for a linear-Gaussian model, where log p(x) = ELBO + gap can be shown exactly."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from vaeber import backends
from vaeber.backends.protocol import Scores
from vaeber.data import Array, BackendName, Floats, NanPolicy, checks
from vaeber.data.bad_rows import Flag
from vaeber.data.result import Result
from vaeber.estimate.bound import blanked, given_posterior
from vaeber.estimate.driver import Task, checked_policy, run
from vaeber.model import plain
from vaeber.model.families import Gaussian
from vaeber.model.functions import exp_excess
from vaeber.model.graph import Graph, require_model
from vaeber.model.layers import Dense, ScaleHead

_BLOCK_CELLS = 2**18
_METRICS = ("log_likelihood", "elbo", "gap", "recon", "kl")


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
    model: Graph,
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
    require_model(model, "model")
    if "solved" not in model.cache:
        model.cache["solved"] = _LinearGaussian(model.astype(np.float64).holding({}))
    solved, threads = model.cache["solved"], checks.threads(n_threads)
    model, engine = solved.model, backends.engine(solved.model, backend)
    has_q = bool(model.posterior) or mu is not None or logvar is not None
    keys = _METRICS if has_q else _METRICS[:1]

    def work(block: Array, *given: Array) -> Scores:
        q = given or (engine.encode(block, threads) if has_q else ())
        columns = solved.rows(block, *q)
        flags = model.screen(blanked(block, given) if given else block)
        missing = flags == Flag.MISSING
        for key in keys:
            lost = ~np.isfinite(columns[key]) & ~missing
            columns[key][lost] = np.inf if key in ("gap", "kl") else -np.inf
            flags[lost] = Flag.OVERFLOW
        for column in columns.values():
            column[missing] = np.nan
        return Scores(columns, flags, {})

    size = max(1, _BLOCK_CELLS // max(model.n_features, model.latent_dim))
    task = Task(work, model, size, checked_policy(nan_policy), keys)
    part = run(task, x, given_posterior(model, mu, logvar) if has_q else ())
    part.summary.warn_of_overflow()
    fields = dict.fromkeys(ExactResult.__annotations__) | part.fields(*keys)
    mean, covariance = part.columns["posterior_mean"], solved.covariance.copy()
    return ExactResult(**fields | {"posterior_mean": mean, "posterior_covariance": covariance})


class _LinearGaussian:
    """The model in whitened units: r = u A + noise, with u and the noise standard normal.

    The posterior's precision is P = I + A A' = R'R, with R from a QR factorisation of [A'; I],
    which does not square the condition number. Every quadratic form below is a sum of squares.
    """

    @np.errstate(all="ignore")
    def __init__(self, model: Graph) -> None:
        decoder = _linear_decoder(model)
        self.model, d, m = model, model.n_features, model.latent_dim
        means, logvars, _ = model.prior.tables(m, np.float64)
        self.prior_mean, self.prior_logvar = means[0], logvars[0]
        self.prior_sigma = np.exp(self.prior_logvar / 2)
        outputs = backends.engine(model, "python").decode(means, 0)
        _, (self.centre, logvar) = next(model.terms.each(outputs))
        self.sigma = np.exp(logvar / 2)
        loading = self.prior_sigma[:, None] * decoder[0].weight
        for layer in decoder[1:]:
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
        r = (self.model.scaled(x) - self.centre) / self.sigma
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
        residual = _squares(r - mean @ self.loading) + np.exp(logvar) @ self.strength
        recon = self.constant - residual / 2
        width = exp_excess(logvar + np.log1p(self.strength)).sum(axis=1)
        gap = (_squares(mean @ self.root.T - projected) + width + self.coupling) / 2
        return values | {"elbo": recon - kl, "gap": gap, "recon": recon, "kl": kl}


def _squares(rows: Array) -> Floats:
    return np.asarray(np.einsum("ij,ij->i", rows, rows))


def _linear_decoder(model: Graph) -> Sequence[Dense]:
    if model.column_steps:
        raise ValueError("exact needs a linear-Gaussian model: fit it with likelihood='gaussian'")
    nodes = [node for node in model.without_encoder().nodes if node.op != "missing"]
    _, decoder, likelihood = plain.read(nodes)
    head = getattr(likelihood, "scale", None)
    problems = [f"a {model.terms.title} likelihood"] * (type(likelihood) is not Gaussian)
    problems += [f"{at.activation} in its decoder" for at in decoder if at.activation != "identity"]
    if isinstance(head, ScaleHead) and head.layer.inputs:
        problems += ["a decoder scale that depends on z (unlike that of fit's scale='feature')"]
    for problem in problems + ["a mixture prior"] * (model.prior.components > 1):
        raise ValueError(
            f"exact needs a linear-Gaussian model, but this one has {problem}; "
            "estimate log p(x) with its log_likelihood method"
        )
    return decoder
