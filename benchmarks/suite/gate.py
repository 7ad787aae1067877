"""The check of vaeber's own answers that comes before any timing."""

import json
import warnings
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from benchmarks.suite.inputs import CONVOLUTIONAL, EXAMPLES, FREY, MNIST, Array, Inputs
from benchmarks.suite.workload import Record
from vaeber import VAE


def checks(inputs: Inputs, golden: Path | None) -> list[Record]:
    """Raises if the two backends differ; gives each model's errors against the golden values."""
    expected = json.loads(golden.read_text()) if golden else {}
    found = []

    def note(name: str, check: str, error: float, limit: float) -> None:
        found.append({"model": name, "check": check, "error": float(error), "limit": limit})

    def note_bound(name: str, model: VAE, x: Array, case: Record, limit: float) -> None:
        bound = model.elbo(x, n_samples=4096)
        kl = np.abs(bound.kl_per_point / case["kl_per_point"] - 1).max()
        elbo = np.sqrt(np.mean((bound.elbo_per_point - case["elbo_per_point"]) ** 2))
        note(name, "KL, largest relative error", kl, 1e-5)
        note(name, "ELBO at 4,096 passes, RMS error per row", elbo, limit)

    for name in (MNIST, EXAMPLES, FREY):
        model, x = inputs.model(name), inputs.rows(name)[:64]
        model.elbo(x, check=True)
        if not golden:
            continue
        note_bound(name, model, x, case := expected[name], 0.015)
        with warnings.catch_warnings(action="ignore"):  # of the encoder's poor weights
            papers = model.log_likelihood(x, 5000, proposal="encoder")
        evidence = abs(papers.log_likelihood - case["log_likelihood_k5000"])
        note(name, "mean log-likelihood at K = 5,000, error", evidence, 3 if name == FREY else 0.3)
    if golden and find_spec("torch"):
        model, x = inputs.convolutional(), np.load(golden.with_name("conv_mnist_rows.npy"))
        model.elbo(x, check=True)
        case = json.loads(golden.with_name("converged.json").read_text())[CONVOLUTIONAL]
        note_bound(CONVOLUTIONAL, model, x, case, 0.02)  # its golden values are good to 0.01
    return found
