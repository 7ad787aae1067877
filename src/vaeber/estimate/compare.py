"""The paired difference of two models on the same rows and the same noise."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

import numpy as np

from vaeber.backends.protocol import Estimator, Points, Precision, Scores
from vaeber.data import Array, BackendName, Floats, NanPolicy, checks
from vaeber.data.labels import Finder, name_key
from vaeber.data.result import Mean
from vaeber.data.schema import Schema
from vaeber.data.tables import Tables
from vaeber.data.text import level_key
from vaeber.estimate.bound import bound_task
from vaeber.estimate.driver import (
    Check,
    Task,
    Work,
    model_tables,
    policy_for,
    progress_bar,
    run_tables,
)
from vaeber.estimate.error_bars import monte_carlo_error
from vaeber.estimate.request import (
    ProposalName,
    can_fit,
    checked_proposal,
    elbo_request,
    log_likelihood_request,
)
from vaeber.estimate.results import warn_of_rows
from vaeber.estimate.summary import added, student_t
from vaeber.model import plain
from vaeber.model.families import Bernoulli, Gaussian
from vaeber.model.graph import Graph, require_model


class Comparison(Mean):
    """Nats per row. A positive difference favours `a`."""

    difference: float
    interval: tuple[float, float]
    """At least 95%, for the population that the rows come from. NaN for one row or one draw."""
    a: float
    b: float
    difference_per_point: Floats
    binary: bool | None
    """Whether Bernoulli data held only 0 and 1. If not, the values are no log-probabilities."""
    metric: str
    estimator: str
    n_samples: int
    """The larger of the two models'."""
    n_unreliable: int
    """The rows whose log-likelihood is unreliable under either model."""
    n_capped: int
    """Of both models together."""
    _shown = (
        "difference={difference:.7g}, interval=({interval[0]:.7g}, {interval[1]:.7g}), "
        "a={a:.7g}, b={b:.7g}, metric={metric!r}, n={n}"
    )


def compare(
    a: Graph,
    b: Graph,
    x: Any,
    n_samples: int | None = None,
    seed: int = 0,
    *,
    covariates: Any = None,
    metric: Literal["elbo", "log_likelihood"] = "elbo",
    proposal: ProposalName = "fitted",
    tolerance: float | None = None,
    precision: Precision = "auto",
    noise: Points | None = None,
    replicates: int | None = None,
    nan_policy: NanPolicy | None = None,
    backend: BackendName = "auto",
    n_threads: int | None = None,
    check: bool = False,
    progress: bool = False,
) -> Comparison:
    """The mean of a's score less b's, in one pass over x. Arguments are as in `VAE.elbo`.

    `n_samples` and `proposal` are as in the method that `metric` names. Each model reads the
    columns that its own method would, and the call is refused where the two would disagree.
    """
    checks.choice(metric, "metric", ("elbo", "log_likelihood"))
    checked_proposal(proposal)
    _require_comparable(a, b)
    lead = b if b.n_covariates > a.n_covariates else a
    nan_policy = policy_for(b if a.takes_gaps else a, nan_policy)
    tables = _shared_tables(a, b, x, covariates)
    (a, a_columns), (b, b_columns) = _in_order_of(lead, a), _in_order_of(lead, b)
    discrete, given = (_kinds(a, a_columns) != _kinds(b, b_columns)).any(axis=1)
    if discrete or given:
        why = "gives a probability, and one a density" if discrete else "takes a total as given"
        raise ValueError(
            f"a {a.terms.title} model and a {b.terms.title} one do not compare: one {why}"
        )

    def require_support(rows: Array, name: str, first_row: int) -> None:
        for model, columns in (a, a_columns), (b, b_columns):
            model.require_support(rows[:, columns], name, first_row)

    paired = partial(_paired, metric, a_columns, b_columns)
    options = noise, replicates, tolerance, precision
    if metric == "elbo":
        estimator: Estimator = "A" if max(a.prior.components, b.prior.components) > 1 else "B"
        requests = [elbo_request(m, n_samples, seed, estimator, *options) for m in (a, b)]
    else:  # two kinds of proposal would differ in their bias
        proposal = proposal if can_fit(a) and can_fit(b) else "encoder"
        requests = [log_likelihood_request(m, n_samples, seed, proposal, *options) for m in (a, b)]
    left, right = (
        bound_task(model, [request], nan_policy, backend, n_threads, check)
        for model, request in zip((a, b), requests, strict=True)
    )
    twin = None
    if left.check and right.check:
        both = left.check, right.check
        limits = max(check.tolerance for check in both), max(check.nats for check in both)
        twin = Check(partial(paired, left.check.work, right.check.work), "ab", *limits)
    work, kept = partial(paired, left.work, right.work), ["difference"]
    size = min(left.block_rows or 1, right.block_rows or 1)
    task = Task(
        work, lead, size, nan_policy, ["a", "b", *kept], kept, twin, kept, None, require_support
    )
    with progress_bar(progress, getattr(x, "shape", [None])[0]) as advance:
        part = run_tables(task, tables, (), advance)
    warn_of_rows(summary := part.summary, requests[0])
    difference, mc_error = summary.mean("difference"), monte_carlo_error(summary, metric)
    standard_error = summary.standard_error("difference")
    # The spread of rows misses the noise that equal rows share, so both errors count.
    half = math.hypot(student_t(summary.scored - 1) * standard_error, mc_error)
    return Comparison(
        **part.fields("difference"),
        interval=(difference - half, difference + half),
        mc_error=mc_error,
        standard_error=standard_error,
        a=summary.mean("a"),
        b=summary.mean("b"),
        binary=summary.binary(a),
        metric=metric,
        estimator=requests[0].rule.estimator,
        n_samples=max(request.rule.n_samples for request in requests),
        n_unreliable=summary.sums.get("unreliable", 0),
        n_capped=summary.sums.get(f"{metric} capped", 0),
    )


