"""The rows that a job handles at once."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from vaeber.data import Array
from vaeber.data.bad_rows import Flag
from vaeber.data.extras import require
from vaeber.model.graph import Graph

_SMALL_CELLS, _JOINED_CELLS = 2**15, 2**19

Stamp: TypeAlias = tuple[int, int]


class Block(NamedTuple):
    """Consecutive rows of one file, or of several small ones."""

    path: Path
    first_row: int
    x: Array
    ids: Any
    """An Arrow record batch of the id columns, or None."""
    verbatim: Stamp | None
    """The file's stamp, if x is a slice of a .npy file that another process could read too."""
    texts: Mapping[int, Any] = {}
    """The Arrow array behind each column of x that holds categories."""
    pieces: tuple[Any, ...] = ()
    """The blocks that it joins."""

    def origin(self, row: int) -> tuple[Path, int]:
        """A row's file, and its number there."""
        for piece in self.pieces or [self]:
            if row < len(piece.x):
                break
            row -= len(piece.x)
        return piece.path, piece.first_row + row


def joined(blocks: Iterable[Block], model: Graph, most_rows: int | None) -> Iterator[Block]:
    """With small files together, since each block costs a millisecond or more."""
    waiting, rows = list[Block](), 0
    for block in blocks:
        small = block.first_row == 0 and block.x.size <= _SMALL_CELLS
        room = min(most_rows or _JOINED_CELLS, _JOINED_CELLS // block.x.shape[1])
        if waiting and not (small and rows + len(block.x) <= room and _alike(waiting[0], block)):
            yield from _together(waiting, model)
            waiting, rows = [], 0
        if small:
            waiting.append(block)
            rows += len(block.x)
        else:
            yield block
    yield from _together(waiting, model)


def _alike(a: Block, b: Block) -> bool:
    same_ids = a.ids is None or a.ids.schema == b.ids.schema
    own, other = ({at: cells.type for at, cells in each.texts.items()} for each in (a, b))
    return a.x.dtype == b.x.dtype and same_ids and own == other


def _together(pieces: list[Block], model: Graph) -> list[Block]:
    """They stay apart if a row may be refused, so that the error names its file."""
    if len(pieces) < 2:
        return pieces
    first, x = pieces[0], np.concatenate([piece.x for piece in pieces])
    if (model.screen(x, True) == Flag.OUTSIDE).any():
        return pieces
    ids, texts = None, {at: _end_to_end([p.texts[at] for p in pieces]) for at in first.texts}
    if first.ids is not None:
        columns = zip(*(piece.ids.columns for piece in pieces), strict=True)
        ids = type(first.ids).from_arrays(list(map(_end_to_end, columns)), schema=first.ids.schema)
    return [Block(first.path, 0, x, ids, None, texts, tuple(pieces))]


def _end_to_end(arrays: Any) -> Any:
    return require("pyarrow", "tables").concat_arrays(arrays)
