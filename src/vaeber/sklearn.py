"""scikit-learn estimators over `vaeber.fit` (extra `sklearn`). Higher scores are more normal."""

# ruff: noqa: N803, N806 (scikit-learn calls the rows X)

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np

from vaeber.data import Array, Floats, checks
from vaeber.data.arrays import is_instance
from vaeber.data.bad_rows import Flag
from vaeber.data.extras import require
from vaeber.data.labels import names_of, places
from vaeber.estimate.driver import model_tables
from vaeber.training import fit

__all__ = ["VAEDensity", "VAEOutlierDetector"]

require("sklearn", "sklearn")  # names the extra if the imports below would fail

from sklearn import base  # noqa: E402
from sklearn.utils import validation  # noqa: E402

_FLOATS = (np.float64, np.float32)
_LOWEST = float(np.finfo(np.float32).min)  # scikit-learn's metrics refuse -inf


# A dataclass writes the constructor that scikit-learn asks for: one that only stores its arguments.
@dataclass(repr=False, eq=False, kw_only=True)
class _Estimator(base.BaseEstimator):
    latent_dim: int | None = None
    hidden: int | Sequence[int] | None = None
    activation: str | None = None
    likelihood: str = "auto"
    min_scale: float | None = None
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
        tags.input_tags.sparse = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def _train(self, X: Any) -> Any:
        """Fits the model, and gives the checked rows."""
        self._scoring()
        rows = validation.validate_data(self, X, accept_sparse="csr", dtype=_FLOATS)
        seed = int(validation.check_random_state(self.random_state).randint(2**31 - 1))
        own = ("scoring", "n_samples", "tolerance", "random_state", "contamination")
        options = {name: value for name, value in self.get_params().items() if name not in own}
        names = getattr(self, "feature_names_in_", None)
        if names is None and is_instance(X, "pandas", "DataFrame"):
            names = names_of(list(X.columns), None)
        run = fit(rows, seed=seed, dtype=rows.dtype, feature_names=names, **options)
        self.model_, self.history_, self.seed_ = run.model, run.history, seed
        return rows

    def _rows(self, X: Any) -> Any:
        validation.check_is_fitted(self)
        # scikit-learn checks the order of labels only where they are text.
        if not hasattr(self, "feature_names_in_") and is_instance(X, "pandas", "DataFrame"):
            found = places(list(X.columns), self.model_.feature_names or (), "X")
            X = X if found is None else X.iloc[:, found]
        return validation.validate_data(self, X, accept_sparse="csr", dtype=_FLOATS, reset=False)

    def _scoring(self) -> str:
        """Checks the arguments of scoring, so that a bad one is found before the training."""
        if self.n_samples is not None:
            checks.count(self.n_samples, "n_samples", 1, checks.MAX_DRAWS)
        if self.tolerance is not None:
            checks.positive(self.tolerance, "tolerance")
        return checks.choice(self.scoring, "scoring", ("elbo", "log_likelihood"))

    def _scores(self, rows: Any) -> Floats:
        name = self._scoring()
        options = {"tolerance": self.tolerance, "n_threads": self.n_threads, "replicates": 1}
        result = getattr(self.model_, name)(rows, self.n_samples, self.seed_, **options)
        return np.asarray(result[f"{name}_per_point"])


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
        return self.model_.encode(rows, n_threads=self.n_threads)[0]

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
    """Calls a row an outlier when it scores below all but a share of the training rows.

    No score is below -3.4e38. That is the score of a row whose bound overflows, and of an
    impossible one: under a Bernoulli likelihood, one with a value outside [0, 1].

    Args:
        contamination: That share, above 0 and at most 0.5. The rest is as in `VAEDensity`.

    Attributes:
        offset_: The score at which `decision_function` is zero.
    """

    contamination: float = 0.1

    def fit(self, X: Any, y: Any = None) -> Self:
        """Trains on the rows of X, and sets the threshold from their scores."""
        share = checks.real(self.contamination, "contamination")
        if not 0 < share <= 0.5:
            raise ValueError(f"contamination must be above 0 and at most 0.5, got {share}")
        self.offset_ = float(np.quantile(self._scores(self._train(X)), share))
        return self

    def decision_function(self, X: Any) -> Floats:
        """`score_samples` less `offset_`: negative for outliers."""
        return self.score_samples(X) - self.offset_

    def predict(self, X: Any) -> Array:
        """1 for inliers and -1 for outliers."""
        return np.where(self.decision_function(X) < 0, -1, 1)

    def _scores(self, rows: Any) -> Floats:
        blocks = (x for _, table in model_tables(self.model_, rows) for _, x in table.blocks(2**14))
        possible = np.concatenate([self.model_.screen(x) != Flag.OUTSIDE for x in blocks])
        scores = np.full(len(possible), _LOWEST)
        if possible.any():
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "the bound overflowed", RuntimeWarning)
                scores[possible] = super()._scores(rows if possible.all() else rows[possible])
        return scores.clip(min=_LOWEST)
