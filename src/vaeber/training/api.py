"""`fit`: checks the arguments, fills in the defaults and starts the loop."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from vaeber import backends
from vaeber.backends.protocol import Estimator
from vaeber.data import Array, BackendName, checks
from vaeber.data.files import PathLike
from vaeber.data.input_steps import InputSteps
from vaeber.estimate.calibration import HeldOut, quantiles_of
from vaeber.model.frozen import require_type
from vaeber.model.layers import Scaler
from vaeber.model.prior import Prior
from vaeber.training.aevb import Aevb
from vaeber.training.architecture import Architecture
from vaeber.training.checkpoint import Checkpoint, earlier_inputs
from vaeber.training.columns import Columns
from vaeber.training.folds import cross_fitted, held_out_parts, held_out_rows
from vaeber.training.full_vb import FullVb
from vaeber.training.loop import Loop
from vaeber.training.mcem import MonteCarloEm
from vaeber.training.recipe import Recipe
from vaeber.training.rows import model_rows
from vaeber.training.run import Fold, Run
from vaeber.training.start import given_model, new_model
from vaeber.training.wake_sleep import WakeSleep
from vaeber.vae import VAE

METHODS = {"aevb": Aevb, "wake-sleep": WakeSleep, "mcem": MonteCarloEm, "full-vb": FullVb}
_MOST_ROUNDING = 0.1  # nats a row: more would show in the history and in early stopping


def fit(
    x: Any,
    latent_dim: int | None = None,
    hidden: int | Sequence[int] | None = None,
    likelihood: Any = "auto",
    epochs: int | None = None,
    seed: int = 0,
    n_threads: int | None = None,
    *,
    covariates: Any = None,
    method: Literal["aevb", "wake-sleep", "mcem", "full-vb"] = "aevb",
    preset: Literal["paper"] | None = None,
    model: VAE | None = None,
    activation: str | None = None,
    output: str | None = None,
    scale: Any = None,
    min_scale: float | None = None,
    init_std: float | None = None,
    scaler: Scaler | Literal["auto"] | None = "auto",
    input_steps: InputSteps | None = None,
    prior: Prior | None = None,
    dtype: DTypeLike | None = None,
    feature_names: Sequence[str] | None = None,
    keep_wild: bool = False,
    batch_size: int = 100,
    optimizer: Literal["adam", "adagrad"] | None = None,
    learning_rate: float | None = None,
    weight_decay: float | None = None,
    binarize: bool | None = None,
    estimator: Estimator | None = None,
    n_samples: int = 1,
    kl_weight: float = 1.0,
    kl_warmup: float = 0,
    validation: Any = "auto",
    early_stopping: bool = True,
    patience: int | None = None,
    report_every: int | None = None,
    callback: Callable[[Run], object] | None = None,
    progress: bool = False,
    checkpoint: PathLike | None = None,
    resume: bool = False,
    backend: BackendName = "auto",
) -> Run:
    """Trains a VAE on the rows of x. One seed gives the same bits on any number of threads.

    Args:
        x: Rows in raw units: an array, a memory map, a data frame, a sparse matrix or chunks.
            A frame may hold text. Missing and wild cells are left out of the likelihood.
        latent_dim: By default half the number of columns, from 2 to 20.
        hidden: The encoder's widths, which the decoder mirrors; () gives a linear model.
            By default one layer of four times the number of columns, from 64 to 500.
        likelihood: A family's name, or a list of (number of columns, name). An instance in place
            of a name fixes that family's own values. "auto" chooses for each column of a frame, and
            a dictionary overrides it by column with a name, "lognormal" or "ignore". For an array
            it is Bernoulli if every value is 0 or 1 or under `binarize`, and else Gaussian.
        epochs: Passes over the rows. By default, until held-out rows stop gaining, or for about
            30,000 minibatches.
        seed: Fixes the first weights, the held-out rows, the order of rows and all noise.
        n_threads: As in `VAE.elbo`, like `backend` and `progress`.
        covariates: Numbers that both networks read, a row for each row of x. A frame's columns
            that they name are no features.
        method: "aevb", "wake-sleep", "mcem" (Monte Carlo EM, which has no encoder) or "full-vb"
            (a posterior over the decoder's weights too).
        preset: "paper" takes its defaults from Kingma and Welling (2014).
        model: A model to go on from, in place of the options from `activation` to `prior`.
        activation: Of the hidden layers; "tanh" by default.
        output: The activation of the mean, under a family with a scale.
        scale: That scale, in scaled units: computed from z by a "head" (the default for
            images), learned for each "feature" (for tables), or fixed at one number or several.
        min_scale: The floor of a learned scale, in scaled units. By default it is 0.1 for images,
            and follows each column's resolution in a table.
        init_std: The standard deviation of the first weights; Glorot's by default.
        scaler: "auto" standardises the columns whose family has a scale; None never does.
        input_steps: Prepare raw rows, here and wherever the model takes them later.
        prior: p(z), by default the standard normal.
        dtype: float32 (the default for a new model) or float64.
        feature_names: By default a data frame's column names. They also pick its columns.
        keep_wild: Learn even the values that lie far outside the rest of their columns.
        batch_size: Rows in a minibatch.
        optimizer: "adam" (the default) or "adagrad".
        learning_rate: By default 0.02 for Adagrad and 0.001 for Adam, or down to a quarter of
            that for Gaussian rows of more than 256 columns.
        weight_decay: On the mean loss. The default, 1 / rows, is a N(0, I) prior on the weights.
        binarize: Draw each cell afresh from Bernoulli(its value) on every visit.
        estimator: "B", "A", or "importance" for the importance-weighted objective.
        n_samples: Draws of z for each row and step.
        kl_weight: Scales the KL term of the objective. The history holds the true bound.
        kl_warmup: Epochs over which the KL's weight rises from 0.
        validation: Held-out rows, which end in any covariates, a fraction of x to hold out, or
            None. "auto" holds out a tenth, up to 5,000 rows, unless `epochs` is given. Their
            scores give the model its p-values; a small x is cross-fitted for those.
        early_stopping: With validation, stop when it no longer gains, and return the best model.
        patience: Epochs to wait for a gain. By default 10, or 1,000 minibatches if that is more.
        report_every: Epochs between the records of the history.
        callback: Called with the `Run` so far after each record. Returning True stops training.
        checkpoint: A file in which to keep the state of training.
        resume: Go on from `checkpoint` if it exists. `epochs` and `patience` may have changed.

    Raises:
        DivergenceError: The bound became non-finite or absurd. It holds the last good model.
    """
    learning: Any = METHODS[checks.choice(method, "method", METHODS)]
    if preset is not None:
        checks.choice(preset, "preset", ("paper",))
    seed, threads = checks.seed(seed), checks.threads(n_threads)
    if callback is not None and not callable(callback):
        raise TypeError(f"callback must be callable, not {type(callback).__name__}")
    if resume and checkpoint is None:
        raise ValueError("`resume=True` needs `checkpoint`, the file to go on from")
    require_type(scaler, "scaler", Scaler, str, type(None))
    require_type(input_steps, "input_steps", InputSteps, type(None))
    if isinstance(feature_names, str):
        raise TypeError("feature_names must be a sequence of strings")

    architecture = Architecture(
        latent_dim, hidden, likelihood, activation, output, scale, min_scale, init_std, scaler,
        prior, dtype, None if feature_names is None else tuple(feature_names),
    )  # fmt: skip
    earlier = earlier_inputs(checkpoint) if resume and checkpoint is not None else {}
    surveys = (
        not earlier or "keep_wild" in earlier
    )  # else it began without a survey, and goes on so
    if model is None:
        recipe_options = {"preset": preset, "binarize": binarize, "keep_wild": keep_wild}
        begun = new_model(x, covariates, architecture, input_steps, seed, recipe_options, surveys)
    elif input_steps is not None:
        raise ValueError("input_steps describes a new model, so it cannot be set beside model=")
    else:
        begun = given_model(x, covariates, architecture, model, keep_wild or not surveys)
    start, rows, open_ended = begun.model, begun.rows, epochs is None
    if earlier:
        # Both defaults depend on `epochs`, which may have changed.
        open_ended = earlier["validation"] != "None"
        report_every = int(earlier["report_every"]) if report_every is None else report_every
    elif start.dtype == np.float32 and backends.rounding_error(start, backend) > _MOST_ROUNDING:
        # A run that has begun is let through: its checkpoint cannot change its dtype.
        raise ValueError(
            "x lies too far from zero, for its spread, to be modelled in float32: "
            "pass dtype='float64', or a scaler that centres it"
        )
    own_rows, held = None, np.arange(0)
    if validation is None or np.isscalar(validation):
        held = held_out_rows(rows.n, validation, open_ended, seed)
    else:
        own_rows = model_rows(start, validation, "validation", None)
        Columns(own_rows, start.n_covariates, start.column_steps).require_support(start)
    asked = Recipe(
        method, preset, seed, epochs, batch_size, optimizer, learning_rate, weight_decay, binarize,
        estimator, n_samples, kl_weight, kl_warmup, early_stopping, patience, report_every,
    )  # fmt: skip

    def loop(held: Array, path: PathLike | None = None) -> Loop:
        training = begun.tame.without(held)
        held_out = begun.tame.only(held) if len(held) else own_rows
        recipe = asked.completed(start, training.n, held_out is not None)
        options = begun.options | recipe._asdict()
        inputs = {"x": rows, "validation": held_out} | options
        inputs |= {"keep_wild": bool(keep_wild)} if surveys else {}
        store = None if path is None else Checkpoint(path, resume, inputs)
        stepper = learning(start, training, recipe, backends.select(backend), threads)
        return Loop(stepper, held_out, options, store)

    run = replace(loop(held, checkpoint).run(callback, progress), left_out=begun.left_out)
    if not (run.model.posterior and (own_rows or len(held))):
        return run
    if own_rows:
        folds, parts = [], [HeldOut(run.model, iter([(0, own_rows)]))]
    else:
        folds = [Fold(run.model, held)]
        if run.stopped_by != "callback":
            folds = cross_fitted(rows.n, folds[0], lambda own: loop(own).run(None, progress), seed)
        parts = held_out_parts(begun.tame, folds)
    calibrated = run.model.changed(held_out=quantiles_of(parts, backend, n_threads))
    return replace(run, model=calibrated, folds=tuple(folds))
