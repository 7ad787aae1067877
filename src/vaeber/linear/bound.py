"""`Vaeber`: the evidence lower bound of a VAE with a linear Gaussian decoder."""

import math
from typing import Any

import numpy as np

from vaeber import backends
from vaeber.backends.protocol import LinearModel, LinearRows, LinearScorer
from vaeber.data import checks
from vaeber.data.nonfinite import NAN_POLICIES, refuse_missing, warn_overflow
from vaeber.data.result import Result
from vaeber.data.tables import Table, as_table, tables
from vaeber.data.types import BackendName, Floats, NanPolicy, Stream
from vaeber.estimate import verify
from vaeber.linear.arguments import decoder_is_undefined, linear_model, posterior_tables

_METHODS = {
    "sobol": "SGVB estimator B, closed-form KL, Sobol' draws",
    "interleaved": "SGVB estimator B, closed-form KL, interleaved van der Corput draws",
}
_CHECK_TOLERANCE = 1e-9


class VaeberResult(Result):
    """Nats per row. `elbo` is an estimate from draws; `elbo_analytic` is the exact bound."""

    estimate: float
    elbo: float
    kl: float
    recon: float
    recon_analytic: float
    elbo_analytic: float
    mc_error: float
    mu: Floats
    logvar: Floats
    elbo_per_point: Floats
    kl_per_point: Floats
    recon_per_point: Floats
    n: int
    d: int
    latent_dim: int
    n_samples: int
    method: str

    def __repr__(self) -> str:
        return (
            f"VaeberResult(elbo={self.elbo:.7g}, elbo_analytic={self.elbo_analytic:.7g}, "
            f"mc_error={self.mc_error:.3g}, kl={self.kl:.7g}, n={self.n}, d={self.d}, "
            f"latent_dim={self.latent_dim}, n_samples={self.n_samples})"
        )


def Vaeber(  # noqa: N802
    x: Any,
    encoder: Any = None,
    decoder: Any = None,
    latent_dim: int = 2,
    n_samples: int = 64,
    decoder_scale: float = 1,
    skip: int = 0,
    *,
    stream: Stream = "sobol",
    nan_policy: NanPolicy = "raise",
    backend: BackendName = "auto",
    n_threads: int | None = None,
    check: bool = False,
) -> VaeberResult:
    """The ELBO of each row under N(x; z W + b, s^2 I), a standard normal prior and a diagonal q.

    Args:
        x: n x d rows, or an iterator of chunks of rows. A flat `x` is one column.
        encoder: Holds "mu" and "logvar", each n x m. None uses fixed default weights.
        decoder: Holds "W" (m x d) and "b" (d). None uses fixed default weights.
        latent_dim: m, where no encoder gives it.
        n_samples: Draws of z, shared by all rows. More cost almost nothing.
        decoder_scale: s, the decoder's standard deviation.
        skip: Where the default weights and the draws start in the deterministic stream.
        stream: "sobol" converges to `elbo_analytic`. "interleaved" gives the numbers of morie and
            rmorie, which do not converge for m > 1.
        nan_policy: For a row with a NaN, infinite or masked cell: "raise"; "propagate" (the row
            and the means are NaN); or "omit" (the row is NaN and the means skip it).
        backend: "native", "python", or "auto" for the native one where it was built.
        n_threads: By default, what OpenMP, the CPU affinity and the cgroup quota allow.
        check: Recompute a spread of rows on the Python backend, and raise if they differ.
    """
    engine = backends.select(backend)
    threads = checks.threads(n_threads)
    checks.choice(nan_policy, "nan_policy", NAN_POLICIES)
    posterior = [] if encoder is None else posterior_tables(encoder)

    parts: list[LinearRows] = []
    for first_row, table in tables(x, "x"):
        if not first_row:
            model = linear_model(
                table.d, posterior, decoder, latent_dim, n_samples, decoder_scale, skip, stream
            )
            undefined = decoder is not None and decoder_is_undefined(model, nan_policy)
            scorer = engine.linear(model, threads)
        n = first_row + table.n
        if posterior and posterior[0].n < n:
            break
        given = [source.between(first_row, n) for source in posterior]
        rows = _score(scorer, table, model.m, given)
        kl, recon, analytic, missing, overflowed = scorer.totals()
        if missing and nan_policy == "raise":
            _refuse(table, rows, given, first_row)
        if check and engine.name == "native":
            _check(model, table, rows, given, first_row)
        parts.append(rows)
    if posterior and posterior[0].n != n:
        raise ValueError(
            "encoder mu/logvar must have one row per observation: "
            f"x has {n} rows and mu has {posterior[0].n}"
        )

    if len(parts) > 1:
        rows = LinearRows(*map(np.concatenate, zip(*parts, strict=True)))
    if undefined:
        rows.elbo[:] = rows.recon[:] = recon = analytic = math.nan
    elif overflowed:
        warn_overflow(int(np.argmax(rows.elbo == -np.inf)), overflowed)
    counted = n - missing if missing < n and (nan_policy == "omit" or not missing) else math.nan
    kl, recon, analytic = kl / counted, recon / counted, analytic / counted
    return VaeberResult(
        estimate=recon - kl,
        elbo=recon - kl,
        kl=kl,
        recon=recon,
        recon_analytic=analytic,
        elbo_analytic=analytic - kl,
        mc_error=abs(recon - analytic),
        mu=rows.mu,
        logvar=rows.logvar,
        elbo_per_point=rows.elbo,
        kl_per_point=rows.kl,
        recon_per_point=rows.recon,
        n=n,
        d=model.d,
        latent_dim=model.m,
        n_samples=model.n_samples,
        method=_METHODS[stream],
    )


def _score(scorer: LinearScorer, table: Table, m: int, given: list[Table]) -> LinearRows:
    n = table.n
    out = LinearRows(np.empty((n, m)), np.empty((n, m)), np.empty(n), np.empty(n), np.empty(n))
    for source, target in zip(given, out, strict=False):
        for start, block in source.blocks():
            target[start : start + len(block)] = block
    if table.array is not None:
        scorer.score(table.array, out)
    else:
        for start, block in table.blocks():
            scorer.score(block, LinearRows(*(field[start : start + len(block)] for field in out)))
    return out


def _refuse(table: Table, rows: LinearRows, given: list[Table], first_row: int) -> None:
    row = int(np.argmax(np.isnan(rows.kl)))
    sources = zip(("x", "encoder mu", "encoder logvar"), (table, *given), strict=False)
    refuse_missing(first_row + row, {name: source.take([row]) for name, source in sources})


def _check(
    model: LinearModel, table: Table, rows: LinearRows, given: list[Table], first_row: int
) -> None:
    picked = verify.spread(table.n)
    x, *posterior = (as_table(source.take(picked), "x") for source in (table, *given))
    expected = _score(backends.select("python").linear(model, 0), x, model.m, posterior)
    verify.require_agreement(
        {name: field[picked] for name, field in rows._asdict().items()},
        expected._asdict(),
        [first_row + row for row in picked],
        _CHECK_TOLERANCE,
        model.d,
    )
