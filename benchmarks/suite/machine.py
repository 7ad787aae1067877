"""Measures this machine's roofline: the FMA peak and the bandwidth of reads from memory."""

import ctypes
import os
import platform
import subprocess
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import metadata
from itertools import product
from pathlib import Path
from typing import Any

import cpuinfo
import numpy as np

import vaeber
from benchmarks.suite.workload import Call, Cost, Facts

# Vector bytes, independent chains (most of the registers) and compiler flags.
_LEVELS = {
    "baseline": (16, 14, []),
    "neon": (16, 24, []),
    "avx2": (32, 14, ["-mavx2", "-mfma"]),
    "avx512": (64, 24, ["-mavx512f", "-mfma"]),
}
_C_TYPES = {"float32": "float", "float64": "double"}
_STEPS = 2_000_000
_BUFFER_BYTES = 2**28
_LIBRARIES = (
    "numpy",
    "scipy",
    "torch",
    "jax",
    "numba",
    "onnxruntime",
    "morie",
    "pyro-ppl",
    "pythae",
)


def describe(scratch: Path) -> dict[str, Any]:
    """The CPU, the libraries, peak flops by instruction set and dtype, and bytes a second."""
    info = vaeber.info()
    threads = info["threads"]
    levels = info["instruction_sets"]
    peak = {level: dict.fromkeys(_C_TYPES, 0.0) for level in levels}
    for _, level, dtype in product(range(5), levels, _C_TYPES):  # Passes outlast a busy moment.
        peak[level][dtype] = max(peak[level][dtype], _peak(scratch, threads, level, dtype))
    width, _, flags = max(_LEVELS[level] for level in levels)
    installed = {each.name.lower(): each.version for each in metadata.distributions()}
    return {
        "cpu": cpuinfo.get_cpu_info().get("brand_raw", platform.machine()),
        "threads": threads,
        "instruction_set": info["instruction_set"],
        "peak": peak,
        "bandwidth": max(_bandwidth(scratch, threads, width, n, flags) for n in (1, 4)),
        "versions": {name: installed[name] for name in _LIBRARIES if name in installed}
        | {"vaeber": vaeber.__version__},
    }


def roofline(machine: dict[str, Any], scratch: Path, cost: Cost, seconds: float) -> Facts:
    """Where a row that takes `seconds` stands, at the instruction set that this process uses.

    A shared host's speed drifts, so the peak is measured again, and the highest so far counts.
    """
    level, threads = vaeber.info()["instruction_set"], cost.threads or machine["threads"]
    earlier = machine["peak"][level][cost.dtype] * threads / machine["threads"]
    peak = max(earlier, _peak(scratch, threads, level, cost.dtype))
    if threads == machine["threads"]:
        machine["peak"][level][cost.dtype] = peak
    computing = cost.flops / peak
    return {
        "GFLOP/s": cost.flops / seconds / 1e9,
        "share of FMA peak": computing / seconds,
        "share of roofline": max(computing, cost.bytes / machine["bandwidth"]) / seconds,
    }


def _compile(scratch: Path, dtype: str, width: int, chains: int, flags: list[str]) -> ctypes.CDLL:
    library = scratch / f"probe-{dtype}-{width}-{chains}.so"
    options = ["-O2", "-ffp-contract=fast", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC"]
    defines = [f"-DREAL={_C_TYPES[dtype]}", f"-DBYTES={width}", f"-DCHAINS={chains}"]
    source = Path(__file__).with_name("probe.c")
    compiler = os.environ.get("CC", "cc").split()
    if not library.exists():
        subprocess.run([*compiler, *options, *flags, *defines, source, "-o", library], check=True)
    return ctypes.CDLL(str(library))


def _on_every_core(threads: int, prepare: Callable[[], Call], repeats: int) -> float:
    """The shortest time in which pinned threads, started together, all finished their calls."""
    barrier = threading.Barrier(threads)

    def spans(cpu: int) -> list[tuple[float, float]]:
        os.sched_setaffinity(0, {cpu})
        call, times = prepare(), []
        for _ in range(repeats):
            barrier.wait()
            start = time.perf_counter()
            call()
            times.append((start, time.perf_counter()))
        return times

    with ThreadPoolExecutor(threads) as pool:
        times = np.array(list(pool.map(spans, sorted(os.sched_getaffinity(0))[:threads])))
    return float((times[..., 1].max(axis=0) - times[..., 0].min(axis=0)).min())


def _peak(scratch: Path, threads: int, level: str, dtype: str) -> float:
    width, chains, flags = _LEVELS[level]
    probe = _compile(scratch, dtype, width, chains, flags).multiply_add
    call = partial(probe, ctypes.c_int64(_STEPS), ctypes.c_double(0.5))
    flops = 2 * _STEPS * chains * (width // np.dtype(dtype).itemsize)
    return threads * flops / _on_every_core(threads, lambda: call, 10)


def _bandwidth(scratch: Path, threads: int, width: int, streams: int, flags: list[str]) -> float:
    probe = _compile(scratch, "float64", width, streams, flags).read_buffer

    def prepare() -> Call:
        buffer = np.ones(_BUFFER_BYTES // 8)  # Its pages go to the node of the thread that reads.
        return partial(probe, buffer.ctypes, ctypes.c_int64(buffer.nbytes))

    return threads * _BUFFER_BYTES / _on_every_core(threads, prepare, 15)
