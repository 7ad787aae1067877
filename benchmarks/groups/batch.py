"""Scoring files with the 32-64-8 model at the defaults, against the same rows in memory."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.peers.libraries import THREADS
from benchmarks.suite.inputs import Array, Inputs, random_model
from benchmarks.suite.judges import require_close
from benchmarks.suite.memory import PEAK, watched
from benchmarks.suite.workload import (
    Call,
    Entry,
    Facts,
    Record,
    Variants,
    Workload,
    fact,
    speedup,
)
from vaeber.batch import score_files

_MODEL = random_model(32, 64, 8)
_WARM_UP_ROWS = 1000


def workloads(inputs: Inputs) -> Iterator[Workload]:
    small = inputs.size(1_000_000)
    x = np.random.default_rng(0).random((small, 32), np.float32)  # Parquet cannot shrink these.
    expected = _MODEL.elbo(x).elbo

    @cache
    def file(n: int, suffix: str) -> Path:
        return _write(Path(inputs.scratch, f"{n}{suffix}"), np.resize(x, (n, 32)))

    def judge(facts: Facts) -> Facts:
        require_close(facts["ELBO"], expected)
        return facts

    def entry(form: str, n: int) -> Entry:
        job, suffix, needs = _FORMS[form]

        def prepare() -> Variants:
            return {"": partial(watched, n, job, file(n, suffix), file(_WARM_UP_ROWS, suffix))}

        return Entry(f"{form}, {n:,} rows", n, prepare, judge, needs=needs, once=True)

    entries, figures = [], []
    for n in (small, 10 * small):
        memory, npy, parquet, cluster, array = (entry(form, n) for form in _FORMS)
        entries += [memory, npy, parquet, cluster]
        figures += [
            speedup(memory.name, of=npy.name),
            speedup(memory.name, of=parquet.name),
            speedup(npy.name, of=cluster.name),
            *(fact(PEAK, "{:,.0f}", each.name) for each in (npy, parquet)),
        ]
        if n == small:
            entries.append(array)
            figures.append(speedup(memory.name, of=array.name))
    for form in (".npy", "Parquet"):
        figures.append(partial(_growth, *(entry(form, n).name for n in (small, 10 * small))))
    yield Workload("Batch, 32-64-8, at the defaults", entries, figures)


def _growth(small: str, large: str, records: Mapping[str, Record]) -> tuple[str, str | None]:
    both = small in records and large in records
    ratio = f"{records[large][PEAK] / records[small][PEAK]:.2f}x" if both else None
    return f"{large}: peak memory against a tenth of the rows", ratio


def _write(path: Path, x: Array) -> Path:
    if path.suffix == ".npy":
        np.save(path, x)
    else:
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.table({f"x{j}": x[:, j] for j in range(32)}), path)
    os.sync()  # Else the kernel would write the file back during the timing.
    return path


def _in_memory(path: Path, warm_up: Path) -> Iterator[Call]:
    yield partial(_MODEL.elbo, np.load(path))


def _from_file(path: Path, warm_up: Path, scheduler: Any = None) -> Iterator[Call]:
    output = path.with_stem("scores")
    job = partial(score_files, _MODEL, output=output, overwrite=True, scheduler=scheduler)
    job(warm_up)
    yield partial(job, path)


def _from_file_on_dask(path: Path, warm_up: Path) -> Iterator[Call]:
    with _cluster() as client:
        yield from _from_file(path, warm_up, client)


def _dask_array(path: Path, warm_up: Path) -> Iterator[Call]:
    import dask.array

    from vaeber.dask import score

    with _cluster() as client:
        x = np.load(path)
        rows = dask.array.from_array(x, (len(x) // (8 * THREADS), -1)).persist()
        client.compute(rows.sum()).result()
        yield lambda: dask.compute(*score(_MODEL, rows))[1]


@contextmanager
def _cluster() -> Iterator[Any]:
    """A one-thread worker process for each thread, on loopback, with vaeber imported."""
    from distributed import Client, LocalCluster

    options = {"host": "127.0.0.1", "dashboard_address": None, "preload": ["vaeber.dask"]}
    with (
        LocalCluster(n_workers=THREADS, threads_per_worker=1, **options) as cluster,
        Client(cluster) as client,
    ):
        yield client


_FORMS = {  # How the rows are scored, the file that holds them, and the modules needed.
    "in memory": (_in_memory, ".npy", ()),
    ".npy": (_from_file, ".npy", ()),
    "Parquet": (_from_file, ".parquet", ("pyarrow",)),
    ".npy on Dask": (_from_file_on_dask, ".npy", ("distributed",)),
    "Dask array": (_dask_array, ".npy", ("distributed",)),
}
