"""The lowest-scoring rows of a stream, and the features that cost each the most."""

import heapq
from collections.abc import Sequence
from typing import Any

import numpy as np

from vaeber import backends
from vaeber.batch.inputs import Block
from vaeber.data import Array, BackendName, Floats
from vaeber.model.families import Outputs
from vaeber.model.graph import Graph
from vaeber.model.terms import Term

MAX_TOP = 10_000
_FEATURES, _DRAWS = 3, 64


class Worst:
    """Keeps `count` rows. Of rows that tie, the earlier is kept."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._rows: list[tuple[dict[str, Any], Array]] = []

    def add(self, block: Block, columns: dict[str, Floats]) -> None:
        if not self._count:
            return
        elbo = columns["elbo"]
        limit = self._rows[-1][0]["elbo"] if len(self._rows) == self._count else np.inf
        names = () if block.ids is None else block.ids.schema.names
        lower = np.flatnonzero(elbo < limit)
        for row in lower[np.argsort(elbo[lower], kind="stable")[: self._count]].tolist():
            ids = {name: _as_python(block.ids[name][row]) for name in names}
            entry = {"file": str(block.path), "row": block.first_row + row, "ids": ids}
            entry |= {name: float(values[row]) for name, values in columns.items()}
            self._rows.append((entry, block.x[row].astype(np.float64)))
        self._rows = heapq.nsmallest(self._count, self._rows, key=lambda kept: kept[0]["elbo"])

    def explain(self, model: Graph, labels: Sequence[str], backend: BackendName) -> list[Any]:
        """The rows, lowest first, each with its costliest features."""
        explained = []
        for entry, x in self._rows:
            expected, costs = feature_costs(model, x, backend)
            columns = {"value": x, "expected": expected, "cost": costs}
            features = [
                {"name": labels[j]} | {key: float(values[j]) for key, values in columns.items()}
                for j in np.argsort(-costs, kind="stable")[:_FEATURES]
            ]
            explained.append(entry | {"features": features})
        return explained


def _as_python(cell: Any) -> Any:
    try:
        return cell.as_py()
    except (OverflowError, ValueError):  # a time that is too late or too fine for Python
        return cell.cast("string").as_py()


@np.errstate(all="ignore")
def feature_costs(model: Graph, x: Floats, backend: BackendName) -> tuple[Floats, Floats]:
    """A row's mean reconstruction over its posterior, and the mean nats that each feature loses.

    The loss is measured from a decoder that predicts the feature exactly, so it is never negative
    and does not depend on the feature's unit.
    """
    model = backends.precise(model, backend)
    engine = backends.engine(model, backend)
    mu, posterior_logvar = engine.encode(x[None], 1)
    eps = np.random.default_rng(0).standard_normal((_DRAWS // 2, model.latent_dim))
    z = mu + np.exp(posterior_logvar / 2) * np.vstack([eps, -eps])
    z = np.hstack([z, model.context(model.scaled(x[None])).repeat(_DRAWS, axis=0)])
    outputs = [part.astype(np.float64) for part in engine.decode(z.astype(model.dtype), 1)]
    scaled = (model.row_scaler.apply(x) if model.row_scaler else x)[: model.n_features]

    def loss(term: Term, own: Outputs) -> Array:
        family, cells = term.family, scaled[None, term.columns]
        return np.asarray(family.best_log_density(cells, own) - family.log_density(cells, own))

    costs = model.terms.cells(outputs, loss).mean(axis=0)
    if np.isnan(costs).any():  # the networks overflowed, so the largest inputs are to blame
        costs = np.where(abs(scaled) == abs(scaled).max(), np.inf, np.nan)
    means = model.terms.mean(outputs, model.terms.totals(scaled[None]))
    labels = np.repeat(
        [term.classes > 0 for term in model.terms], [term.width for term in model.terms]
    )
    return model.unscaled(np.where(labels, means[0], means.mean(axis=0))), costs
