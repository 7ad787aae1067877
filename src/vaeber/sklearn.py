"""scikit-learn estimators over `vaeber.fit` (extra `sklearn`). Higher scores are more normal."""

# ruff: noqa: N803 (scikit-learn calls the rows X)

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, Self

import numpy as np

from vaeber.data import Array, Floats, checks
from vaeber.data.bad_rows import Flag
from vaeber.data.extras import require
from vaeber.data.files import PathLike
from vaeber.data.frames import frame_of
from vaeber.data.labels import places
from vaeber.data.tables import in_own_type, with_text
from vaeber.estimate.driver import model_tables
from vaeber.estimate.rarity import completed_scores
from vaeber.model.quantiles import Quantiles
from vaeber.training import Run, fit
from vaeber.vae import VAE, load

__all__ = ["VAEDensity", "VAEOutlierDetector"]

require("sklearn", "sklearn")  # names the extra if the imports below would fail

from sklearn import base  # noqa: E402
from sklearn.utils import _safe_indexing, validation  # noqa: E402

_HELD_OUT = 0.1
_FLOATS = (np.float64, np.float32)
_LOWEST = float(np.finfo(np.float32).min)  # scikit-learn's metrics refuse -inf


# A dataclass writes the constructor that scikit-learn asks for: one that only stores its arguments.
@dataclass(repr=False, eq=False, kw_only=True)
class _Estimator(base.BaseEstimator):
    latent_dim: int | None = None
    hidden: int | Sequence[int] | None = None
    activation: str | None = None
    likelihood: str | Mapping[str, str] = "auto"
    min_scale: float | None = None
    keep_wild: bool = False
    binarize: bool = False
    epochs: int | None = None
    batch_size: int = 100
    learning_rate: float | None = None
    weight_decay: float | None = None
    kl_weight: float = 1.0
    scoring: Literal["elbo", "log_likelihood"] = "elbo"
    n_samples: int | None = None
    tolerance: float | None = None
    random_state: Any = None
    n_threads: int | None = None

    def score_samples(self, X: Any) -> Floats:
        """Each row's ELBO or log p(x), in nats. A row scores the same in any batch."""
        return self._scores(self._rows(X))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.allow_nan = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def _train(self, X: Any, **more: Any) -> tuple[Any, Run]:
        """Fits the model, and gives the checked rows."""
        self._scoring()
        rows = self._checked(X, reset=True)
        seed = int(validation.check_random_state(self.random_state).randint(2**31 - 1))
        own = ("scoring", "n_samples", "tolerance", "random_state", "contamination", "model")
        options = {name: value for name, value in self.get_params(False).items() if name not in own}
        types = frame.types if (frame := frame_of(rows)) else [rows.dtype]
        dtype = np.float32 if in_own_type(np.zeros(1), types).dtype == np.float32 else np.float64
        run = fit(rows, seed=seed, dtype=dtype, **options, **more)
        self.model_, self.history_, self.seed_ = run.model, run.history, seed
        return rows, run

    def _rows(self, X: Any) -> Any:
        validation.check_is_fitted(self)
        return self._checked(X, reset=False)

    def _checked(self, X: Any, reset: bool) -> Any:
        """A frame stays one, for its labels and its text."""
        if frame_of(X):
            return validation.validate_data(self, X, reset=reset, skip_check_array=True)
        # An array that stands in for a frame has the columns that the model set aside.
        labels = () if reset or not self.model_.schema else getattr(self, "feature_names_in_", ())
        options = {"accept_sparse": "csr", "ensure_all_finite": "allow-nan", "reset": reset}
        text = len(labels) and with_text(X)
        rows = validation.validate_data(self, X, dtype=object if text else _FLOATS, **options)
        found = places(list(labels), self.model_.feature_names, "X") if len(labels) else None
        return rows if found is None else rows[:, found]

    def _scoring(self) -> str:
        """Checks the arguments of scoring, so that a bad one is found before the training."""
        if self.n_samples is not None:
            checks.count(self.n_samples, "n_samples", 1, checks.MAX_DRAWS)
        if self.tolerance is not None:
            checks.positive(self.tolerance, "tolerance")
        return checks.choice(self.scoring, "scoring", ("elbo", "log_likelihood"))

    def _scores(self, rows: Any) -> Floats:
        return self._estimates(self.model_, rows)

    def _estimates(self, model: VAE, rows: Any) -> Floats:
        name, options = self._scoring(), {"tolerance": self.tolerance, "n_threads": self.n_threads}
        estimate = partial(getattr(model, name), nan_policy="marginalize", replicates=1, **options)
        return np.asarray(estimate(rows, self.n_samples, self.seed_)[f"{name}_per_point"])


