"""AUROC of telling MNIST from Fashion-MNIST, in both directions, beside two other detectors.

    python -m benchmarks.anomaly MNIST_FOLDER FASHION_MNIST_FOLDER

Each detector is fitted to the same rows of one set, and ranks test rows of both sets. The neural
ones make the same number of passes in minibatches of the same size. Nothing is tuned.
"""

import argparse
import gzip
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from pyod.models.vae import VAE
from sklearn.ensemble import IsolationForest
from sklearn.metrics import roc_auc_score
from threadpoolctl import threadpool_limits

from vaeber.sklearn import VAEDensity

Rows = NDArray[np.float32]
Detector = Callable[[Rows, Rows, int], NDArray[np.floating]]
"""From training rows, test rows and a seed to scores that are higher for more normal rows."""

EPOCHS, BATCH_SIZE = 10, 100
PIXELS = {"grey": lambda x: x / 255, "binary": lambda x: x > 127}


def images(folder: Path, stem: str, count: int) -> NDArray[np.uint8]:
    raw = gzip.decompress((folder / f"{stem}-images-idx3-ubyte.gz").read_bytes())
    return np.frombuffer(raw, np.uint8, offset=16).reshape(-1, 784)[:count]


def ours(train: Rows, test: Rows, seed: int, **options: object) -> NDArray[np.floating]:
    density = VAEDensity(epochs=EPOCHS, batch_size=BATCH_SIZE, random_state=seed, **options)
    return density.fit(train).score_samples(test)


def forest(train: Rows, test: Rows, seed: int) -> NDArray[np.floating]:
    return IsolationForest(random_state=seed).fit(train).score_samples(test)


def pyod(train: Rows, test: Rows, seed: int, **options: object) -> NDArray[np.floating]:
    detector = VAE(epoch_num=EPOCHS, batch_size=BATCH_SIZE, random_state=seed, verbose=0, **options)
    detector.fit(train)
    return -detector.decision_function(test)


DETECTORS: dict[str, Detector] = {
    "vaeber, Bernoulli": partial(ours, likelihood="bernoulli"),
    "vaeber, Gaussian": partial(ours, likelihood="gaussian"),
    "IsolationForest": forest,
    "PyOD VAE, its own network": pyod,
    "PyOD VAE, 784-500-20": partial(
        pyod, encoder_neuron_list=[500], decoder_neuron_list=[500], latent_dim=20
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("mnist", type=Path, help="the folder of MNIST's gzipped IDX files")
    parser.add_argument("fashion", type=Path, help="the same for Fashion-MNIST")
    parser.add_argument("--train-rows", type=int, default=10_000)
    parser.add_argument("--test-rows", type=int, default=1000, help="from each set")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--threads", type=int, default=1)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)

    tasks = {}
    folders = {"MNIST": (args.mnist, args.fashion), "Fashion": (args.fashion, args.mnist)}
    for name, (normal, strange) in folders.items():
        train = images(normal, "train", args.train_rows)
        test = np.vstack([images(folder, "t10k", args.test_rows) for folder in (normal, strange)])
        for pixels, prepare in PIXELS.items():
            tasks[f"{name}, {pixels}"] = [prepare(x).astype(np.float32) for x in (train, test)]

    print(f"| Fitted to | {' | '.join(tasks)} |\n|---|{'---|' * len(tasks)}")
    with threadpool_limits(args.threads):
        for name, detect in DETECTORS.items():
            cells = []
            for train, test in tasks.values():
                is_normal = np.arange(len(test)) < len(test) // 2
                cells.append(f"{roc_auc_score(is_normal, detect(train, test, args.seed)):.3f}")
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
