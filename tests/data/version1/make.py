"""The files of format version 1 in this folder. vaeber 0.1.0 (commit 87e15f4) wrote them:

PYTHONPATH=tests python tests/data/version1/make.py
"""

import json
import tempfile
from dataclasses import replace
from pathlib import Path
from shutil import copy

import numpy as np
from builders import LIKELIHOODS, random_model

import vaeber
from vaeber import Prior, Scaler
from vaeber.cli import main

FOLDER = Path(__file__).parent
SMALL = {"hidden": 4, "batch_size": 20}
# Each checkpoint's rows, and its options.
RUNS = {
    "aevb": ("real", SMALL),
    "early-stopping": ("binary", SMALL | {"validation": 0.25, "optimizer": "adagrad"}),
    "paper": ("binary", SMALL | {"preset": "paper", "dtype": "float64"}),
    "given-parts": (
        "real",
        SMALL | {"scale": [1, 2, 3], "scaler": Scaler(1, 2), "prior": Prior([[0], [1]], 1, [1, 2])},
    ),
    "given-model": ("real", {"model": random_model(3, (4,), 2, "head"), "batch_size": 20}),
    "wake-sleep": ("binary", SMALL | {"method": "wake-sleep"}),
    "mcem": ("real", SMALL | {"method": "mcem", "scale": "feature"}),
    "full-vb": ("real", SMALL | {"method": "full-vb"}),
}
# Each model that the command fitted: its rows, and its flags.
COMMANDS = {
    "scale": ("pixels", ["--scale", "255"]),
    "scale-float32": ("pixels32", ["--scale", "0.3"]),
    "binarize": ("pixels", ["--binarize", "127"]),
    "both": ("pixels", ["--scale", "255", "--binarize", "0.5"]),
}


def models():
    """Every likelihood, activation, kind of scale head and optional part."""
    activations = "identity tanh relu leaky_relu elu softplus sigmoid gelu gelu_tanh silu".split()  # noqa: SIM905
    for index, activation in enumerate(activations):
        likelihood = LIKELIHOODS[index % 5]
        model = random_model(
            3,
            [(4,), (4, 2), ()][index % 3 if index else 2],
            2,
            likelihood,
            activation=activation,
            output=activation if likelihood != "bernoulli" else "identity",
            kind=("logvar", "log_sigma", "softplus")[index % 3],
            clip=[(-np.inf, np.inf), (-1, np.inf), (-0.5, 0.5)][index // 2 % 3],
            dtype=np.float32 if index < 5 else np.float64,
            prior=[Prior(), Prior([1, 2], 0.5), Prior([[0, 1], [-1, 0.5]], 0.7, [1, 3])][index % 3],
            scaler=Scaler([1, 2, 3], 2) if index % 5 in (1, 4) else None,
            feature_names=["größe", 'a "b"', ""] if index % 2 else None,
        )
        yield f"{likelihood}-{activation}", model
    yield "decoder-alone", replace(model, encoder=None)


def fit_command(name, epochs, folder):
    rows, flags = COMMANDS[name]
    options = ["--hidden", "4", "--epochs", str(epochs), "--no-progress", "--resume"]
    checkpoint, output = folder / f"command-{name}.checkpoint", folder / f"command-{name}.model"
    files = ["--checkpoint", str(checkpoint), "-o", str(output)]
    assert main(["fit", str(FOLDER / f"{rows}.npy"), *flags, *options, *files]) == 0
    return output


def write(scratch):
    random = np.random.default_rng(0)
    real = random.normal(size=(60, 1)) * [1, 2, -1] + random.normal(size=(60, 3))
    pixels = random.integers(256, size=(60, 3), dtype=np.uint8)
    rows = {"real": real, "binary": real > 0, "pixels": pixels, "pixels32": pixels.astype("f4")}
    for name, x in rows.items():
        np.save(FOLDER / name, x)
    expected = {}
    for name, model in models():
        model.save(FOLDER / f"{name}.model")
        x = rows["binary" if name.startswith("bernoulli") else "real"][:4]
        expected[name] = model.elbo(x, mu=x[:, :2], logvar=x[:, 1:]).elbo_per_point
        if model.encoder:
            expected[f"{name} encoded"] = np.array(model.encode(x))
    for name, (kind, options) in RUNS.items():
        path = FOLDER / f"{name}.checkpoint"
        run = vaeber.fit(rows[kind], epochs=2, checkpoint=path, **options)
        expected[f"{name} saved"] = run.model.flatten()
        run = vaeber.fit(
            rows[kind], epochs=4, checkpoint=copy(path, scratch), resume=True, **options
        )
        expected[f"{name} resumed"] = run.model.flatten()
    for name, (kind, _) in COMMANDS.items():
        files = [
            fit_command(name, 2, FOLDER),
            FOLDER / f"{kind}.npy",
            "-o",
            scratch / f"{name}.npy",
        ]
        assert main(["score", *map(str, files)]) == 0
        expected[f"command-{name}"] = np.load(files[-1])["elbo"][:8]
        copy(FOLDER / f"command-{name}.checkpoint", scratch)
        expected[f"command-{name} resumed"] = vaeber.load(fit_command(name, 4, scratch)).flatten()
    (FOLDER / "expected.json").write_text(json.dumps({k: v.tolist() for k, v in expected.items()}))


if __name__ == "__main__":
    assert vaeber.__version__ == "0.1.0"
    with tempfile.TemporaryDirectory() as scratch:
        write(Path(scratch))
