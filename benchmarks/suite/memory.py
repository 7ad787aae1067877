"""Peak private memory of a job, in a fresh process so that no freed heap hides its use."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from contextlib import contextmanager
from multiprocessing import get_context
from typing import Any, TypeAlias

import numpy as np
import psutil

from benchmarks.suite.workload import Call, Facts

Job: TypeAlias = Callable[..., Iterator[Call]]
"""Sets up, yields a call that gives one of vaeber's results, and cleans up."""

PEAK, BEYOND = "peak private MB", "private MB beyond inputs, weights and outputs"
_SAMPLING_SECONDS = 0.005


def watched(rows: int, job: Job, *arguments: Any) -> Facts:
    """The call's memory, its result, and its seconds a row, which replace the harness's."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_watch, rows, job, arguments).result()


def _watch(rows: int, job: Job, arguments: tuple[Any, ...]) -> Facts:
    process = psutil.Process()

    def private() -> int:
        """Pages of mapped files count as shared."""
        memory = process.memory_info()
        return int(memory.rss - memory.shared)

    with contextmanager(job)(*arguments) as call, ThreadPoolExecutor(1) as thread:
        before, start = private(), time.perf_counter()
        running, peak = thread.submit(call), before
        while wait([running], _SAMPLING_SECONDS).not_done:
            peak = max(peak, private())
        seconds, result, peak = time.perf_counter() - start, running.result(), max(peak, private())
    arrays = [field for field in result.values() if isinstance(field, np.ndarray)]
    outputs = sum(field.nbytes for field in arrays if all(field.strides))  # else it repeats a cell
    facts = {"seconds": seconds / rows, PEAK: peak / 1e6, BEYOND: (peak - before - outputs) / 1e6}
    return facts | ({"ELBO": result["elbo"]} if "elbo" in result else {})
