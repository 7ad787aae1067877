"""Imports of optional dependencies."""

from importlib import import_module
from typing import Any


def require(module: str, extra: str) -> Any:
    """The module, or an ImportError that names the extra that installs it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(f"this needs {error.name}: install vaeber's '{extra}' extra") from error
