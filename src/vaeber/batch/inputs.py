"""Data files as one stream of blocks, with their columns matched to a model's features."""

import os
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from vaeber.batch.blocks import Block, Stamp
from vaeber.batch.matching import Matcher, Selection, column_named
from vaeber.data import Array
from vaeber.data.coding import Coding
from vaeber.data.extras import require
from vaeber.data.formats import opener
from vaeber.data.formats.arrays import ArraySource, NpySource
from vaeber.data.formats.folder import data_files
from vaeber.data.formats.options import ReadOptions
from vaeber.data.formats.source import cell
from vaeber.data.frames import arrow_words
from vaeber.data.input_steps import InputSteps, Preparer
from vaeber.data.labels import Finder, name_key
from vaeber.model.graph import Graph

_BLOCK_CELLS = 2**21


class Inputs:
    """Opens every file and matches its columns at once, so that a mismatch stops a job early.

    Attributes:
        names: The features' names: the model's, else the first header's, else None.
        covariates: The names of the columns that follow the features in each block, if known.
        labels: Both kinds of names, or the columns' places.
        n: The number of rows, if every file states its own.
        coding: Of the features that are text. One that is not settled is, by the files.
        steps: The input steps that the blocks have had.
        paths: The files and folders as they were given.
        stamps: Of each file, from before it was opened.
    """

    def __init__(
        self,
        paths: Any,
        options: ReadOptions,
        model: Graph | None = None,
        nan_policy: str | None = "omit",
        coding: Coding | None = None,
    ) -> None:
        self.paths = list(map(Path, [paths] if isinstance(paths, (str, os.PathLike)) else paths))
        if not self.paths:
            raise ValueError("inputs must name at least one file")
        self.options, self._refuse_missing = options, nan_policy == "raise"
        matcher = Matcher(options, model)
        self.covariates, self.n_covariates = matcher.covariates, matcher.n_covariates
        self._model, self.steps = model, steps_for(model, options)
        self._selections, self.stamps = [], []
        with opener() as open_source:
            for given in self.paths:
                with naming(given):
                    files = data_files(given)
                for path, keys in files:
                    self.stamps.append(stamp(path))
                    known = (*matcher.names, *self.covariates) if matcher.names else ()
                    with naming(path):
                        source = open_source(path, options, known, keys)
                        self._selections.append(matcher.select(source))
        self.names, self._width = matcher.names, matcher.width
        self.sources = [selection.source for selection in self._selections]
        first, features, _ = self._selections[0]
        self.labels = [first.labels[index] for index in features]
        self.labels[: len(self.names or ())] = self.names or ()
        if self.covariates:
            self.labels[-self.n_covariates :] = self.covariates
        self.coding = (model.coding if model else coding) or Coding()
        if not self.coding.settled:
            self._settle()
        counts = [source.n for source in self.sources if source.n is not None]
        self.n = sum(counts) if len(counts) == len(self.sources) else None

    def __str__(self) -> str:
        return ", ".join(map(str, self.paths))

    def blocks(self, most: int | None = None) -> Iterator[Block]:
        """All rows, in order, at most `most` at a time."""
        empty = True
        for selection, expected in zip(self._selections, self.stamps, strict=True):
            path = selection.source.path
            try:
                for block in self._read(selection, expected, most or _BLOCK_CELLS):
                    _require_stamp(path, expected)
                    yield block
                    empty = False
            except (ValueError, OSError):
                _require_stamp(path, expected)  # a file that is being written looks damaged
                raise
            _require_stamp(path, expected)
        self.require_unchanged()
        if empty:
            raise ValueError(f"{self}: there are no rows of data")

    def require_unchanged(self) -> None:
        """Raises if a file was written since it was opened: its rows could be old and new ones."""
        for source, expected in zip(self.sources, self.stamps, strict=True):
            _require_stamp(source.path, expected)

    @property
    def notes(self) -> dict[str, Any]:
        """What a result should say about how its rows were read."""
        skipped = sum(source.empty_rows_skipped for source in self.sources)
        units = {str(source.path): list(source.units) for source in self.sources if source.units}
        return {"preparation": self.steps.given, "empty_rows_skipped": skipped, "units": units}

    def counted(self, marked: Array) -> Counter[str]:
        """The marked cells of a block, by column."""
        counts = marked.sum(axis=0) if marked.any() else np.empty(0)
        return Counter({self.labels[at]: int(counts[at]) for at in np.flatnonzero(counts)})

    def pass_others(self) -> list[str]:
        """Makes an id of each column that is neither read nor ignored. Gives all names in order."""
        first, features, ids = self._selections[0]
        if isinstance(first, ArraySource):
            return self.labels
        names = dict(zip([*features, *ids], [*self.labels, *self.options.ids], strict=True))
        ignored = set(map(name_key, self.options.ignore))
        others = [
            n for at, n in enumerate(first.labels) if at not in names and name_key(n) not in ignored
        ]
        self.options = replace(self.options, ids=(*self.options.ids, *others))
        for source, _, own in self._selections:
            with naming(source.path):
                own += map(partial(column_named, Finder(source.labels)), others)
                source.check_ids(own)
        return [names.get(at, n) for at, n in enumerate(first.labels) if at in names or n in others]

    def _settle(self) -> None:
        """By the first file with values in a column. Without a header or text, it is an array."""
        source, d = self.sources[0], len(self.labels) - self.n_covariates
        kinds: list[Any] = [None] * d
        for own, features, _ in self._selections:
            places = [features[at] for at in range(d) if kinds[at] is None]
            found: list[Any] = list(map(own.kind, places))
            if "text" in found:
                from vaeber.data.formats.kinds import kinds_of

                with naming(own.path):
                    found = kinds_of(own, places, self.options.na_values)
            kinds = [kind or found.pop(0) for kind in kinds]
        kinds = [kind or "numbers" for kind in kinds]
        asked = self.coding.categories or self.coding.ignored or self.coding.numbers
        if (
            source.named
            or {*kinds} != {"numbers"}
            or (asked and not isinstance(source, ArraySource))
        ):
            self.names = self.labels[:d]
            self.coding.settle(self.names, kinds.__getitem__)

    def _cells(self, selection: Selection, most: int) -> Iterator[tuple[Array, Any, Any]]:
        """Rows with their categories as numbers, the text of those, and the ids."""
        (source, features, ids), options = selection, self.options
        coding = Coding() if isinstance(source, ArraySource) else self.coding
        numeric, coded = coding.numeric(len(features)), coding.vocabularies
        passed = [features[at] for at in coded] + ids
        for numbers, columns in source.read([features[at] for at in numeric], passed, most):
            x = numbers = _blanked(numbers, options.na_numbers) if options.na_numbers else numbers
            texts = dict(zip(coded, columns, strict=False))
            if len(numeric) < len(features):
                x = np.full((len(numbers), len(features)), np.nan, order="F")
                x[:, numeric] = numbers
            for at, cells in texts.items():
                x[:, at] = coded[at].codes(arrow_words(cells), options.na_values)
            yield x, texts, columns[len(coded) :]

    def _read(self, selection: Selection, expected: Stamp, most: int) -> Iterator[Block]:
        source, features, _ = selection
        prepare, missing = self._preparer(), self.options.na_numbers
        prepare = Preparer(InputSteps()) if source.are_boolean(features) else prepare
        edited = self.steps or self.options.ignore or self.options.covariates or missing
        verbatim = expected if isinstance(source, NpySource) and not edited else None
        size, first_row = max(1, min(most, _BLOCK_CELLS // len(source.labels))), 0
        with naming(source.path):
            for x, texts, ids in self._cells(selection, size):
                if self._refuse_missing:
                    _require_finite(x, first_row, self.labels, [*self.coding.unread])
                yield Block(source.path, first_row, prepare(x), self._ids(ids), verbatim, texts)
                first_row += len(x)
            prepare.finish()

    def _preparer(self) -> Preparer:
        """Steps that the caller states are taken on trust."""
        unchanged = InputSteps(self.steps.scale and 1, None if self.steps.binarize is None else 0.5)
        own = self._model and self._model.preparer("it", f"read prepared ones with {unchanged}")
        return own if own and not self.options.steps else Preparer(self.steps, width=self._width)

    def _ids(self, columns: list[Any]) -> Any:
        names = list(self.options.ids)
        return require("pyarrow", "tables").record_batch(columns, names) if names else None


def steps_for(model: Graph | None, options: ReadOptions) -> InputSteps:
    """The options' input steps, or else the model's."""
    own = (model and model.input_steps) or InputSteps()
    # A threshold means something else after another scale, so the two are never mixed.
    if options.steps and own.given.keys() - options.steps.given.keys():
        raise ValueError(
            f"the model was fitted with {own}: pass neither `scale` nor `binarize` to do the same, "
            "or a value for each that it had"
        )
    return options.steps or own


def _blanked(x: Array, numbers: list[float]) -> Array:
    """With NaN for these numbers. A column may have been float32, which rounds most of them."""
    if x.dtype == bool:
        return x
    x = x.astype(x.dtype if x.dtype.kind == "f" else float)
    with np.errstate(over="ignore"):
        inexact = [np.float32(n) for n in numbers if not (n.is_integer() and abs(n) < 2**53)]
        x[np.isin(x, np.array([*numbers, *inexact], float).astype(x.dtype))] = np.nan
    return x


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Makes whatever is wrong with a file's content a ValueError that names the file."""
    try:
        yield
    except UnicodeError:
        raise ValueError(
            f"{path}: it is neither .npy, IDX nor Parquet, nor text in the expected encoding; "
            "for text, pass an `encoding` such as cp1252 or utf-16"
        ) from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    except (OSError, EOFError, NotImplementedError, zlib.error) as error:
        if getattr(error, "errno", None):
            raise
        raise ValueError(f"{path}: it is damaged ({str(error).strip()})") from None


def stamp(path: Path) -> Stamp:
    """What changes when a file is written."""
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _require_stamp(path: Path, expected: Stamp) -> None:
    with suppress(FileNotFoundError):
        if stamp(path) == expected:
            return
    raise ValueError(f"{path}: an input changed while it was being read") from None


def _require_finite(x: Array, first_row: int, labels: Sequence[str], unread: list[int]) -> None:
    finite = np.isfinite(x)
    finite[:, unread] = True
    if not finite.all():
        row, column = divmod(int(finite.argmin()), len(labels))
        raise ValueError(
            f"{cell(first_row + row, labels[column])} is missing or infinite; "
            "`nan_policy='omit'` goes on past such rows"
        )
