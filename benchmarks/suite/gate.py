"""The check of vaeber's own answers that comes before any timing."""

import json
import warnings
from pathlib import Path

import numpy as np

from benchmarks.suite.inputs import EXAMPLES, FREY, MNIST, Inputs
from benchmarks.suite.workload import Record


def checks(inputs: Inputs, golden: Path | None) -> list[Record]:
    """Raises if the two backends differ; gives each model's errors against the golden values."""
    expected = json.loads(golden.read_text()) if golden else {}
    found = []
    for name in (MNIST, EXAMPLES, FREY):
        model, x = inputs.model(name), inputs.rows(name)[:64]
        model.elbo(x, check=True)
        if not golden:
            continue
        case, bound = expected[name], model.elbo(x, n_samples=4096)
        kl = np.abs(bound.kl_per_point / case["kl_per_point"] - 1).max()
        elbo = np.sqrt(np.mean((bound.elbo_per_point - case["elbo_per_point"]) ** 2))
        with warnings.catch_warnings(action="ignore"):  # of the encoder's poor weights
            papers = model.log_likelihood(x, 5000, proposal="encoder")
        evidence = abs(papers.log_likelihood - case["log_likelihood_k5000"])
        for label, error, limit in (
            ("KL, largest relative error", kl, 1e-5),
            ("ELBO at 4,096 passes, RMS error per row", elbo, 0.015),
            ("mean log-likelihood at K = 5,000, error", evidence, 3 if name == FREY else 0.3),
        ):
            found.append({"model": name, "check": label, "error": float(error), "limit": limit})
    return found
