"""The paper's experiments, and how one of them is trained and measured."""

import json
import math
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

import vaeber
from benchmarks import datasets
from vaeber.data.files import atomic_path

RATES = (0.01, 0.02, 0.1)
"""The paper picks Adagrad's step from these, by the training score after a short start."""
_USUAL_RATE = 0.02
_MINIBATCH = 100
FIGURE_2 = {"mnist": (3, 5, 10, 20, 200), "frey": (2, 5, 10, 20)}
FIGURE_3 = (1000, 50_000)
_STOPS = (300_000, 1_000_000, 3_000_000, 10_000_000, 30_000_000, 100_000_000)
_PILOT_ROWS = 300_000
_SCORED_DRAWS = 80_000  # over all rows of a split, which leaves a few hundredths of a nat of noise


@dataclass(frozen=True)
class Experiment:
    figure: int
    panel: str
    method: str
    dataset: str
    latents: int
    hidden: int
    n_train: int | None = None

    @property
    def name(self) -> str:
        return f"{self.panel}_{self.method}"

    @property
    def rates(self) -> tuple[float, ...]:
        """The steps to try. In Figure 2 a short start misleads: it favours 0.01 for wake-sleep,
        which can end tens of nats behind."""
        if self.name == "frey_z5_wake-sleep":
            return (0.01,)  # at the usual step it is slow to start using its latents
        return RATES if self.figure == 3 else (_USUAL_RATE,)

    @property
    def batch_size(self) -> int | None:
        """The paper's Monte Carlo EM is no on-line method: each of its rounds moves every row."""
        return self.n_train if self.method == "mcem" else _MINIBATCH

    @property
    def recipe(self) -> dict[str, Any]:
        """The preset reads the paper's N(0, 0.01) as a standard deviation, and lets Adagrad idle at
        first. With few latents on MNIST, a variance and plain Adagrad learn faster."""
        if self.dataset == "mnist" and self.latents <= 3:
            return {"init_std": 0.1, "optimizer": "adagrad", "binarize": True}
        return {"preset": "paper"}


def experiments() -> list[Experiment]:
    """Every run, with the two headline ones first."""
    hidden = {"mnist": 500, "frey": 200}
    runs = [
        Experiment(2, f"{dataset}_z{m}", method, dataset, m, hidden[dataset])
        for method in ("aevb", "wake-sleep")
        for dataset, sizes in FIGURE_2.items()
        for m in sizes
    ]
    runs += [
        Experiment(3, f"n{n}", method, "mnist", 3, 100, n)
        for method in ("mcem", "wake-sleep", "aevb")
        for n in FIGURE_3
    ]
    runs.append(Experiment(4, "mnist_z2", "aevb", "mnist", 2, 500))
    return sorted(runs, key=lambda run: run.name not in ("mnist_z20_aevb", "frey_z10_aevb"))


@lru_cache(maxsize=1)
def splits(folder: Path, dataset: str) -> tuple[np.ndarray, np.ndarray]:
    """Training and test pixels in [0, 1]. Every tenth face is a test frame."""
    if dataset == "mnist":
        train, test = (
            datasets.mnist(folder, split) / np.float32(255) for split in ("train", "test")
        )
        return train, test
    faces = datasets.frey(folder) / np.float32(256)
    is_test = np.arange(len(faces)) % 10 == 0
    return faces[~is_test], faces[is_test]


@dataclass(frozen=True)
class Study:
    """Where the data and the results are, and how many training rows each run sees."""

    data: Path
    out: Path
    rows: int
    scored_rows: int | None
    """A cap on the rows of each split that are scored."""
    threads: int | None

    def results(self, experiment: Experiment) -> dict[float, list[dict[str, float]]]:
        """The points measured so far, for each step size that was tried."""
        path = self.out / f"{experiment.name}.json"
        saved = json.loads(path.read_text()) if path.exists() else {}
        return {float(rate): points for rate, points in saved.items()}

    def best(self, experiment: Experiment) -> tuple[float, list[dict[str, float]]]:
        """The step size that went furthest, and among those the best on the training rows."""
        results = self.results(experiment)
        tried = [(rate, results[rate]) for rate in experiment.rates if results.get(rate)]
        return max(tried, key=lambda item: (item[1][-1]["rows"], item[1][-1]["train"]))

    def model(self, experiment: Experiment) -> vaeber.VAE:
        return vaeber.load(self._checkpoint(experiment, self.best(experiment)[0]))

    def complete(self, experiment: Experiment) -> str:
        """Trains and measures whatever is still missing."""
        for rate in experiment.rates:
            self._train(experiment, rate, min(self.rows, _PILOT_ROWS))
        self._train(experiment, self._pick(experiment), self.rows)
        rate, (*_, last) = self.best(experiment)
        return (
            f"{experiment.name}: {last['train']:.1f} / {last['test']:.1f} after {last['rows']:,} "
            f"rows and {last['seconds']:.0f} s, at step {rate}"
        )

    def _pick(self, experiment: Experiment) -> float:
        """The step size with the best training score at the end of the short start."""
        scores = {
            rate: point["train"]
            for rate, points in self.results(experiment).items()
            for point in points
            if rate in experiment.rates and point["rows"] <= _PILOT_ROWS
        }
        return max(scores, key=scores.__getitem__)

    def _checkpoint(self, experiment: Experiment, rate: float) -> Path:
        return self.out / f"{experiment.name}_{rate}.safetensors"

    def _train(self, experiment: Experiment, rate: float, rows: int) -> None:
        train, test = splits(self.data, experiment.dataset)
        train, results = train[: experiment.n_train], self.results(experiment)
        points = results.setdefault(rate, [])
        for stop in [*(stop for stop in _STOPS if stop < rows), rows]:
            epochs = max(1, stop // len(train))
            if points and points[-1]["rows"] >= epochs * len(train):
                continue
            try:
                run = vaeber.fit(
                    train,
                    experiment.latents,
                    experiment.hidden,
                    "bernoulli" if experiment.dataset == "mnist" else "gaussian",
                    epochs,
                    n_threads=self.threads,
                    method=experiment.method,
                    batch_size=experiment.batch_size,
                    learning_rate=rate,
                    report_every=math.ceil(50_000 / len(train)),
                    checkpoint=self._checkpoint(experiment, rate),
                    resume=True,
                    **experiment.recipe,
                )
            except vaeber.DivergenceError as error:
                print(f"{experiment.name} at step {rate}: {error}", flush=True)
                return
            record = run.history[-1]
            points.append(
                {
                    "rows": record.rows_seen,
                    "seconds": record.seconds,
                    "train": self._score(experiment, run.model, train),
                    "test": self._score(experiment, run.model, test),
                }
            )
            with atomic_path(self.out / f"{experiment.name}.json") as temporary:
                temporary.write_text(json.dumps(results, indent=1))

    def _score(self, experiment: Experiment, model: vaeber.VAE, x: np.ndarray) -> float:
        """Figure 3's marginal likelihood of the first 1,000 rows, or else the bound of all."""
        x = x[: 1000 if experiment.figure == 3 else None][: self.scored_rows]
        if model.terms.binary:
            x = np.random.default_rng(0).random(x.shape, np.float32) < x
        if experiment.figure == 3:
            return float(vaeber.marginal_log_likelihood(model, x, n_threads=self.threads))
        draws = 1 if self.scored_rows else math.ceil(_SCORED_DRAWS / len(x))
        return float(model.elbo(x, draws, n_threads=self.threads))
