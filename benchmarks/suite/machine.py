"""Measures this machine's roofline: the FMA peak and the bandwidth of reads from memory."""

import ctypes
import os
import platform
import subprocess
import timeit
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import Any

import cpuinfo
import numpy as np

import vaeber
from benchmarks.suite.workload import Cost, Facts

# Vector bytes, independent chains (most of the registers) and compiler flags.
_LEVELS = {
    "baseline": (16, 14, []),
    "neon": (16, 24, []),
    "avx2": (32, 14, ["-mavx2", "-mfma"]),
    "avx512": (64, 24, ["-mavx512f", "-mfma"]),
}
_C_TYPES = {"float32": "float", "float64": "double"}
_STEPS = 5_000_000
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
    levels = {level: _LEVELS[level] for level in info["instruction_sets"]}
    peak = {
        level: {dtype: _peak(scratch, threads, dtype, *shape) for dtype in _C_TYPES}
        for level, shape in levels.items()
    }
    width, _, flags = max(levels.values())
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


def roofline(machine: dict[str, Any], cost: Cost, seconds: float) -> Facts:
    """Where a row that takes `seconds` stands, at the instruction set that this process uses."""
    cores = (cost.threads or machine["threads"]) / machine["threads"]
    computing = cost.flops / (machine["peak"][vaeber.info()["instruction_set"]][cost.dtype] * cores)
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
    subprocess.run([*compiler, *options, *flags, *defines, source, "-o", library], check=True)
    return ctypes.CDLL(str(library))


def _best_seconds(task: Callable[[Any], object], shares: list[Any]) -> float:
    with ThreadPoolExecutor(len(shares)) as pool:
        return min(timeit.repeat(lambda: list(pool.map(task, shares)), number=1, repeat=12))


def _peak(
    scratch: Path, threads: int, dtype: str, width: int, chains: int, flags: list[str]
) -> float:
    probe = _compile(scratch, dtype, width, chains, flags).multiply_add
    probe.argtypes = [ctypes.c_int64, ctypes.c_double]
    flops = 2 * _STEPS * chains * (width // np.dtype(dtype).itemsize)
    return threads * flops / _best_seconds(lambda steps: probe(steps, 0.5), [_STEPS] * threads)


def _bandwidth(scratch: Path, threads: int, width: int, streams: int, flags: list[str]) -> float:
    probe = _compile(scratch, "float64", width, streams, flags).read_buffer
    probe.argtypes = [ctypes.c_void_p, ctypes.c_int64]
    with ThreadPoolExecutor(threads) as pool:  # Pages belong to the node that first touches them.
        buffers = list(pool.map(np.ones, [_BUFFER_BYTES // 8] * threads))
    seconds = _best_seconds(lambda buffer: probe(buffer.ctypes.data, buffer.nbytes), buffers)
    return threads * _BUFFER_BYTES / seconds