class VAEDensity(
    base.ClassNamePrefixFeaturesOutMixin, base.TransformerMixin, base.DensityMixin, _Estimator
):
    """A VAE as a density estimator, and as a transformer from rows to their posterior means.

    It computes in float32 if it is fitted to float32 rows, and otherwise in float64.

    Args:
        latent_dim: This and the arguments up to `kl_weight` go to `vaeber.fit`.
        scoring: Score by the "elbo", or by the "log_likelihood".
        n_samples: As in the `VAE` method that `scoring` names, like `tolerance`.
        random_state: Fixes training and the noise of scores, as elsewhere in scikit-learn.
        n_threads: By default, what OpenMP allows; joblib's workers lower that by themselves.

    Attributes:
        model_: The trained `vaeber.VAE`.
        history_: The records of its training.
        seed_: The seed that was drawn from `random_state`.
    """

    def fit(self, X: Any, y: Any = None) -> Self:
        """Trains on the rows of X."""
        self._train(X)
        return self

    def score(self, X: Any, y: Any = None) -> float:
        """The mean of `score_samples`."""
        return float(self.score_samples(X).mean())

    def transform(self, X: Any) -> Array:
        """The mean of q(z | x) for each row."""
        rows = self._rows(X)
        return self.model_.encode(rows, nan_policy="marginalize", n_threads=self.n_threads)[0]

    def inverse_transform(self, X: Any) -> Array:
        """The mean of p(x | z) for each row of latents."""
        validation.check_is_fitted(self)
        return self.model_.decode(X, n_threads=self.n_threads)

    def sample(self, n_samples: int = 1, random_state: Any = None) -> Array:
        """Rows drawn from the model."""
        validation.check_is_fitted(self)
        seed = validation.check_random_state(random_state).randint(2**31 - 1)
        count = checks.count(n_samples, "n_samples")
        return self.model_.sample(count, seed, n_threads=self.n_threads)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    @property
    def _n_features_out(self) -> int:
        return self.model_.latent_dim


@dataclass(repr=False, eq=False, kw_only=True)
class VAEOutlierDetector(base.OutlierMixin, _Estimator):
    """Calls a row an outlier when it scores below all but a share of the held-out rows.

    A row with gaps is scored once draws from the model have completed it. No score is below
    -3.4e38. That is the score of a row whose bound overflows, and of an impossible one: under an
    array's Bernoulli likelihood, one with a value outside [0, 1].

    Args:
        contamination: The share of new normal rows to flag, up to 0.5. With 0, the threshold lies
            below every training row.
        model: A `vaeber.VAE` or its file, to use in place of training. `fit` then needs rows only
            if it has no p-values, and takes them as held out. The rest is as in `VAEDensity`.

    Attributes:
        offset_: The score at which `decision_function` is zero.
    """

    contamination: float = 0.1
    model: VAE | PathLike | None = None

    def fit(self, X: Any = None, y: Any = None) -> Self:
        """Trains on most rows of X, and sets the threshold from the scores of held-out ones."""
        share = checks.real(self.contamination, "contamination")
        if not 0 <= share <= 0.5:
            raise ValueError(f"contamination must be from 0 to 0.5, got {share}")
        if self.model is None:
            rest = {"validation": _HELD_OUT, "early_stopping": False} if self.epochs else {}
            rows, run = self._train(X, **rest)
            folds = [(model, _safe_indexing(rows, held)) for model, held in run.folds]
        else:
            model = self.model if isinstance(self.model, VAE) else load(self.model)
            self.model_, self.history_, self.seed_ = model, (), 0
            if X is None and not (self._by_default and model.held_out):
                raise ValueError("for this model and scoring, fit needs rows that it has not seen")
            rows, folds = X, [(model, X)]
        if self._by_default and self.model_.held_out:
            held_out = self.model_.held_out
        else:
            held = [self._possible_scores(*fold) for fold in folds or [(self.model_, rows)]]
            scores = np.concatenate(held)
            if self.model is None and self.model_.held_out:  # which left wild cells out
                bounds = np.hstack([completed_scores(*f, threads=self.n_threads) for f in folds])
                scores = scores[bounds >= min(bounds.max(), self.model_.held_out.scores[0])]
            held_out = Quantiles.of(scores, 0 * scores, np.zeros((1, 3)))
        offset = held_out.threshold(share)
        own = np.empty(0) if X is None else self._scores(rows)
        if offset == -np.inf:
            offset = held_out.scores[0] if share else own.min(initial=held_out.scores[0])
        elif self.model is None:
            # scikit-learn expects just this share of the training rows, if that is as good.
            usual = np.quantile(own, [share])
            if (held_out.p_values(usual) - share) ** 2 <= share * (1 - share) / held_out.n:
                offset = usual[0]
        self.offset_ = max(float(offset), float(np.nextafter(_LOWEST, 0)))
        return self

    def decision_function(self, X: Any) -> Floats:
        """`score_samples` less `offset_`: negative for outliers."""
        return self.score_samples(X) - self.offset_

    def predict(self, X: Any) -> Array:
        """1 for inliers and -1 for outliers."""
        return np.where(self.decision_function(X) < 0, -1, 1)

    @property
    def _by_default(self) -> bool:
        """Whether its scores are those that a model's p-values go by."""
        return self._scoring() == "elbo" and self.n_samples is None and self.tolerance is None

    def _rows(self, X: Any) -> Any:
        """A given model finds its own columns."""
        validation.check_is_fitted(self)
        return super()._rows(X) if self.model is None else X

    def _scores(self, rows: Any) -> Floats:
        return self._possible_scores(self.model_, rows)

    def _possible_scores(self, model: VAE, rows: Any) -> Floats:
        prepared, parts = model.with_input_steps(None), []
        for x in (x for _, table in model_tables(model, rows) for _, x in table.blocks(2**16)):
            scores, possible = np.full(len(x), _LOWEST), model.screen(x, True) != Flag.OUTSIDE
            completed = possible & (np.isnan(x).any(axis=1) | self._by_default)
            if completed.any():
                scores[completed] = completed_scores(prepared, x[completed], threads=self.n_threads)
            if (others := possible & ~completed).any():
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "the bound overflowed", RuntimeWarning)
                    scores[others] = self._estimates(prepared, x[others])
            parts.append(scores)
        return np.concatenate(parts).clip(min=_LOWEST)