@np.errstate(all="ignore")
def _paired(
    metric: str, a_columns: Any, b_columns: Any, left: Work, right: Work, x: Array
) -> Scores:
    first, second = left(x[:, a_columns]), right(x[:, b_columns])
    a, b = first.columns[metric], second.columns[metric]
    bars, capped = (f"{metric} replicates", f"{metric} spares"), f"{metric} capped"
    sums = added(
        {key: first.sums[key] for key in bars if key in first.sums},
        {key: -second.sums[key] for key in bars if key in second.sums},
    )
    sums[capped] = first.sums.get(capped, 0) + second.sums.get(capped, 0)
    if metric != "elbo":
        either = first.columns["unreliable"] | second.columns["unreliable"]
        sums["unreliable"] = int(np.count_nonzero(either))
    return Scores({"difference": a - b, "a": a, "b": b}, first.flags | second.flags, sums)


def _require_comparable(a: Graph, b: Graph) -> None:
    for name, model in ("a", a), ("b", b):
        require_model(model, name)
        if not model.posterior:
            raise ValueError(f"{name} has no encoder, and compare needs one for each model")
    if a.n_features != b.n_features:
        raise ValueError(f"a has {a.n_features} features, but b has {b.n_features}")
    if (
        a.n_covariates
        and b.n_covariates
        and (a.n_covariates, a.covariate_names) != (b.n_covariates, b.covariate_names)
    ):
        raise ValueError("a and b take different covariates")
    if a.input_steps != b.input_steps:
        ways = " and ".join(str(model.input_steps or "none") for model in (a, b))
        raise ValueError(
            f"the models differ in their input steps ({ways}), so they score different values: "
            "if the same steps suit both, give them to both"
        )
    if a.feature_names and b.feature_names:
        _places_in(b.feature_names, a.feature_names)
    ours, theirs = (
        {name_key(c.name): list(map(level_key, c.levels)) for c in schema.columns if c.levels}
        for schema in (a.schema or Schema((), {}), b.schema or Schema((), {}))
    )
    for name in sorted(name for name in ours | theirs if ours.get(name) != theirs.get(name)):
        raise ValueError(f"a and b know different categories of {name!r}: fit both to one table")


def _places_in(theirs: Sequence[str], names: Sequence[str]) -> list[int]:
    found = list(map(Finder(theirs), names))
    if odd := [name for name, places in zip(names, found, strict=True) if len(places) != 1]:
        raise ValueError(f"a has the feature {min(odd)!r}, but b does not")
    return [places[0] for places in found]


def _shared_tables(a: Graph, b: Graph, x: Any, covariates: Any) -> Tables:
    """The tables of x, provided that both models take each column the same way.

    They are in a's order, or in b's if only that has covariates.
    """
    unnamed = "a" if not a.feature_names else "b" if not b.feature_names else None
    names = a.feature_names or b.feature_names
    reader = max((b, a) if unnamed == "b" else (a, b), key=lambda model: model.n_covariates)
    for first_row, table in model_tables(reader, x, "x", covariates):
        if unnamed and names and table.names and table.names[: len(names)] != names:
            raise ValueError(
                f"{unnamed} has no feature names and takes the columns of {table.name} as they "
                "stand, so they must be the other model's features, in its order"
            )
        if not unnamed and table.names is None and a.feature_names != b.feature_names:
            raise ValueError(
                f"a and b order their features differently, so {table.name} needs named columns"
            )
        yield first_row, table


def _kinds(model: Graph, columns: Any) -> Array:
    """For each shared feature, whether it is discrete, and whether its total is given."""
    places = np.arange(model.n_columns)[columns][: model.n_features]
    discrete = model.by_column([term.family.discrete for term in model.terms])
    kinds = np.array([discrete, model.indispensable[: model.n_features]])
    return kinds[:, np.argsort(places)]


def _in_order_of(a: Graph, b: Graph) -> tuple[Graph, Any]:
    """b, and the columns that it takes of a's rows.

    A row's noise depends on the order of its values, so a plain b takes on a's order instead.
    """
    if not (a.feature_names and b.feature_names) or a.feature_names == b.feature_names:
        return b, slice(b.n_columns)
    order = _places_in(b.feature_names, a.feature_names)
    if (
        len(b.terms) > 1
        or b.terms[0].family not in (Bernoulli, Gaussian)
        or not plain.is_plain(b.nodes)
    ):
        return b, np.r_[np.argsort(order), b.n_features : b.n_columns]
    moved = b.holding(plain.reordered(b.nodes, order))
    return moved.changed(feature_names=a.feature_names, weight_logvar=None), slice(b.n_columns)
