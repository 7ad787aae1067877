"""python -m benchmarks.paper.defaults DATA_FOLDER: test bounds of `fit` without options."""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from scipy.stats import multivariate_normal
from sklearn.datasets import load_breast_cancer, load_digits

import vaeber
from benchmarks import datasets
from vaeber.training.architecture import MIN_SCALE


def raw_table(n: int) -> np.ndarray:
    """Two factors behind columns of size 1e-6 to 1e6, an offset of 1e9, a constant, a rare flag."""
    random = np.random.default_rng(0)
    a, b = random.normal(size=(2, n))
    signal = np.c_[a, b, np.tanh(2 * a), a * b, a**2] + 0.2 * random.normal(size=(n, 5))
    columns = signal * [1e6, 1e-6, 1, 1e3, 1] + [0, 0, 1e9, 0, 0]
    return np.c_[columns, np.full(n, 7), np.arange(n) % 200 == 0]


def splits(folder: Path) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    random = np.random.default_rng(0)
    yield "Raw table", *np.split(raw_table(2200), [200])
    yield "Breast cancer", *np.split(random.permutation(load_breast_cancer().data), [450])
    yield "Digits", *np.split(random.permutation(load_digits().data), [1500])
    yield "Frey Face, raw pixels", *np.split(random.permutation(datasets.frey(folder)), [1768])
    yield "MNIST, raw pixels", datasets.mnist(folder, "train"), datasets.mnist(folder, "test")


def one_normal(train: np.ndarray, test: np.ndarray) -> float:
    """A full-covariance normal, with the floor of images added to its variances."""
    mean, spread = train.mean(axis=0), np.where(np.ptp(train, axis=0), train.std(axis=0), 1)
    covariance = np.cov(((train - mean) / spread).T) + MIN_SCALE**2 * np.eye(len(mean))
    log_p = multivariate_normal(cov=covariance).logpdf((test - mean) / spread)
    return float(log_p.mean() - np.log(spread).sum())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    scales = '`scale="head"` | `scale="feature"`'
    print(f"| Data | Rows x columns | No options | {scales} | One full normal |")
    print("|---|---|---|---|---|---|")
    for name, train, test in splits(parser.parse_args().data):
        default = vaeber.fit(train)
        runs = [
            default if default.options["scale"] == scale else vaeber.fit(train, scale=scale)
            for scale in ("head", "feature")
        ]
        bounds = [run.model.elbo(test, 8).elbo for run in (default, *runs)]
        bounds.append(one_normal(train, test))
        cells = " | ".join(f"{bound:,.1f}" for bound in bounds)
        print(f"| {name} | {len(train):,} x {train.shape[1]} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
