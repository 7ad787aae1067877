"""Refuses a Dask cluster that lacks this version of vaeber, whose numbers could differ."""

from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any

import vaeber

# The standard library looks this up, so that a process can answer without having vaeber.
_VERSION = "vaeber:__version__"


def require_on_cluster(client: Any) -> None:
    """Asks the scheduler and the workers that it has now."""
    try:
        found = {"scheduler": client.run_on_scheduler(resolve_name, _VERSION)}
    except (ImportError, AttributeError) as error:
        found = {"scheduler": error}
    workers = client.run(resolve_name, _VERSION, on_error="return")
    found |= {f"worker {address}": answer for address, answer in workers.items()}
    for who, answer in found.items():
        if answer != vaeber.__version__ and not isinstance(answer, OSError):  # a worker may die
            has = f"vaeber {answer}" if isinstance(answer, str) else f"no vaeber ({answer})"
            raise ImportError(
                f"the Dask {who} has {has}: install vaeber {vaeber.__version__} there"
            )


def on_this_version(task: Callable[..., Any]) -> Callable[..., Any]:
    """For workers that join later. Dask sends a nested function's code, and not its name.

    So `score` must refer to nothing in this module that another version could lack.
    """
    wanted = vaeber.__version__

    def score(*arguments: Any) -> Any:
        if (found := resolve_name(_VERSION)) != wanted:
            raise ImportError(f"a Dask worker has vaeber {found}: install vaeber {wanted} there")
        return task(*arguments)

    return score
