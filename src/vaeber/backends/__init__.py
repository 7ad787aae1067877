"""Chooses between the native backend and the Python backend that specifies it."""

from functools import cache

from vaeber import _checks
from vaeber._nonfinite import warn
from vaeber._types import BackendName
from vaeber.backends.protocol import Backend

# Without the first flag pip does nothing, and without the second it reuses the wheel that it built.
_ADVICE = (
    "Install GCC or clang, then repeat vaeber's pip install with "
    "--force-reinstall --no-cache-dir --no-deps"
)


def select(name: BackendName) -> Backend:
    """The named backend; "auto" is the native one where it was built."""
    return _load(_checks.choice(name, "backend", ("auto", "native", "python")))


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
