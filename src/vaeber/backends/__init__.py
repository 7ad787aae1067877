"""Chooses between the native backend and its twin in Python, and readies models to run on them."""

from functools import cache
from typing import Any

import numpy as np

from vaeber.backends.protocol import Backend, Engine, Precision
from vaeber.data import BackendName, checks
from vaeber.data.bad_rows import warn
from vaeber.model.graph import Graph

_PROBES = 16
_MOST_ROUNDING = 1e-3  # nats a row
# Without the first flag pip does nothing, and without the second it reuses the wheel that it built.
_ADVICE = (
    "Install GCC or clang, then repeat vaeber's pip install with "
    "--force-reinstall --no-cache-dir --no-deps"
)


def select(name: BackendName) -> Backend:
    """The named backend; "auto" is the native one where it was built."""
    return _load(checks.choice(name, "backend", ("auto", "native", "python")))


def engine(model: Graph, name: BackendName, precision: Precision = "full") -> Engine:
    """The model ready to evaluate, as it stands. It is kept for as long as the model is."""
    backend = select(name)
    if (key := (backend.name, precision)) not in model.cache:
        # Given a copy, the engine is in no cycle, and its memory goes when the model does.
        copy = model.holding({})
        if precision == "auto":
            model.cache[key] = backend.integer_engine(copy) or engine(model, name)
        else:
            model.cache[key] = backend.engine(copy)
    ready: Engine = model.cache[key]
    return ready


def precise(model: Graph, name: BackendName) -> Graph:
    """The model that computes for this one: itself, or where float32 is too coarse its float64."""
    if "widened" not in model.cache:
        coarse = model.dtype == np.float32 and rounding_error(model, name) > _MOST_ROUNDING
        model.cache["widened"] = model.astype(np.float64) if coarse else None
    return model.cache["widened"] or model


@np.errstate(all="ignore")
def rounding_error(model: Graph, name: BackendName) -> float:
    """How many nats rounding to the dtype can cost the worst of a few typical rows.

    A cell that lies k standard deviations from zero is rounded by about k eps / 2 of them, and its
    log-density moves by as many nats. The errors of different cells are independent.
    """
    prior, m = model.prior, model.latent_dim
    squares = np.square(prior.mean / prior.sigma).max() * m
    if not (model.terms.binary or model.calls):
        if "probes" not in model.plans:
            z = prior.sample(_PROBES, m, np.random.default_rng(0))
            context = np.tile(
                np.arange(model.n_context) == model.n_covariates, (_PROBES, 1)
            )  # total 1
            model.plans["probes"] = np.hstack([z, context])
        z, x = model.plans["probes"].astype(model.dtype), np.ones((1, model.n_features))
        outputs = [output.astype(float) for output in engine(model, name).decode(z, 1)]
        rows = np.zeros(_PROBES)
        for term, own in model.terms.each(outputs):
            cells = own[0] ** 2 * term.family.fisher(x[:, term.columns], own)[0]
            rows += np.nansum(cells.reshape(_PROBES, -1), axis=1)
        squares += rows.max()
    return float(np.sqrt(squares) * np.finfo(model.dtype).eps / 2)


def info() -> dict[str, Any]:
    """The default backend, its instruction set and those it could use, and its thread count."""
    backend = select("auto")
    return {"backend": backend.name} | backend.describe()


@cache
def _load(name: BackendName) -> Backend:
    if name != "python":
        try:
            from vaeber.backends.native import NativeBackend
        except ImportError as error:
            problem = f"vaeber's native extension is not available ({error})"
            if name == "native":
                raise ImportError(f"{problem}. {_ADVICE}") from error
            warn(f"{problem}; using the much slower Python backend. {_ADVICE}")
        else:
            return NativeBackend()
    from vaeber.backends.python import PythonBackend

    return PythonBackend()
