"""How a model is trained: the options of `fit` that steer the steps, and their defaults."""

import math
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from vaeber.backends.protocol import Objective, Optimizer
from vaeber.data import Random, checks
from vaeber.estimate.request import choose_rule
from vaeber.model.graph import Graph

_WIDE_COLUMNS = 256
_ADAGRAD_IDLE_STEPS = 100
_AUTO_STEPS = 30_000
_AUTO_REPORT_STEPS = 50
_PATIENCE_EPOCHS, _PATIENCE_STEPS = 10, 1000
_AEVB_ONLY = {"estimator": None, "n_samples": 1, "kl_weight": 1, "kl_warmup": 0}


class Recipe(NamedTuple):
    """None leaves a choice open until `completed`."""

    method: str
    preset: Any
    seed: int
    epochs: Any
    batch_size: int
    optimizer: Any
    learning_rate: Any
    weight_decay: Any
    binarize: Any
    estimator: Any
    n_samples: int
    kl_weight: float
    kl_warmup: float
    early_stopping: bool
    patience: Any
    report_every: Any

    def completed(self, model: Graph, n: int, validated: bool) -> "Recipe":
        """Checked, and with every open choice made for n training rows."""
        for name, default in _AEVB_ONLY.items():
            if self.method != "aevb" and getattr(self, name) != default:
                raise ValueError(f"{name} applies only with method='aevb'")
        if self.binarize and not model.terms.binary:
            raise ValueError("binarize applies only with likelihood='bernoulli'")
        if self.patience is not None and not validated:
            raise ValueError("patience needs validation: pass rows, or a fraction to hold out")
        batch_size, paper = min(n, checks.count(self.batch_size, "batch_size")), bool(self.preset)
        per_epoch = math.ceil(n / batch_size)

        def given(name: str, default: Any) -> tuple[Any, str]:
            return default if getattr(self, name) is None else getattr(self, name), name

        rates = {"adam": _adam_rate(model), "adagrad": 0.02}
        optimizer = checks.choice(*given("optimizer", "adagrad" if paper else "adam"), rates)
        n_samples = checks.count(self.n_samples, "n_samples", 1, checks.MAX_GRADIENT_DRAWS)
        patience = max(_PATIENCE_EPOCHS, math.ceil(_PATIENCE_STEPS / per_epoch))
        report_every = math.ceil(_AUTO_REPORT_STEPS / per_epoch) if self.epochs is None else 1
        return self._replace(
            epochs=checks.count(*given("epochs", math.ceil(_AUTO_STEPS / per_epoch))),
            batch_size=batch_size,
            optimizer=optimizer,
            learning_rate=checks.positive(*given("learning_rate", rates[optimizer])),
            weight_decay=checks.non_negative(*given("weight_decay", 1 / n)),
            binarize=bool(given("binarize", paper and model.terms.binary)[0]),
            estimator=choose_rule(model, self.estimator, n_samples).estimator,
            n_samples=n_samples,
            kl_weight=checks.non_negative(self.kl_weight, "kl_weight"),
            kl_warmup=checks.non_negative(self.kl_warmup, "kl_warmup"),
            early_stopping=validated and bool(self.early_stopping),
            patience=checks.count(*given("patience", patience)),
            report_every=checks.count(*given("report_every", report_every)),
        )

    def objective(self, model: Graph) -> Objective:
        rule = choose_rule(model, self.estimator, self.n_samples, self.seed, replicates=1)
        return Objective("bound", rule, self.kl_weight, self.binarize)

    @property
    def update(self) -> Optimizer:
        """Adagrad's first steps are all of full size; the paper's recipe sits them out."""
        idle = _ADAGRAD_IDLE_STEPS if self.preset and self.optimizer == "adagrad" else 0
        return Optimizer(self.optimizer, self.learning_rate, self.weight_decay, idle)


def _adam_rate(model: Graph) -> float:
    """Lower for wide Gaussian rows: most of their minibatches hold some far-out cell, whose huge
    gradient throws the weights off in proportion to the rate."""
    share = 1 if model.terms.discrete.all() else _WIDE_COLUMNS / model.n_features
    return 1e-3 * min(1, max(0.25, share))


class Purpose(IntEnum):
    WEIGHTS, SPLIT, STEP, VALIDATION, CHAINS = range(5)


def generator(seed: int, purpose: Purpose, step: int = 0) -> Random:
    """Independent for each purpose and step, so that no checkpoint has to hold its state."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(purpose, step)))
