"""How well the defaults do on real tables: ranking, blame, p-values and speed.

    python -m benchmarks.tables DATA_FOLDER [ranking] [blame] [p_values] [speed]

The folder has `tables/` (penguins, planets, taxis and titanic of seaborn-data, as CSV) and
`adbench/` (sets of ADBench, as .npz files with X and y).
"""

import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.ensemble import IsolationForest
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import StandardScaler

import vaeber
from benchmarks.sections import Lines, print_sections
from vaeber.batch import score_files

TABLES = ("penguins", "titanic", "taxis", "planets")
_PEAK = """
import sys; from vaeber.batch import score_files
score_files(*sys.argv[1:], overwrite=True)
print(next(line.split()[1] for line in open("/proc/self/status") if "VmHWM" in line))
"""


def table(folder: Path, name: str) -> pd.DataFrame:
    return pd.read_csv(folder / "tables" / f"{name}.csv")


def split(frame: pd.DataFrame, rows: int, seed: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    shuffled = frame.sample(frac=1, random_state=seed)
    return shuffled[:rows], shuffled[rows:]


def _ours(train: np.ndarray, test: np.ndarray, seed: int) -> np.ndarray:
    return -np.fmax(vaeber.fit(train, seed=seed).model.elbo(test).elbo_per_point, -1e300)


def _neighbour(train: np.ndarray, test: np.ndarray, seed: int) -> np.ndarray:
    scale = StandardScaler().fit(train).transform
    return NearestNeighbors(n_neighbors=5).fit(scale(train)).kneighbors(scale(test))[0][:, -1]


def _forest(train: np.ndarray, test: np.ndarray, seed: int) -> np.ndarray:
    return -IsolationForest(random_state=seed).fit(train).score_samples(test)


def ranking(folder: Path) -> Lines:
    """Mean AUROC, from half of each set's normal rows. Every other set chose the defaults."""
    paths = sorted((folder / "adbench").glob("*.npz"), key=lambda p: int(p.name.split("_")[0]))
    yield ["Detector", "Sets that chose the defaults", "The other sets", "All"]
    detectors = {"vaeber": _ours, "Fifth nearest neighbour": _neighbour, "IsolationForest": _forest}
    for name, detect in detectors.items():
        areas = np.empty((len(paths), 3))
        for index, seed in np.ndindex(areas.shape):
            with np.load(paths[index]) as data:
                x, y = data["X"].astype(float), data["y"]
            normal = np.random.default_rng(seed).permutation(np.flatnonzero(y == 0))
            train, test = np.split(np.r_[normal, np.flatnonzero(y)], [len(normal) // 2])
            areas[index, seed] = roc_auc_score(y[test], detect(x[train], x[test], seed))
        yield [name, *(f"{part.mean():.3f}" for part in (areas[::2], areas[1::2], areas))]


def blame(folder: Path) -> Lines:
    """The share of new rows in which `explain` names a planted cell first."""
    yield ["Table", "Five standard deviations up", "Ten times the value"]
    for name in TABLES:
        train, test = split(frame := table(folder, name), len(frame) * 2 // 3, 0)
        model, random = vaeber.fit(train).model, np.random.default_rng(0)
        numbers = [c.name for c in model.schema.columns if c.family in ("gaussian", "lognormal")]
        shares = []
        for change in (lambda v, sd: v + 5 * sd), (lambda v, sd: 10 * v):
            rows = test[:1000].astype(dict.fromkeys(numbers, float))
            planted = random.choice(numbers, len(rows))
            for column in numbers:
                rows.loc[planted == column, column] = change(rows[column], train[column].std())
            changed = (rows[numbers].fillna(0) != test[:1000][numbers].fillna(0)).any(axis=1)
            named = np.array(model.feature_names)[np.nanargmax(model.explain(rows), axis=1)]
            shares.append(f"{(named == planted)[changed].mean():.1%}")
        yield [name, *shares]


def p_values(folder: Path) -> Lines:
    """The share of new rows with p <= 0.05: its mean over five splits, and its range."""
    yield ["Table", "Training rows", "As they are", "With a fifth of the cells removed"]
    for name in TABLES:
        frame = table(folder, name)
        for rows in 200, len(frame) * 3 // 4:
            shares = np.empty((5, 2))
            for seed in range(len(shares)):
                train, test = split(frame, rows, seed)
                model = vaeber.fit(train, seed=seed).model
                gaps = test.mask(np.random.default_rng(seed).random(test.shape) < 0.2)
                shares[seed] = [(model.p_value(x) <= 0.05).mean() for x in (test, gaps)]
            cells = (f"{s.mean():.1%} ({s.min():.1%} to {s.max():.1%})" for s in shares.T)
            yield [name, f"{rows:,}", *cells]


def _seconds(calls: list[Callable[[], object]]) -> np.ndarray:
    """The best of two for each, taken in turn."""
    times = np.empty((2, len(calls)))
    for turn, index in np.ndindex(times.shape):
        start = time.perf_counter()
        calls[index]()
        times[turn, index] = time.perf_counter() - start
    return times.min(axis=0)


def _plain_twin(model: vaeber.VAE, n: int) -> tuple[vaeber.VAE, pd.DataFrame]:
    """A Gaussian model with the same latents, hidden layer and outputs, and n rows for it."""
    hidden, outputs = (model.widths[f"decoder.{layer}"] for layer in range(2))
    rows = np.random.default_rng(0).normal(size=(n, outputs)).round(2)
    frame = pd.DataFrame(rows, columns=[f"x{j}" for j in range(outputs)])
    return vaeber.fit(
        frame[:9000], model.latent_dim, hidden, "gaussian", 1, validation=0.1
    ).model, frame


def speed(folder: Path) -> Lines:
    """Microseconds a row, and the speed as a share of a plain model's."""
    yield ["Table", "Rows", "Frame", "Parquet file", "With its gaps", "MB, and at thrice the rows"]
    for name in TABLES:
        frame, n = table(folder, name), 10**5 if name == "taxis" else 10**6
        model = vaeber.fit(frame, epochs=100, validation=0.1).model
        own = frame.sample(n, replace=True, random_state=0).reset_index(drop=True)
        whole = model.impute(frame).sample(n, replace=True, random_state=0).reset_index(drop=True)
        plain, numbers = _plain_twin(model, n)
        pairs = (model, whole[list(model.feature_names)]), (plain, numbers)
        in_memory = _seconds([partial(m.elbo, x) for m, x in pairs])
        with tempfile.TemporaryDirectory() as scratch:
            jobs, output = [], Path(scratch, "scores.parquet")
            for index, (m, x) in enumerate((*pairs, (model, own))):
                x.to_parquet(path := Path(scratch, f"{index}.parquet"))
                jobs.append(partial(score_files, m, path, output, overwrite=True))
            on_files, peaks = _seconds(jobs), []
            model.save(saved := Path(scratch, "model"))
            for times in 1, 3:
                pd.concat([own] * times).to_parquet(path, index=False)
                command = [sys.executable, "-c", _PEAK, saved, path, output]
                peaks.append(f"{int(subprocess.check_output(command)) / 1024:.0f}")
        cells = (f"{t[0] / n * 1e6:.1f} ({t[1] / t[0]:.0%})" for t in (in_memory, on_files))
        yield [name, f"{n:,}", *cells, f"{on_files[2] / n * 1e6:.1f}", ", ".join(peaks)]


if __name__ == "__main__":
    warnings.simplefilter("ignore", UserWarning)
    print_sections(__doc__, ["data"], ranking, blame, p_values, speed)
