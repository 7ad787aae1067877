"""What this installation runs on."""

from typing import Any

from vaeber import backends


def info() -> dict[str, Any]:
    """The default backend, its instruction set and those it could use, and its thread count."""
    backend = backends.select("auto")
    return {"backend": backend.name} | backend.describe()
