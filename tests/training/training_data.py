"""Data sets whose best possible fit is known."""

from importlib.resources import files

import numpy as np

METHODS = ("aevb", "wake-sleep", "mcem", "full-vb")


def digits():
    with np.load(files("vaeber") / "assets" / "digits.npz") as archive:
        return archive["pixels"]


def factor_rows(n, d=6, m=2, seed=0):
    random = np.random.default_rng(seed)
    loadings = random.normal(size=(m, d))
    return random.normal(size=(n, m)) @ loadings + 0.6 * random.normal(size=(n, d)) + 1


def ppca(x, m):
    """The highest mean log-likelihood of probabilistic PCA, and its noise's standard deviation
    (Tipping and Bishop 1999)."""
    d = x.shape[1]
    spectrum = np.linalg.eigvalsh(np.cov(x.T, bias=True))[::-1]
    noise = spectrum[m:].mean()
    log_determinant = np.log(spectrum[:m]).sum() + (d - m) * np.log(noise)
    return -(d * np.log(2 * np.pi * np.e) + log_determinant) / 2, np.sqrt(noise)


def bits(run):
    """All of a run that must be reproducible: everything but the clock."""
    history = np.array([record._replace(seconds=0) for record in run.history])
    logvar = np.asarray(run.model.weight_logvar if run.options["method"] == "full-vb" else 0)
    return run.model.flatten().tobytes(), logvar.tobytes(), history.tobytes(), run.epoch
