"""Finds the features, covariates and ids among the columns of each file."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from vaeber.data.formats.options import ReadOptions
from vaeber.data.formats.source import Source
from vaeber.data.images import require_shape
from vaeber.data.labels import Finder, name_key
from vaeber.model.graph import Graph


class Selection(NamedTuple):
    source: Source
    features: list[int]
    ids: list[int]


class Matcher:
    """Without a model, the first file decides the features' number and names.

    Attributes:
        names: The features' names: the model's, else the first header's, else None.
        covariates: The names of the columns that follow the features in each block, if known.
    """

    def __init__(self, options: ReadOptions, model: Graph | None) -> None:
        self.options, self._model = options, model
        self.names = model.feature_names if model else None
        self.width = model.n_features if model else None
        self.covariates = options.covariates or (model and model.covariate_names) or ()
        self.n_covariates = model.n_covariates if model else len(self.covariates)
        if len(self.covariates) not in (0, self.n_covariates):
            raise ValueError(
                f"the model takes {self.n_covariates} covariates, "
                f"but `covariates` names {len(self.covariates)}"
            )

    def select(self, source: Source) -> Selection:
        find = partial(column_named, finder := Finder(source.labels))
        ids = [find(name) for name in self.options.ids]
        source.check_ids(ids)
        require_shape(source.row_shape, self._model.row_shape if self._model else None, "it")
        named = self.covariates if source.named else self.options.covariates
        covariates = [find(name) for name in named]
        unnamed, last = self.n_covariates - len(covariates), len(source.labels) - len(covariates)
        if not (self._model or source.named) and covariates != [*range(last, len(source.labels))]:
            raise ValueError(
                "it has no names for a model to find its `covariates` by, so they must be its last "
                "columns, in order"
            )
        if self.names and (source.named or {*self.names} <= {*source.labels}):
            for flag, names in {
                "`ids`": self.options.ids,
                "`ignore`": self.options.ignore,
                "`covariates`": named,
            }.items():
                for name in names:
                    alone = len(finder.alike[key := name_key(name)]) == 1
                    if name in self.names or (alone and key in map(name_key, self.names)):
                        raise ValueError(f"{flag} names {name!r}, which is a feature of the model")
            if unnamed:
                raise ValueError(
                    f"the model takes {unnamed} covariates: name them with `covariates`"
                )
            return Selection(source, [find(name) for name in self.names] + covariates, ids)
        others = {*ids, *covariates, *map(find, self.options.ignore), *source.row_names}
        features = [index for index in range(len(source.labels)) if index not in others]
        if unnamed and len(features) != (self.width or 0) + unnamed:
            raise ValueError(
                f"{self.width} features and then {unnamed} covariates are needed, but it has "
                f"{len(features)} columns"
            )
        if unnamed:
            features, covariates = features[:-unnamed], features[-unnamed:]
        if not features:
            raise ValueError("it has no column of features")
        if self.width and self.width != len(features):
            advice = "; name the others with `ids` or `ignore`" * (len(features) > self.width)
            raise ValueError(
                f"{self.width} features are needed, but it has {len(features)}: "
                f"{_listed([source.labels[index] for index in features])}{advice}"
            )
        self.width = len(features)
        if source.named:
            self.names = [source.labels[find(source.labels[index])] for index in features]
        return Selection(source, features + covariates, ids)


def column_named(finder: Finder, name: str) -> int:
    if len(found := finder(name)) > 1:
        raise ValueError(f"more than one column is named {name!r}")
    if not found:
        raise ValueError(f"no column is named {name!r}; it has {_listed(finder.labels)}")
    return found[0]


def _listed(labels: Sequence[str]) -> str:
    return ", ".join(f"{label!r:.40}" for label in labels[:8]) + ", ..." * (len(labels) > 8)
