"""Groups of workloads. Each module has ``workloads(inputs)`` and runs in a process of its own."""

from typing import NamedTuple

# By default glibc hands large temporaries back to the kernel, and the page faults that follow can
# halve a peer's speed. Where there are peers, every contender runs with a heap that is kept.
_KEPT_HEAP = {f"MALLOC_{name}_": str(2**30) for name in ("MMAP_THRESHOLD", "TRIM_THRESHOLD")} | {
    "MALLOC_TOP_PAD_": str(2**26)
}


class Group(NamedTuple):
    title: str
    environment: dict[str, str]


GROUPS = {
    "linear": Group("Vaeber and ndtri", _KEPT_HEAP),
    "neural": Group("The ELBO of dense networks", _KEPT_HEAP),
    "convolutional": Group("The ELBO of convolutional networks", _KEPT_HEAP),
    "curve": Group("Error against time", _KEPT_HEAP),
    "scaling": Group("Scaling over cores", {}),
    "likelihood": Group("The log-likelihood", _KEPT_HEAP),
    "functions": Group("Networks in another library", _KEPT_HEAP),
    "counts": Group("Counts", _KEPT_HEAP),
    "accuracy": Group("Time to equal accuracy", _KEPT_HEAP),
    "avx2": Group("Forced to AVX2", {"VAEBER_ISA": "avx2"}),
    "training": Group("Training", _KEPT_HEAP),
    "convergence": Group("Long training runs", {}),
    "annealing": Group("Annealed importance sampling", _KEPT_HEAP),
    "batch": Group("Batch jobs", {}),
    "memory": Group("Memory", {}),
    "sweeps": Group("Sweeps", {}),
    "serial": Group("Serial share", {"OMP_WAIT_POLICY": "passive"}),
    "grid": Group("Grid of shapes", _KEPT_HEAP),
}
DEFAULT = ["linear", "neural", "convolutional", "curve", "scaling"]
