"""Chooses between the native backend and the Python backend that specifies it."""

from functools import cache
from typing import Any

from vaeber.backends.protocol import Backend
from vaeber.data import checks
from vaeber.data.nonfinite import warn
from vaeber.data.types import BackendName

# Without the first flag pip does nothing, and without the second it reuses the wheel that it built.
_ADVICE = (
    "Install GCC or clang, then repeat vaeber's pip install with "
    "--force-reinstall --no-cache-dir --no-deps"
)


def select(name: BackendName) -> Backend:
    """The named backend; "auto" is the native one where it was built."""
    return _load(checks.choice(name, "backend", ("auto", "native", "python")))


def info() -> dict[str, Any]:
    """The default backend, its instruction set and those it could use, and its thread count."""
    backend = select("auto")
    return {"backend": backend.name} | backend.describe()


@cache
def _load(name: BackendName) -> Backend:
    if name != "python":
        try:
            from vaeber.backends.native import NativeBackend
        except ImportError as error:
            problem = f"vaeber's native extension is not available ({error})"
            if name == "native":
                raise ImportError(f"{problem}. {_ADVICE}") from error
            warn(f"{problem}; using the much slower Python backend. {_ADVICE}")
        else:
            return NativeBackend()
    from vaeber.backends.python import PythonBackend

    return PythonBackend()
