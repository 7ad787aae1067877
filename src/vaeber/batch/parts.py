"""The finished parts of a job, kept in a folder beside its output until that is whole.

A part is an .npz file, whose checksums expose one that a crash cut short. So parts need no fsync:
a damaged one is simply scored again.
"""

import hashlib
import json
import os
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vaeber.batch.blocks import Block
from vaeber.data import Array, Floats
from vaeber.data.extras import require
from vaeber.data.files import atomic_path, draft_mode, locked
from vaeber.estimate.driver import Part
from vaeber.estimate.summary import Summary

_MANIFEST, _LOCK = "vaeber-job.json", "vaeber-job.lock"
_NAME_BYTES = 255
_SUM = "sum of "


class Output(NamedTuple):
    """Rows of the output."""

    values: dict[str, Floats]
    ids: Any
    """An Arrow record batch of the columns that are no floats, or None."""
    reasons: Any = None
    """The different reasons, the empty one first."""
    reason_codes: Any = None
    """For each row, its place in `reasons`."""


class Parts:
    """The folder OUTPUT.parts. `job` holds everything that decides the output's values."""

    def __init__(self, output: Path, job: dict[str, Any]) -> None:
        self.folder = output.with_name(_folder_name(output.name))
        self._output, self._manifest = output, json.dumps(job, indent=1)
        # In each file name, so that two jobs never mix their parts even where locks do not work.
        self._key = hashlib.sha256(self._manifest.encode()).hexdigest()[:12]

    @contextmanager
    def claimed(self, resume: bool, overwrite: bool) -> Iterator[None]:
        """Keeps other jobs out of the folder, and removes it afterwards if it is empty."""
        with ExitStack() as held:
            held.callback(_remove_if_empty, self.folder)
            try:
                held.enter_context(locked(self.folder / _LOCK))
            except BlockingIOError:
                raise FileExistsError(
                    f"another job is writing {self._output}: wait for it, or choose another output"
                ) from None
            self._begin(resume, overwrite)
            yield

    def _begin(self, resume: bool, overwrite: bool) -> None:
        manifest = self.folder / _MANIFEST
        if manifest.exists() and resume:
            before, now = json.loads(manifest.read_text()), json.loads(self._manifest)
            if changed := [key for key in now if before.get(key) != now[key]]:
                raise _changed(" and the ".join(changed))
            return
        if manifest.exists() and not overwrite:
            raise FileExistsError(
                f"{self.folder} holds an unfinished job: "
                "pass `resume=True` to complete it, or `overwrite=True` to start again"
            )
        self.remove()
        with atomic_path(manifest) as temporary:
            temporary.write_text(self._manifest)

    def save(self, index: int, block: Block, summary: Summary, rows: Output) -> None:
        arrays: dict[str, Any] = {"checksum": _checksum(block), "names": json.dumps([*rows.values])}
        arrays |= {f"column {at}": values for at, values in enumerate(rows.values.values())}
        if rows.reasons is not None:
            arrays["reasons"], arrays["reason_codes"] = rows.reasons, rows.reason_codes
        counts = asdict(summary)
        arrays |= {_SUM + key: value for key, value in counts.pop("sums").items()}
        arrays["summary"] = json.dumps(counts)
        if rows.ids is not None:
            arrays["id_schema"], arrays["ids"] = _id_bytes(rows.ids)
        self._path(index).touch(draft_mode(self._output))
        np.savez(self._path(index), **arrays)

    def finished(self, index: int, block: Block) -> Part | None:
        """The block's values, if an earlier run saved them whole."""
        try:
            with self._path(index).open("rb") as file, np.load(file, allow_pickle=False) as part:
                arrays = dict(part)
            checksum, columns = arrays["checksum"], _values(arrays)
        except (OSError, EOFError, KeyError, ValueError, RuntimeError, zipfile.BadZipFile):
            return None
        if checksum != _checksum(block):
            raise _changed(
                f"content of {block.path}" + " or of a file after it" * bool(block.pieces)
            )
        sums = {k[len(_SUM) :]: a if a.ndim else a.item() for k, a in arrays.items() if _SUM in k}
        return Part(columns, Summary(sums=sums, **json.loads(arrays["summary"].item())))

    def rows(self, count: int, values: bool = True) -> Iterator[Output]:
        """The first `count` parts, if need be with only their first column of values."""
        for index in range(count):
            with np.load(self._path(index), allow_pickle=False) as part:
                ids = _id_batch(part["id_schema"], part["ids"]) if "ids" in part else None
                reasons = map(part.get, ("reasons", "reason_codes"))
                yield Output(_values(part, None if values else 1), ids, *reasons)

    def is_empty(self) -> bool:
        return not any(self.folder.glob("vaeber-*.npz"))

    def remove(self) -> None:
        """Deletes the job's files, and no others."""
        for pattern in ("vaeber-*.npz", ".vaeber-*.tmp", _MANIFEST):
            for path in self.folder.glob(pattern):
                path.unlink(missing_ok=True)

    def _path(self, index: int) -> Path:
        return self.folder / f"vaeber-{self._key}-{index:08}.npz"


def _folder_name(output: str) -> str:
    if len(os.fsencode(output + ".parts")) > _NAME_BYTES:
        output = f"{output[:40]}-{hashlib.sha256(os.fsencode(output)).hexdigest()[:12]}"
    return output + ".parts"


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _changed(what: str) -> ValueError:
    return ValueError(
        f"cannot resume: the {what} changed since the job began; "
        "pass `overwrite=True` without `resume=True` to start again"
    )


def _checksum(block: Block) -> int:
    checksum = zlib.crc32(block.x.ravel(order="K").data)
    if block.ids is not None:
        checksum = zlib.crc32(_id_bytes(block.ids)[1].data, checksum)
    return checksum


def _values(part: Any, most: int | None = None) -> dict[str, Floats]:
    names = json.loads(part["names"].item())[:most]
    return {name: part[f"column {at}"] for at, name in enumerate(names)}


def _id_bytes(ids: Any) -> tuple[Array, Array]:
    return np.frombuffer(ids.schema.serialize(), np.uint8), np.frombuffer(ids.serialize(), np.uint8)


def _id_batch(schema: Array, batch: Array) -> Any:
    pa = require("pyarrow", "tables")
    return pa.ipc.read_record_batch(pa.py_buffer(batch), pa.ipc.read_schema(pa.py_buffer(schema)))
