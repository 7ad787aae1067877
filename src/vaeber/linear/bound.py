"""`Vaeber`: the evidence lower bound of a VAE with a linear Gaussian decoder."""

import math
from itertools import chain
from typing import Any

from vaeber import backends
from vaeber.data import BackendName, Floats, NanPolicy, Stream, checks
from vaeber.data.result import Result
from vaeber.data.tables import tables
from vaeber.estimate.driver import Check, Task, checked_policy, run_tables
from vaeber.linear.arguments import decoder_is_undefined, linear_model, posterior_tables

_METHODS = {
    "sobol": "SGVB estimator B, closed-form KL, Sobol' draws",
    "interleaved": "SGVB estimator B, closed-form KL, interleaved van der Corput draws",
}
_COLUMNS = ("mu", "logvar", "elbo", "kl", "recon")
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
    _shown = (
        "elbo={elbo:.7g}, elbo_analytic={elbo_analytic:.7g}, mc_error={mc_error:.3g}, kl={kl:.7g}, "
        "n={n}, d={d}, latent_dim={latent_dim}, n_samples={n_samples}"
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
    chosen, threads = backends.select(backend), checks.threads(n_threads)
    checked_policy(nan_policy)
    given = [] if encoder is None else posterior_tables(encoder)
    sources = tables(x, "x")
    first = next(sources)
    d = first[1].d
    model = linear_model(d, given, decoder, latent_dim, n_samples, decoder_scale, skip, stream)
    undefined = decoder is not None and decoder_is_undefined(model, nan_policy)
    engine, twin = chosen.linear(model, threads), None
    if check and chosen.name == "native":
        twin = Check(backends.select("python").linear(model, 0).score, _COLUMNS, _CHECK_TOLERANCE)
    task = Task(engine.score, None, None, nan_policy, (), (), twin)
    rows, summary = run_tables(task, chain([first], sources), given)

    (kl, recon, analytic), divisor = engine.totals(), summary.divisor
    if undefined:
        rows["elbo"][:] = rows["recon"][:] = recon = analytic = math.nan
    else:
        summary.warn_of_overflow()
    kl, recon, analytic = kl / divisor, recon / divisor, analytic / divisor
    return VaeberResult(
        estimate=recon - kl,
        elbo=recon - kl,
        kl=kl,
        recon=recon,
        recon_analytic=analytic,
        elbo_analytic=analytic - kl,
        mc_error=abs(recon - analytic),
        mu=rows["mu"],
        logvar=rows["logvar"],
        elbo_per_point=rows["elbo"],
        kl_per_point=rows["kl"],
        recon_per_point=rows["recon"],
        n=summary.n,
        d=d,
        latent_dim=model.m,
        n_samples=model.n_samples,
        method=_METHODS[stream],
    )
