"""Chooses between the native backend and the Python backend that specifies it."""

from functools import cache

from vaeber import _checks
from vaeber._nonfinite import warn
from vaeber._types import BackendName
from vaeber.backends.protocol import Backend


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
                raise ImportError(f"{problem}; reinstall with a C compiler") from error
            warn(f"{problem}; using the much slower Python backend")
        else:
            return NativeBackend()
    from vaeber.backends.python import PythonBackend

    return PythonBackend()
